"""Ops that make a tensor from numbers alone."""

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number, apply
from lazytpu.lowering import private_ops
from lazytpu.lowering.arguments import fill_value
from lazytpu.lowering.context import Context
from lazytpu.lowering.registry import aten, rule


def filled(b: Context, fill: Operand) -> Value:
    dtype = b.result.dtype
    # PyTorch lets a single element of a narrow float overflow, as in `where(mask, half, -1e9)`.
    overflows = dtype.is_floating_point and dtype.itemsize < 4 and b.result.numel == 1
    value = b.value(fill, dtype) if overflows else fill_value(b, fill, dtype)
    return b.broadcast(value, b.result.shape)


rule(aten.zeros.default, aten.zeros_like, aten.zero, aten.empty_like)(lambda b, *_: filled(b, 0))
rule(aten.ones.default, aten.ones_like)(lambda b, *_: filled(b, 1))
rule(aten.full.default, aten.full_like, aten.fill)(lambda b, _, fill: filled(b, fill))
rule(aten.scalar_tensor)(filled)


@rule(aten.eye)
def eye(b: Context, *_: int) -> Value:
    return b.iota(b.result.shape, 0) == b.iota(b.result.shape, 1)


@rule(private_ops.ramp)
def ramp(b: Context, length: int, start: Number, step: Number) -> Value:
    dtype = b.result.dtype
    if dtypes.is_integer(dtype):
        return b.iota((length,), 0, hlo.index_dtype(length)).to(dtype) * step + start
    return b.iota((length,), 0, dtypes.widened(dtype)) * step + start


@rule(aten.linspace)
def linspace(b: Context, start: Operand, end: Operand, steps: int) -> Value:
    dtype = dtypes.widened(b.result.dtype)
    if dtypes.is_integer(dtype):
        start, end, dtype = _whole(start), _whole(end), torch.float64
    start, end = (x.to(dtype) if isinstance(x, Value) else x for x in (start, end))
    position, step = b.iota((steps,), 0), (end - start) / max(steps - 1, 1)
    # From the nearer end, so that both end points are exact.
    rising = position.to(dtype) * step + start
    falling = end - (steps - 1 - position).to(dtype) * step
    return hlo.where(position < max(steps // 2, 1), rising, falling)


def _whole(number: Operand) -> Operand:
    if isinstance(number, Value):
        return number.to(torch.int64)
    return apply(lambda value: dtypes.converted(value, torch.int64), number)
