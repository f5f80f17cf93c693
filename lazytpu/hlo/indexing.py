"""Gather and scatter by coordinates. Bounds are the caller's to check."""

from collections.abc import Callable, Sequence
from typing import Any

from lazytpu.hlo import halves
from lazytpu.hlo.builder import broadcast_shapes
from lazytpu.hlo.elementwise import maximum, minimum
from lazytpu.hlo.shapes import index_dtype, stack, unsqueeze
from lazytpu.hlo.value import Value
from lazytpu.ir import TensorType

Combine = Callable[[Value, Value], Value]


def _coordinates(x: Value, indices: Sequence[Value]) -> Value:
    shape, dtype = broadcast_shapes(*(i.shape for i in indices)), index_dtype(*x.shape)
    return stack([x.builder.full(shape, index, dtype) for index in indices], len(shape))


def _split_dims(x: Value, dims: Sequence[int], rank: int, at: int) -> tuple[list[int], list[int]]:
    """The sizes of the dimensions not indexed, and their places around `rank` index dimensions."""
    sizes = [size for dim, size in enumerate(x.shape) if dim not in dims]
    return sizes, [place if place < at else place + rank for place in range(len(sizes))]


def gather(x: Value, indices: Sequence[Value], dims: Sequence[int], at: int = 0) -> Value:
    """`x` at `indices` along the ascending `dims`. XLA clamps an index that is out of range.

    The indices broadcast together. The result has the other dimensions of `x`, with the indices'
    dimensions put in at position `at`.
    """
    coordinates = _coordinates(x, indices)
    index_shape = coordinates.shape[:-1]
    sizes, places = _split_dims(x, dims, len(index_shape), at)
    result = TensorType((*sizes[:at], *index_shape, *sizes[at:]), x.dtype)
    if x.numel == 0 or result.numel == 0:
        return x.builder.full(result.shape, 0, x.dtype)
    return x.builder.emit(
        "stablehlo.gather", [x, coordinates], result, dims=tuple(dims), window_dims=tuple(places)
    )


def take(x: Value, index: Value, dim: int) -> Value:
    """`x` with dimension `dim` replaced by the dimensions of `index`."""
    return gather(x, [index], [dim], at=dim)


def scatter(
    x: Value,
    indices: Sequence[Value],
    dims: Sequence[int],
    updates: Value,
    combine: Combine | None = None,
    at: int = 0,
) -> Value:
    """The reverse of `gather`: `updates` broadcast to the shape that it would give.

    Each place gets `combine(old, new)`, by default the new value. XLA drops an index that is out
    of range.
    """
    b, coordinates = x.builder, _coordinates(x, indices)
    index_shape = coordinates.shape[:-1]
    sizes, places = _split_dims(x, dims, len(index_shape), at)
    updates = b.full((*sizes[:at], *index_shape, *sizes[at:]), updates, x.dtype)
    return _scatter(x, coordinates, updates, combine, dims=tuple(dims), window_dims=tuple(places))


def _along(x: Value, index: Value, dim: int) -> tuple[Value, dict[str, tuple[int, ...]]]:
    """The coordinates, and the attributes that pair each line of them with a line of `x`."""
    coordinates = unsqueeze(index.to(index_dtype(x.shape[dim])), index.rank)
    others = tuple(other for other in range(x.rank) if other != dim)
    return coordinates, {"dims": (dim,), "batch_dims": others}


def gather_along(x: Value, index: Value, dim: int) -> Value:
    """Each line of `x` along `dim`, at the same line of `index`. Their other sizes are equal."""
    if x.numel == 0 or index.numel == 0:
        return x.builder.full(index.shape, 0, x.dtype)
    coordinates, attributes = _along(x, index, dim)
    result = TensorType(index.shape, x.dtype)
    return x.builder.emit("stablehlo.gather", [x, coordinates], result, **attributes)


def scatter_along(
    x: Value, index: Value, dim: int, updates: Value, combine: Combine | None = None
) -> Value:
    """The reverse of `gather_along`."""
    coordinates, attributes = _along(x, index, dim)
    updates = x.builder.full(index.shape, updates, x.dtype)
    return _scatter(x, coordinates, updates, combine, **attributes)


def _scatter(
    x: Value, coordinates: Value, updates: Value, combine: Combine | None, **attributes: Any
) -> Value:
    if x.numel == 0 or updates.numel == 0:
        return x
    b, name = x.builder, "maximum" if combine is maximum else "minimum" * (combine is minimum)
    if halves.is_needed(x, name):

        def scattered(base: Value, new: Value) -> Value:
            return _scatter(base, coordinates, new, combine, **attributes)

        def spread(best: Value) -> list[Value]:
            type_ = TensorType(updates.shape, best.dtype)
            return [best, b.emit("stablehlo.gather", [best, coordinates], type_, **attributes)]

        return halves.extreme(name, [x, updates], scattered, spread)
    region = b.region([TensorType((), x.dtype)] * 2, combine or (lambda _, new: new))
    operands = [x, coordinates, updates]
    return b.add("stablehlo.scatter", operands, [x.type], [region], **attributes)[0]
