"""Cumulative sums, products and extremes."""

import math

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule


def _accumulate(b: Context, x: Value, dim: int, init: float, combine: hlo.Combine) -> Value:
    x, dim = lines.with_dim(wide(x.to(b.result.dtype)), dim)
    return hlo.reshape(lines.scan(x, init, dim, combine), b.result.shape)


@rule(aten.cumsum.default)
def cumsum(b: Context, x: Value, dim: int) -> Value:
    if x.dtype == torch.bool and b.result.dtype == torch.int64:  # a TPU emulates int64
        return hlo.reshape(lines.running_count(*lines.with_dim(x, dim)), x.shape)
    return _accumulate(b, x, dim, 0, Value.__add__)


@rule(aten.cumprod.default)
def cumprod(b: Context, x: Value, dim: int) -> Value:
    return _accumulate(b, x, dim, 1, Value.__mul__)


def _log_add_exp(a: Value, c: Value) -> Value:
    first = (hlo.real(a) > hlo.real(c)) | hlo.is_nan(a)
    high, low = hlo.where(first, a, c), hlo.where(first, c, a)
    both_infinite = (hlo.real(a) == hlo.real(c)) & ~hlo.is_finite(hlo.real(a))
    return hlo.where(both_infinite, high, high + hlo.log1p(hlo.exp(low - high)))


@rule(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(b: Context, x: Value, dim: int) -> Value:
    if not x.dtype.is_complex or x.numel <= 1:
        return _accumulate(b, x, dim, -math.inf, _log_add_exp)
    # Which branch of the logarithm comes out depends on the order, so go as the CPU does.
    dim %= x.rank

    def step(i: Value, done: Value) -> list[Value]:
        new = _log_add_exp(hlo.slice_along(done, dim, i + 1), hlo.slice_along(done, dim, i))
        return [hlo.update_along(done, new, dim, i + 1)]

    return hlo.for_loop(x.shape[dim] - 1, step, [x])[0]


def _running_extreme(b: Context, x: Value, dim: int, largest: bool) -> list[Value]:
    """NaN beats every number, and the later of two equals wins."""
    line, dim = lines.with_dim(x, dim)
    line, size = line.to(torch.int32) if x.dtype == torch.bool else wide(line), line.shape[dim]
    worst = dtypes.lowest(line.dtype) if largest else dtypes.highest(line.dtype)
    values = lines.scan(line, worst, dim, hlo.maximum if largest else hlo.minimum)
    place = b.iota(line.shape, dim, hlo.index_dtype(2 * size))
    marks = hlo.where(hlo.is_nan(line), place + size, hlo.where(line == values, place, 0))
    latest = lines.running_max(marks, dim)
    after_nan = latest >= size
    if line.dtype.is_floating_point:
        values = hlo.where(after_nan, math.nan, values)
    return [hlo.reshape(v, x.shape) for v in (values, hlo.where(after_nan, latest - size, latest))]


rule(aten.cummax.default)(lambda b, x, dim: _running_extreme(b, x, dim, True))
rule(aten.cummin.default)(lambda b, x, dim: _running_extreme(b, x, dim, False))
