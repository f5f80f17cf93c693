"""Makes a conversion to float8 give what the installed PyTorch gives.

PyTorch rounds to float32 first, where XLA rounds once. Newer releases also saturate for a type that
has no infinity, where XLA gives NaN.
"""

import math

import torch

from lazytpu.ir import TensorType, dtypes
from lazytpu.ir.instructions import CONSTANT, Instruction
from lazytpu.passes.rewriting import Rewriter


def convert(r: Rewriter, x: Instruction) -> Instruction:
    (value,), (shape, dtype) = x.operands, r.types[x.results[0]]
    if not (dtype.is_floating_point and dtype.itemsize == 1):
        return x
    wide = TensorType(shape, torch.float32)
    if r.types[value] != wide:
        value = r.emit(x.name, [value], wide, x)
    largest = dtypes.scalar_of(dtypes.scalar_bytes("inf", math.inf, dtype), dtype)
    if math.isfinite(largest):
        for name, limit in (("stablehlo.minimum", largest), ("stablehlo.maximum", -largest)):
            elements = dtypes.scalar_bytes(repr(limit), limit, wide.dtype)
            bound = r.emit(CONSTANT, [], TensorType((), wide.dtype), x, elements=elements)
            if shape:
                bound = r.emit("stablehlo.broadcast_in_dim", [bound], wide, x, dims=())
            value = r.emit(name, [value, bound], wide, x)
    return x._replace(operands=(value,))
