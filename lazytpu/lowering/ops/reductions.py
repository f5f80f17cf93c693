"""Reductions over dimensions, whole and cumulative. Half types accumulate in float32."""

import math
from collections.abc import Callable, Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Scalar, Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number, apply
from lazytpu.lowering.arguments import axes
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

Dims = int | Sequence[int] | None


def mean_over(x: Value, dims: Sequence[int], keepdim: bool = False) -> Value:
    count = math.prod(x.shape[dim] for dim in dims)
    total = hlo.sum(x, dims, keepdim)
    is_exact = not x.builder.any_size and count.bit_count() == 1
    return total * (1 / count) if is_exact else hlo.exact_divide(total, count)


def _plain(reduce: Callable[..., Value], accumulates: bool = False) -> Callable[..., Value]:
    def lower(b: Context, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        # Only `any` and `all` take an empty list to mean no dimension.
        over = [] if dims == [] and reduce in (hlo.any, hlo.all) else axes(dims, x.rank)
        return reduce(wide(x.to(b.result.dtype)) if accumulates else x, over, keepdim)

    return lower


rule(aten.sum.default, aten.sum.dim_IntList)(_plain(hlo.sum, accumulates=True))
rule(aten.prod.default, aten.prod.dim_int)(_plain(hlo.prod, accumulates=True))
rule(aten.amax, aten.max.default)(_plain(hlo.amax))
rule(aten.amin, aten.min.default)(_plain(hlo.amin))
rule(aten.any.default, aten.any.dim, aten.any.dims, aten._is_any_true)(_plain(hlo.any))
rule(aten.all.default, aten.all.dim, aten.all.dims, aten._is_all_true)(_plain(hlo.all))


@rule(aten.mean.default, aten.mean.dim)
def mean(b: Context, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return mean_over(x.to(dtypes.widened(b.result.dtype)), axes(dims, x.rank), keepdim)


def _indexed(b: Context, x: Value, dim: int | None, largest: bool) -> list[Value]:
    if dim is None or x.rank == 0:
        x, dim = lines.flat(x), 0
    found = lines.extreme_with_index(x, dim % x.rank, largest)
    return [hlo.reshape(part, b.result.shape) for part in found]


rule(aten.max.dim)(lambda b, x, dim, keepdim: _indexed(b, x, dim, True))
rule(aten.min.dim)(lambda b, x, dim, keepdim: _indexed(b, x, dim, False))
rule(aten.argmax)(lambda b, x, dim, keepdim: _indexed(b, x, dim, True)[1])
rule(aten.argmin)(lambda b, x, dim, keepdim: _indexed(b, x, dim, False)[1])


def squared_magnitude(x: Value) -> Value:
    return hlo.real(x * hlo.conj(x))


@rule(aten.var_mean.correction)
def var_mean(
    b: Context, x: Value, dims: Dims, *, correction: Scalar | None, keepdim: bool
) -> tuple[Value, Value]:
    x, over = wide(x), axes(dims, x.rank)
    centre = mean_over(x, over, keepdim=True)
    count = math.prod(x.shape[dim] for dim in over)
    freedom = apply(max, count - (1 if correction is None else correction), 0)
    variance = hlo.exact_divide(hlo.sum(squared_magnitude(x - centre), over, keepdim), freedom)
    return variance, hlo.reshape(centre, variance.shape)


@rule(aten.var.correction)
def var(b: Context, x: Value, dims: Dims, *, correction: Scalar | None, keepdim: bool) -> Value:
    return var_mean(b, x, dims, correction=correction, keepdim=keepdim)[0]


@rule(aten.linalg_vector_norm)
def vector_norm(b: Context, x: Value, order: Number, dims: Dims, keepdim: bool) -> Value:
    dtype, over, p = dtypes.widened(b.result.dtype), axes(dims, x.rank), order.specialize()
    x = x.to(dtype.to_complex() if x.dtype.is_complex else dtype)
    if p == 2:
        return hlo.sqrt(hlo.sum(squared_magnitude(x), over, keepdim))
    if p == 0:
        return hlo.sum((x != 0).to(dtype), over, keepdim)
    magnitude = hlo.absolute(x)
    if abs(p) == math.inf:
        return (hlo.amax if p > 0 else hlo.amin)(magnitude, over, keepdim)
    if p == 1:
        return hlo.sum(magnitude, over, keepdim)
    return hlo.power(hlo.sum(hlo.power(magnitude, p), over, keepdim), 1 / p)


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
