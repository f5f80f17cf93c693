"""Reductions over dimensions. Half types accumulate in float32."""

import math
from collections.abc import Callable, Sequence

from lazytpu import hlo
from lazytpu.hlo.value import Scalar, Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number, apply
from lazytpu.lowering.arguments import axes
from lazytpu.lowering.context import Context
from lazytpu.lowering.math.lines import extreme_with_index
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
        x, dim = hlo.reshape(x, (x.numel,)), 0
    return [hlo.reshape(v, b.result.shape) for v in extreme_with_index(x, dim % x.rank, largest)]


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
