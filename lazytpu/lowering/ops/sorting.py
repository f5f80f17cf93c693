"""Sorting, order statistics and searches."""

import math
from collections.abc import Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number
from lazytpu.lowering.arguments import checked_index
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.promotion import common_dtype
from lazytpu.lowering.registry import aten, rule

#: Up to this many candidates, comparing with each is cheaper than a bisection's gathers.
_FEW = 64


def _shaped(b: Context, results: Sequence[Value]) -> list[Value]:
    return [hlo.reshape(result, b.result.shape) for result in results]


@rule(aten.sort.default)
def sort(b: Context, x: Value, dim: int, descending: bool) -> list[Value]:
    return _shaped(b, lines.sort(*lines.with_dim(x, dim), descending))


@rule(aten.sort.stable)
def stable_sort(b: Context, x: Value, *, dim: int, descending: bool) -> list[Value]:
    return sort(b, x, dim, descending)


@rule(aten.topk.default)
def topk(b: Context, x: Value, k: int, dim: int, largest: bool, _sorted: bool) -> list[Value]:
    line, dim = lines.with_dim(x, dim)
    return _shaped(b, lines.top(line, k if x.rank else 1, dim, largest))


def _picked(b: Context, ordered: Sequence[Value], place: Value, dim: int) -> list[Value]:
    return _shaped(b, [hlo.gather_along(part, place, dim) for part in ordered])


@rule(aten.kthvalue.default, moving=("k",))
def kthvalue(b: Context, x: Value, k: Number, dim: int, _keepdim: bool) -> list[Value]:
    x, dim = lines.with_dim(x, dim)
    message = f"kthvalue(): selected number k out of range for dimension {dim}"
    b.require((k >= 1) & (k <= x.shape[dim]), RuntimeError, message)
    return _shaped(b, [hlo.slice_along(part, dim, k - 1) for part in lines.sort(x, dim)])


def _median(b: Context, x: Value, dim: int, skip_nan: bool) -> list[Value]:
    x, dim = lines.with_dim(x, dim)
    size = x.shape[dim]
    numbers = hlo.sum((x == x).to(hlo.index_dtype(size)), [dim], keepdim=True)
    middle = (numbers - 1) / 2
    # The first NaN sorts to just after the numbers.
    place = middle if skip_nan else hlo.where(numbers < size, numbers, middle)
    return _picked(b, lines.sort(x, dim), place, dim)


def _median_of_all(b: Context, x: Value, skip_nan: bool) -> Value:
    return _median(b, lines.flat(x), 0, skip_nan)[0] if x.numel else b.constant(math.nan, x.dtype)


rule(aten.median.dim)(lambda b, x, dim, keepdim: _median(b, x, dim, False))
rule(aten.nanmedian.dim)(lambda b, x, dim, keepdim: _median(b, x, dim, True))
rule(aten.median.default)(lambda b, x: _median_of_all(b, x, False))
rule(aten.nanmedian.default)(lambda b, x: _median_of_all(b, x, True))


@rule(aten.mode.default)
def mode(b: Context, x: Value, dim: int, _keepdim: bool) -> list[Value]:
    """The smallest of the commonest values, and its last position."""
    x, dim = lines.with_dim(x, dim)
    values, order = lines.sort(x, dim)
    place = lines.positions(x, dim)
    starts = hlo.where(values != hlo.pad_dim(values, dim, 1, -1), place, 0)
    run_lengths = place - lines.running_max(starts, dim)
    end = lines.extreme_with_index(run_lengths, dim, largest=True)[1]
    return _picked(b, [values, order], hlo.unsqueeze(end, dim), dim)


def _promoted(b: Context, *operands: Operand) -> list[Value]:
    dtype = common_dtype(b, *operands)
    computed = torch.int32 if dtype == torch.bool else dtypes.widened(dtype)
    return [b.value(operand, dtype).to(computed) for operand in operands]


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    b: Context,
    ordered: Value,
    values: Operand,
    *,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    ordered, values = _promoted(b, ordered, values)
    if sorter is not None:
        message = "torch.searchsorted(): sorter index {} out of range"
        sorter = checked_index(b, sorter, ordered.shape[-1], RuntimeError, message)
        ordered = hlo.gather_along(ordered, sorter, ordered.rank - 1)
    return lines.search(ordered, values, right or side == "right")


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(b: Context, values: Operand, boundaries: Value, *, right: bool) -> Value:
    return searchsorted(b, boundaries, values, right=right)


@rule(aten.isin)
def isin(b: Context, elements: Operand, tests: Operand, *, invert: bool) -> Value:
    elements, tests = _promoted(b, elements, tests)
    tests = lines.flat(tests)
    if tests.numel <= _FEW:
        found = hlo.any(hlo.unsqueeze(elements, elements.rank) == tests, [elements.rank])
    else:
        # NaN matches nothing, and would mislead the bisection.
        ordered = lines.sort(tests, 0)[0]
        bounds = hlo.where(hlo.is_nan(ordered), dtypes.highest(tests.dtype), ordered)
        found = hlo.take(ordered, lines.search(bounds, elements, right=False), 0) == elements
    return ~found if invert else found
