"""Gather and scatter by coordinates. Bounds are the caller's to check."""

from collections.abc import Callable, Sequence

from lazytpu.ir import TensorType
from lazytpu.lowering.builder import broadcast_shapes, int_array, int_list
from lazytpu.lowering.hlo.shapes import index_dtype, stack, unsqueeze
from lazytpu.lowering.value import Value

Combine = Callable[[Value, Value], Value]


def _coordinates(x: Value, indices: Sequence[Value]) -> Value:
    shape, dtype = broadcast_shapes(*(i.shape for i in indices)), index_dtype(max(x.shape))
    return stack([x.builder.full(shape, index, dtype) for index in indices], len(shape))


def _fields(**fields: Sequence[int] | int) -> str:
    return ", ".join(
        f"{name} = {value if isinstance(value, int) else int_list(value)}"
        for name, value in fields.items()
    )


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
    numbers = _fields(
        offset_dims=places,
        collapsed_slice_dims=dims,
        start_index_map=dims,
        index_vector_dim=len(index_shape),
    )
    return x.builder.generic(
        "stablehlo.gather",
        [x, coordinates],
        [result],
        dimension_numbers=f"#stablehlo.gather<{numbers}>",
        slice_sizes=int_array(1 if dim in dims else size for dim, size in enumerate(x.shape)),
    )[0]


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
    numbers = _fields(
        update_window_dims=places,
        inserted_window_dims=dims,
        scatter_dims_to_operand_dims=dims,
        index_vector_dim=len(index_shape),
    )
    return _scatter(x, coordinates, updates, combine, numbers)


def _along(x: Value, index: Value, dim: int) -> tuple[Value, list[int]]:
    coordinates = unsqueeze(index.to(index_dtype(x.shape[dim])), index.rank)
    return coordinates, [other for other in range(x.rank) if other != dim]


def gather_along(x: Value, index: Value, dim: int) -> Value:
    """Each line of `x` along `dim`, at the same line of `index`. Their other sizes are equal."""
    if x.numel == 0 or index.numel == 0:
        return x.builder.full(index.shape, 0, x.dtype)
    coordinates, others = _along(x, index, dim)
    numbers = _fields(
        collapsed_slice_dims=[dim],
        operand_batching_dims=others,
        start_indices_batching_dims=others,
        start_index_map=[dim],
        index_vector_dim=x.rank,
    )
    return x.builder.generic(
        "stablehlo.gather",
        [x, coordinates],
        [TensorType(index.shape, x.dtype)],
        dimension_numbers=f"#stablehlo.gather<{numbers}>",
        slice_sizes=int_array([1] * x.rank),
    )[0]


def scatter_along(
    x: Value, index: Value, dim: int, updates: Value, combine: Combine | None = None
) -> Value:
    """The reverse of `gather_along`."""
    coordinates, others = _along(x, index, dim)
    numbers = _fields(
        inserted_window_dims=[dim],
        input_batching_dims=others,
        scatter_indices_batching_dims=others,
        scatter_dims_to_operand_dims=[dim],
        index_vector_dim=x.rank,
    )
    return _scatter(x, coordinates, x.builder.full(index.shape, updates, x.dtype), combine, numbers)


def _scatter(
    x: Value, coordinates: Value, updates: Value, combine: Combine | None, numbers: str
) -> Value:
    if x.numel == 0 or updates.numel == 0:
        return x
    return x.builder.generic(
        "stablehlo.scatter",
        [x, coordinates, updates],
        [x.type],
        [x.builder.region([TensorType((), x.dtype)] * 2, combine or (lambda _, new: new))],
        scatter_dimension_numbers=f"#stablehlo.scatter<{numbers}>",
    )[0]
