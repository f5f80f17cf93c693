"""The grouped products, by which a mixture of experts multiplies each token by its expert.

A TPU has a ragged product. XLA's other back ends expand that into a dense product with every
expert, so there a loop takes one tile of rows at a time, with the one expert that it needs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.ir.sizes import lift
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.private_ops import grouped_outer_product, grouped_product
from lazytpu.lowering.registry import override, rule


def _bounds(b: Context, ends: Value, length: int) -> tuple[Value, Value]:
    """Where each group's rows start and end."""
    ends = hlo.clamp(ends, 0, length)
    starts = hlo.pad_dim(ends, 0, 1, -1)
    b.check(ends < starts, RuntimeError, "grouped_mm: the offsets must not decrease")
    return starts, hlo.maximum(starts, ends)


def _tile_size(length: int, groups: int) -> int:
    """The power of two at or below a group's average, so that tiles at most double the work."""
    return 1 << max(1, length // groups).bit_length() - 1


def _for_each_tile(
    b: Context, ends: Value, length: int, body: Callable[..., Sequence[Value]], *state: Value
) -> Value:
    """Runs `state = body(group, is_first, rows, *state)`, and gives the first of the state.

    A tile has `rows` of one group only, in order. Those that it has to spare are -1.
    """
    groups, (starts, ends) = ends.numel, _bounds(b, ends, length)
    size = lift(_tile_size, length, groups)
    most = lift(min, length, (length + groups * (size - 1)) // size)
    counts = (ends - starts + (size - 1)) / size
    tile_ends = lines.running_sum(counts, 0)
    # Tiles that are left over go on past the end of the last group, and so have no rows.
    owners = hlo.minimum(lines.segment_numbers(tile_ends, most), groups - 1)
    places = b.iota((most,), 0) - hlo.take(tile_ends - counts, owners, 0)
    firsts, limits = hlo.take(starts, owners, 0) + places * size, hlo.take(ends, owners, 0)

    def turn(i: Value, *state: Value) -> Sequence[Value]:
        rows = hlo.row(firsts, i) + b.iota((size,), 0)
        rows = hlo.where(rows < hlo.row(limits, i), rows, -1)
        return body(hlo.row(owners, i), hlo.row(places, i) == 0, rows, *state)

    # A GPU would wait for the host at each turn of a loop whose length it does not know.
    count = most if b.target.platform == "cuda" else hlo.sum(counts, [0])
    return hlo.for_loop(count, turn, state)[0]


def _example(*shape: int) -> tuple[Any, ...]:
    return torch.randn(9, 4), torch.randn(shape), torch.tensor([6, 6, 8], dtype=torch.int32)


@rule(grouped_product, precision="matmul", example=lambda: (*_example(3, 2, 4), 2))
def by_groups(b: Context, x: Value, weights: Value, ends: Value, dim: int) -> Value:
    # XLA's CPU back end widens a narrow array to slice it or scatter into it: all of it, and for
    # the experts before the loop, unless a fence ties them to the turn.
    widens = b.target.platform == "cpu" and x.dtype.itemsize < 4
    zeros = b.full(b.result.shape, 0, torch.float32 if widens else b.result.dtype)
    if not (x.numel and weights.numel):
        return zeros

    def tile(group: Value, is_first: Value, rows: Value, out: Value) -> list[Value]:
        expert = hlo.row(*(hlo.fence([weights, group]) if widens else (weights, group)))
        operands, precision = (_exact(hlo.take(x, rows, 0)), _exact(expert)), b.op.precision
        product = hlo.dot_general(*operands, ([1], [dim - 1]), precision=precision)
        return [hlo.scatter(out, [rows], [0], product)]

    return _for_each_tile(b, ends, x.shape[0], tile, zeros)


@rule(grouped_outer_product, precision="matmul", example=lambda: _example(9, 2))
def within_groups(b: Context, x: Value, y: Value, ends: Value) -> Value:
    zeros, precision = b.full(b.result.shape, 0, b.result.dtype), b.op.precision
    if not (x.numel and zeros.numel):
        return zeros

    def tile(group: Value, is_first: Value, rows: Value, out: Value, total: Value) -> list[Value]:
        is_filled = hlo.unsqueeze(rows >= 0, 1)
        left, right = (hlo.where(is_filled, _exact(hlo.take(each, rows, 0)), 0) for each in (x, y))
        product = hlo.dot_general(left, right, ([0], [0]), precision=precision)
        total = hlo.where(is_first, 0, total) + product
        return [hlo.with_row(out, group, total.to(out.dtype)), total]

    total = b.full(zeros.shape[1:], 0, dtypes.widened(x.dtype))
    return _for_each_tile(b, ends, x.shape[0], tile, zeros, total)


def _exact(x: Value) -> Value:
    """bfloat16 holds every value of a float8 type."""
    return x.to(torch.bfloat16) if x.dtype.itemsize == 1 else x


@override("tpu", grouped_product, grouped_outer_product)
def ragged(b: Context, x: Value, y: Value, ends: Value, dim: int = 0) -> Any:
    if not (x.numel and b.result.numel) or x.dtype not in (torch.bfloat16, torch.float32):
        return NotImplemented
    starts, ends = _bounds(b, ends, x.shape[0])
    sizes = ends - starts
    is_covered = b.iota((x.shape[0], 1), 0) < hlo.sum(sizes, [0])
    if y.rank == 3:
        return hlo.where(is_covered, hlo.ragged_dot(x, y, sizes, dim, b.op.precision), 0)
    x, y = (hlo.where(is_covered, each, 0) for each in (x, y))
    return hlo.ragged_dot(x, y, sizes, dim, b.op.precision)
