"""Reads and writes by index tensors and masks, and writes to a slice of a copy."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.builder import broadcast_shapes
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir.numbers import Number, apply
from lazytpu.lowering import private_ops
from lazytpu.lowering.arguments import (
    check_put_dtypes,
    check_values_fit,
    checked_along,
    checked_index,
    fill_value,
    slice_start,
)
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import Unsupported, aten, rule

Indices = Sequence[Value | None]


def add(a: Value, c: Value) -> Value:
    return a | c if a.dtype == torch.bool else a + c


def _coordinates(b: Context, x: Value, indices: Indices) -> tuple[list[Value], list[int], int]:
    """The checked indices, their dimensions, and where the result has their shape."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given:
        raise Unsupported("a call with no index")
    if len(indices) > x.rank:
        raise IndexError(f"too many indices for tensor of dimension {x.rank} (got {len(indices)})")
    if any(index.dtype not in (torch.int32, torch.int64) for index in given.values()):
        raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    try:
        shape = broadcast_shapes(*(index.shape for index in given.values()))
    except TypeError:
        shapes = ", ".join(str(list(index.shape)) for index in given.values())
        raise IndexError(
            f"shape mismatch: indexing tensors could not be broadcast together with shapes {shapes}"
        ) from None
    dims, checked = list(given), list(given.values())
    if math.prod(shape):
        checked = [checked_along(b, i, x, d, IndexError, negative=True) for d, i in given.items()]
    return checked, dims, dims[0] if dims[-1] - dims[0] < len(dims) else 0


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(b: Context, x: Value, indices: Indices) -> Value:
    return hlo.gather(x, *_coordinates(b, x, indices))


@rule(aten.index_put.default, aten._unsafe_index_put.default, aten._index_put_impl.default)
def index_put(
    b: Context, x: Value, indices: Indices, values: Value, accumulate: bool, *_: bool
) -> Value:
    checked, dims, at = _coordinates(b, x, indices)
    rest = [size for dim, size in enumerate(x.shape) if dim not in dims]
    shape = broadcast_shapes(*(index.shape for index in checked))
    check_values_fit(values.shape, (*rest[:at], *shape, *rest[at:]))
    check_put_dtypes(x.dtype, values.dtype)
    if accumulate:
        return hlo.scatter(wide(x), checked, dims, values, add, at)
    return hlo.scatter(x, checked, dims, values, at=at)


@rule(private_ops.masked_put)
def masked_put(
    b: Context, x: Value, mask: Value, values: Value, dim: int, accumulate: bool
) -> Value:
    dims, values = range(dim, dim + mask.rank), values.to(x.dtype)
    given, spread = values.shape[dim], (1,) * mask.rank
    if given != 1:
        count = hlo.sum(mask.to(hlo.index_dtype(mask.numel)), range(mask.rank))
        message = f"shape mismatch: {given} values cannot be broadcast to the mask's {{}} places"
        b.check(count != given, RuntimeError, message, count)
        places = lines.running_count(lines.flat(mask), 0) - 1
        values, spread, mask = hlo.take(values, places, dim), mask.shape, mask & (count == given)
    values = hlo.reshape(values, (*values.shape[:dim], *spread, *values.shape[dim + 1 :]))
    return hlo.where(b.broadcast(mask, x.shape, dims), add(x, values) if accumulate else values, x)


@rule(aten.masked_scatter.default)
def masked_scatter(b: Context, x: Value, mask: Value, source: Value) -> Value:
    if b.result.numel == 0:
        return b.broadcast(x, b.result.shape)
    mask = b.full(b.result.shape, mask, torch.bool)
    counts = lines.running_count(lines.flat(mask), 0)
    short = hlo.select(counts, 0, mask.numel - 1) > source.numel
    b.check(short, RuntimeError, "Number of elements of source < number of ones in mask")
    taken = hlo.take(lines.flat(source), hlo.reshape(counts - 1, mask.shape), 0)
    return hlo.where(mask & ~short, taken, x)


@rule(aten.masked_scatter_backward.default)
def masked_scatter_backward(b: Context, grad: Value, mask: Value, sizes: Sequence[int]) -> Value:
    shape, count = broadcast_shapes(grad.shape, mask.shape), b.result.numel
    mask, grad = lines.flat(b.full(shape, mask, torch.bool)), lines.flat(b.broadcast(grad, shape))
    places = hlo.where(mask, lines.running_count(mask, 0) - 1, count)
    return hlo.reshape(hlo.scatter(b.full((count,), 0, grad.dtype), [places], [0], grad), sizes)


@rule(aten.index_select.default)
def index_select(b: Context, x: Value, dim: int, index: Value) -> Value:
    x, dim = lines.with_dim(x, dim)
    # The CPU has a kernel of its own for dimension 1, with another exception.
    checked = checked_along(b, lines.flat(index), x, dim, RuntimeError if dim == 1 else IndexError)
    return hlo.reshape(hlo.take(x, checked, dim), b.result.shape)


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(b: Context, x: Value, dim: int, index: Value, fill: Operand) -> Value:
    x, dim = lines.with_dim(x, dim)
    checked = checked_along(b, lines.flat(index), x, dim, IndexError, negative=True)
    filled = hlo.scatter(x, [checked], [dim], fill_value(b, fill, x.dtype), at=dim)
    return hlo.reshape(filled, b.result.shape)


def _checked_flat(b: Context, x: Value, index: Value) -> Value:
    message = f"out of range: tried to access index {{}} on a tensor of {x.numel} elements."
    return checked_index(b, index, x.numel, IndexError, message, negative=True)


@rule(aten.take.default)
def take(b: Context, x: Value, index: Value) -> Value:
    return hlo.take(lines.flat(x), _checked_flat(b, x, index), 0)


@rule(aten.put.default)
def put(b: Context, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    checked, source = [_checked_flat(b, x, lines.flat(index))], lines.flat(source)
    target, combine = (wide(x), add) if accumulate else (x, None)
    return hlo.reshape(hlo.scatter(lines.flat(target), checked, [0], source, combine), x.shape)


@rule(aten.select_scatter.default, moving=("index",))
def select_scatter(b: Context, x: Value, source: Value, dim: int, index: Number) -> Value:
    dim %= x.rank
    size = x.shape[dim]
    message = f"select(): index {{}} out of range for tensor of size {list(x.shape)} at dimension "
    b.require((index >= -size) & (index < size), IndexError, f"{message}{dim}", index)
    update = hlo.unsqueeze(source.to(x.dtype), dim)
    return hlo.update_along(x, update, dim, index.specialize() % size)


@rule(aten.slice_scatter.default, moving=("start", "end"))
def slice_scatter(b: Context, x: Value, source: Value, dim: int, *bounds: Any) -> Value:
    dim %= x.rank
    size, step = x.shape[dim], bounds[2]
    start, end = (
        default if n is None else n for n, default in zip(bounds, (0, size), strict=False)
    )
    length = apply(lambda n, i, j: len(range(n)[i:j:step]), size, start, end)
    message = (
        f"expected src to have a size equal to the slice of self: {source.shape[dim]} and {{}}"
    )
    b.require(length == source.shape[dim], RuntimeError, message, length)
    if source.numel == 0:
        return x
    first = slice_start(Number.of(start), size)
    update = hlo.pad_dim(source.to(x.dtype), dim, 0, 0, step - 1)
    if step > 1:
        between = lines.positions(update, dim) % step != 0
        update = hlo.where(between, hlo.slice_along(x, dim, first, update.shape[dim]), update)
    return hlo.update_along(x, update, dim, first)


@rule(aten.one_hot.default)
def one_hot(b: Context, x: Value, classes: int) -> Value:
    message = f"Class values must be non-negative and smaller than num_classes={classes}, not {{}}."
    checked = hlo.unsqueeze(checked_index(b, x, classes, RuntimeError, message), x.rank)
    return checked == b.iota((classes,), 0, checked.dtype)


@rule(aten._assert_async)
def assert_async(b: Context, x: Value, message: str = "") -> None:
    if x.numel != 1:
        amount = "more than one value" if x.numel else "no values"
        raise RuntimeError(f"Boolean value of Tensor with {amount} is ambiguous")
    default = "Expected Tensor with single nonzero value, but got zero"
    b.check(~x.to(torch.bool), RuntimeError, message or default)
