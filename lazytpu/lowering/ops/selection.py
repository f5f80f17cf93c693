"""Ops that list or count positions, given the size of their result."""

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir.numbers import Number
from lazytpu.ir.sizes import lift
from lazytpu.ir.types import contiguous_strides
from lazytpu.lowering import private_ops
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.registry import aten, rule


@rule(aten.nonzero_static.default)
def nonzero_static(b: Context, x: Value, *, size: int, fill_value: int) -> Value:
    if x.numel == 0 or b.result.numel == 0:
        return b.full(b.result.shape, fill_value, torch.int64)
    found = lines.where_set(lines.flat(x.to(torch.bool)), size)
    pairs = zip(contiguous_strides(x.shape), x.shape, strict=True)
    coordinates = hlo.stack([found / stride % length for stride, length in pairs], 1)
    return hlo.where(hlo.unsqueeze(found < x.numel, 1), coordinates.to(torch.int64), fill_value)


@rule(private_ops.row_order)
def row_order(b: Context, rows: Value) -> Value:
    height, width = rows.shape

    def sort_by_column(i: Value, order: Value) -> list[Value]:
        keys = hlo.gather(rows, [order, width - 1 - i], [0, 1])
        return hlo.sort([keys, order], 0, lambda a, c, *_: lines.precedes(a, c))[1:]

    return hlo.for_loop(width, sort_by_column, [b.iota((height,), 0, hlo.index_dtype(height))])[0]


@rule(aten.repeat_interleave.Tensor)
def repeat_interleave(b: Context, repeats: Value, *, output_size: int) -> Value:
    b.check(repeats < 0, RuntimeError, "repeats can not be negative")
    total = hlo.sum(repeats, [0])
    message = f"allocated size {output_size} does not match required size {{}}"
    b.check(total != output_size, RuntimeError, message, total)
    owners = lines.segment_numbers(lines.running_sum(repeats, 0), output_size)
    return hlo.minimum(owners, repeats.numel - 1)  # one error is enough


def triangle(
    b: Context, height: int, width: int, offset: int, count: int, upper: bool
) -> list[Value]:
    """The rows and columns of the `count` places in a triangle of a matrix, row by row."""
    dtype = hlo.index_dtype(count, 2 * (height + width))
    edge = b.iota((height,), 0, dtype) + lift(max, -height, lift(min, offset, width))
    stops = b.full((height,), width, dtype) if upper else hlo.clamp(edge + 1, 0, width)
    ends = lines.running_sum(stops - hlo.clamp(edge, 0, width) if upper else stops, 0)
    rows = lines.segment_numbers(ends, count).to(dtype)
    return [rows, b.iota((count,), 0, dtype) + hlo.take(stops - ends, rows, 0)]


@rule(aten.tril_indices.default, aten.triu_indices.default)
def triangle_indices(b: Context, height: int, width: int, offset: int) -> Value:
    upper = b.op.target is aten.triu_indices.default
    return hlo.stack(triangle(b, height, width, offset, b.result.shape[1], upper), 0)


@rule(aten.histc.default)
def histc(b: Context, x: Value, bins: int, least: Number, most: Number) -> Value:
    x = lines.flat(x if x.dtype.is_floating_point else x.to(torch.float64))
    b.require(least <= most, RuntimeError, "torch.histc: max must be larger than min")
    low, high = b.value(least, x.dtype), b.value(most, x.dtype)
    if x.numel and least == most:
        low, high = hlo.amin(x, [0]), hlo.amax(x, [0])
    b.check(~hlo.is_finite(high - low), RuntimeError, "torch.histc: range is not finite")
    low, high = hlo.where(low == high, low - 1, low), hlo.where(low == high, high + 1, high)
    place = hlo.exact_divide((x - low) * bins, high - low).to(torch.int32)
    place = hlo.where((x >= low) & (x <= high), hlo.minimum(place, bins - 1), bins)
    empty = b.full((bins,), 0, hlo.index_dtype(x.numel))
    return hlo.scatter(empty, [place], [0], b.constant(1, empty.dtype), Value.__add__)
