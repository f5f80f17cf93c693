"""Rounds each product on its way to an 8-bit image, as eager does.

XLA may fuse a product into the sum that follows. That moves only the last bit, but changes of
colour land on whole numbers and are then truncated, so a pixel would move by a level.
"""

import math

import torch

from lazytpu.ir import TensorType, dtypes
from lazytpu.ir.instructions import CONSTANT, Id, Instruction, Module
from lazytpu.passes.rewriting import Rewriter, rewrite

#: These sum in an order of their own, so what comes before them need not be exact.
_LONG_SUMS = ("stablehlo.convolution", "stablehlo.dot_general")


def _leading_to_levels(module: Module) -> set[Id]:
    found: set[Id] = set()
    for x in reversed(module.main.instructions):
        sides = (module.types[id_].dtype for id_ in (*x.operands, *x.results))
        # The builder converts a float to a byte by way of int32.
        is_levels = x.name == "stablehlo.convert" and (*sides,) == (torch.int32, torch.uint8)
        if is_levels or not (x.name in _LONG_SUMS or found.isdisjoint(x.results)):
            found.update(x.operands)
    return found


def round_products(module: Module) -> Module:
    if not (exact := _leading_to_levels(module)):
        return module

    def multiply(r: Rewriter, x: Instruction) -> Instruction:
        """The product inside `add(alpha=...)` is left alone, since eager fuses that one too."""
        shape, dtype = type_ = r.types[x.results[0]]
        is_own_op = x.location.startswith("aten.mul")
        if not (is_own_op and x.results[0] in exact and dtype == torch.float32):
            return x
        # No compiler fuses through this choice, which changes nothing.
        product = r.emit(x.name, list(x.operands), type_, x)
        flags = TensorType(shape, torch.bool)
        is_nan = r.emit("stablehlo.compare", [product, product], flags, x, direction="NE")
        elements = dtypes.scalar_bytes("nan", math.nan, dtype)
        nan = r.emit(CONSTANT, [], TensorType((), dtype), x, elements=elements)
        nans = r.emit("stablehlo.broadcast_in_dim", [nan], type_, x, dims=())
        return x._replace(name="stablehlo.select", operands=(is_nan, nans, product))

    return rewrite(module, {"stablehlo.multiply": multiply})
