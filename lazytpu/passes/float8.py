"""Makes a conversion to float8 give what the installed PyTorch gives.

PyTorch rounds to float32 first, where XLA rounds once. Newer releases also saturate for a type that
has no infinity, where XLA gives NaN. For a type with no negative zero, XLA gives NaN for that too.
"""

import math

import torch

from lazytpu.ir import TensorType, dtypes
from lazytpu.ir.instructions import CONSTANT, Id, Instruction
from lazytpu.passes.rewriting import Rewriter


def convert(r: Rewriter, x: Instruction) -> Instruction:
    (value,), (shape, dtype) = x.operands, r.types[x.results[0]]
    if not (dtype.is_floating_point and dtype.itemsize == 1):
        return x
    wide = TensorType(shape, torch.float32)
    if r.types[value] != wide:
        value = r.emit(x.name, [value], wide, x)

    def filled(number: float) -> Id:
        elements = dtypes.scalar_bytes(repr(number), number, wide.dtype)
        scalar = r.emit(CONSTANT, [], TensorType((), wide.dtype), x, elements=elements)
        return r.emit("stablehlo.broadcast_in_dim", [scalar], wide, x, dims=()) if shape else scalar

    largest = dtypes.scalar_of(dtypes.scalar_bytes("inf", math.inf, dtype), dtype)
    if math.isfinite(largest):
        for name, limit in (("stablehlo.minimum", largest), ("stablehlo.maximum", -largest)):
            value = r.emit(name, [value, filled(limit)], wide, x)
    if dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):
        sides = [
            r.emit("stablehlo.abs", [value], wide, x),
            filled(dtypes.scalar_of(b"\1", dtype) / 2),
        ]
        is_zero = r.emit(
            "stablehlo.compare", sides, TensorType(shape, torch.bool), x, direction="LE"
        )
        value = r.emit("stablehlo.select", [is_zero, filled(0.0), value], wide, x)
    return x._replace(operands=(value,))
