"""Scans, sorts and searches along one dimension, which many rules are built from."""

import math

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import dtypes
from lazytpu.ir.sizes import is_one, lift


def flat(x: Value) -> Value:
    return hlo.reshape(x, (x.numel,))


def with_dim(x: Value, dim: int) -> tuple[Value, int]:
    """A non-negative `dim`. As in PyTorch, a 0-d value counts as a vector."""
    return (x, dim % x.rank) if x.rank else (flat(x), 0)


def positions(x: Value, dim: int) -> Value:
    return x.builder.iota(x.shape, dim, hlo.index_dtype(x.shape[dim]))


def scan(x: Value, init: Operand, dim: int, combine: hlo.Combine) -> Value:
    """The reduction of each prefix. XLA knows this window, and makes it a tree of linear cost.

    It takes one value only: with several, that rewrite crashes XLA's CPU compiler.
    """
    size = x.shape[dim]
    if is_one(size) or x.numel == 0:
        return x
    window = [size if d == dim else 1 for d in range(x.rank)]
    padding = [(length - 1, 0) for length in window]
    return hlo.reduce_window([x], [init], combine, window, padding=padding)[0]


def running_sum(x: Value, dim: int) -> Value:
    return scan(x, 0, dim, Value.__add__)


def running_max(x: Value, dim: int) -> Value:
    return scan(x, dtypes.lowest(x.dtype), dim, hlo.maximum)


def running_count(mask: Value, dim: int) -> Value:
    return running_sum(mask.to(hlo.index_dtype(mask.shape[dim])), dim)


def precedes(a: Value, c: Value) -> Value:
    """The order of a sort: NaN comes last, and the two zeros are equal."""
    if a.dtype == torch.bool:
        return ~a & c
    if not a.dtype.is_floating_point:
        return a < c
    return (a < c) | (hlo.is_nan(c) & ~hlo.is_nan(a))


def sort(x: Value, dim: int, descending: bool = False) -> tuple[Value, Value]:
    """The values in stable order, and where they came from."""
    order = positions(x, dim)
    if x.numel:
        x, order = hlo.sort(
            [x, order], dim, lambda a, c, *_: precedes(c, a) if descending else precedes(a, c)
        )
    return x, order


def top(x: Value, k: int, dim: int, largest: bool = True) -> tuple[Value, Value]:
    """The first `k` of `sort`, without sorting the rest where XLA can avoid it."""
    if dtypes.widened(x.dtype) != torch.float32 or k in (0, x.shape[dim]) or x.numel == 0:
        values, order = sort(x, dim, largest)
        return hlo.narrow(values, dim, 0, k), hlo.narrow(order, dim, 0, k)
    key, last = x.to(torch.float32), x.rank - 1
    key = hlo.where(hlo.is_nan(key), math.nan if largest else -math.nan, key if largest else -key)
    order = hlo.movedim(hlo.top_k(hlo.movedim(key, dim, last), k)[1], last, dim)
    return hlo.gather_along(x, order, dim), order


def search(ordered: Value, values: Value, right: bool) -> Value:
    """Where the values go in the last dimension of `ordered`: a vector, or one line for each.

    It bisects as the CPU does, so the two agree on NaN and on a line that is not in order.
    """
    b, size = values.builder, ordered.shape[-1]
    low, high = (b.full(values.shape, end, hlo.index_dtype(size)) for end in (0, size))
    if size == 0 or values.numel == 0:
        return low

    def halve(_: Value, low: Value, high: Value) -> list[Value]:
        middle = low + ((high - low) >> 1)
        if ordered.rank == 1:
            found = hlo.take(ordered, middle, 0)
        else:
            found = hlo.gather_along(ordered, middle, ordered.rank - 1)
        beyond = ~(found > values if right else found >= values) & (low < high)
        return [hlo.where(beyond, middle + 1, low), hlo.where(beyond, high, middle)]

    return hlo.for_loop(lift(int.bit_length, size), halve, [low, high])[0]


def where_set(mask: Value, count: int) -> Value:
    """The first `count` positions at which a vector is set. Its length stands for missing ones."""
    b, index = mask.builder, positions(mask, 0)
    places = hlo.where(mask, running_count(mask, 0) - 1, count)
    return hlo.scatter(b.full((count,), mask.numel, index.dtype), [places], [0], index)


def segment_numbers(starts: Value, count: int) -> Value:
    """For each of `count` places, how many of the ascending `starts` are at or before it."""
    b, dtype = starts.builder, hlo.index_dtype(starts.numel)
    marks = hlo.scatter(
        b.full((count,), 0, dtype), [starts], [0], b.constant(1, dtype), Value.__add__
    )
    return running_sum(marks, 0)


def extreme_with_index(x: Value, dim: int, largest: bool) -> tuple[Value, Value]:
    """The extreme along `dim` and its first position. NaN beats every number."""

    def better(a: Value, i: Value, c: Value, j: Value) -> list[Value]:
        beats, ties = (a > c if largest else a < c), a == c
        if a.dtype.is_floating_point:
            beats = beats | (hlo.is_nan(a) & ~hlo.is_nan(c))
            ties = ties | (hlo.is_nan(a) & hlo.is_nan(c))
        first = beats | (ties & (i < j))
        return [hlo.where(first, a, c), hlo.where(first, i, j)]

    index = x.builder.iota(x.shape, dim, hlo.index_dtype(x.shape[dim]))
    worst = dtypes.lowest(x.dtype) if largest else dtypes.highest(x.dtype)
    value, position = hlo.reduce([x, index], [worst, x.shape[dim]], [dim], better)
    return value, position
