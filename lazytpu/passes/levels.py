"""Rounds each product on its way to an 8-bit image, as eager does.

XLA may fuse a product into the sum that follows. That moves only the last bit, but changes of
colour land on whole numbers and are then truncated, so a pixel would move by a level.
"""

import math

import torch

from lazytpu.ir import TensorType, dtypes
from lazytpu.ir.instructions import CONSTANT, Id, Instruction, Module
from lazytpu.passes.rewriting import Rewriter, rewrite

#: A change of hue picks one of six colours by a product with a mask.
_MOST_EXACT_TERMS = 6


def _is_long_sum(module: Module, x: Instruction) -> bool:
    """Those add in an order of their own, so what comes before them need not be exact."""
    if x.name != "stablehlo.dot_general":
        return x.name == "stablehlo.convolution"
    shape = module.types[x.operands[0]].shape
    return math.prod(shape[dim] for dim in x.attributes["contract"][0]) > _MOST_EXACT_TERMS


def _leading_to_levels(module: Module) -> set[Id]:
    found: set[Id] = set()
    for x in reversed(module.main.instructions):
        sides = (module.types[id_].dtype for id_ in (*x.operands, *x.results))
        # The builder converts a float to a byte by way of int32.
        is_levels = x.name == "stablehlo.convert" and (*sides,) == (torch.int32, torch.uint8)
        if is_levels or not (found.isdisjoint(x.results) or _is_long_sum(module, x)):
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
