"""Ops that move elements. One that would change nothing emits nothing."""

import builtins
import math
from collections.abc import Iterable, Sequence

import torch

from lazytpu.hlo.elementwise import bitcast, imag, make_complex, real
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import TensorType
from lazytpu.ir.numbers import Number
from lazytpu.ir.sizes import is_one, lift


def index_dtype(*limits: int) -> torch.dtype:
    """The narrowest dtype for indices below these limits. A TPU emulates 64-bit integers."""
    return torch.int32 if builtins.all(limit < 2**31 for limit in limits) else torch.int64


def inverse_permutation(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


def reshape(x: Value, shape: Iterable[int]) -> Value:
    shape = tuple(shape)
    if math.prod(shape) != x.numel:
        raise TypeError(f"cannot reshape {x.type} to {shape}")
    same = x.builder.same
    if x.made_by and x.made_by[0] == "reshape" and not same(x.shape, shape):
        x = x.made_by[1]
    if same(x.shape, shape):
        return x
    result = x.builder.emit("stablehlo.reshape", [x], TensorType(shape, x.dtype))
    result.made_by = ("reshape", x, ())
    return result


def transpose(x: Value, permutation: Iterable[int]) -> Value:
    dims = tuple(permutation)
    if x.made_by and x.made_by[0] == "transpose":
        _, x, inner = x.made_by
        dims = tuple(inner[dim] for dim in dims)
    shape = tuple(x.shape[dim] for dim in dims)
    moved = [dim for dim in dims if not is_one(x.shape[dim])]
    if moved == sorted(moved):
        return reshape(x, shape)
    result = x.builder.emit("stablehlo.transpose", [x], TensorType(shape, x.dtype), dims=dims)
    result.made_by = ("transpose", x, dims)
    return result


def movedim(x: Value, source: int, destination: int) -> Value:
    dims = [dim for dim in range(x.rank) if dim != source]
    dims.insert(destination, source)
    return transpose(x, dims)


def matrix_transpose(x: Value) -> Value:
    return movedim(x, x.rank - 1, x.rank - 2)


def unsqueeze(x: Value, dim: int) -> Value:
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def expand(x: Value, shape: Sequence[int], dims: Iterable[int] | None = None) -> Value:
    """Broadcasts. `dims` says where each dimension of `x` goes; by default, to the last ones."""
    adds_nothing = dims is not None and x.builder.same(math.prod(shape), x.numel)
    if adds_nothing and sorted(dims := list(dims or ())) == dims:
        return reshape(x, shape)
    return x.builder.broadcast(x, shape, dims)


def _count(start: int, limit: int, step: int) -> int:
    return len(range(start, limit, step))


def slice(
    x: Value, starts: Sequence[int], limits: Sequence[int], steps: Sequence[int] | None = None
) -> Value:
    starts, limits, steps = tuple(starts), tuple(limits), tuple(steps or [1] * x.rank)
    shape = tuple([lift(_count, *bounds) for bounds in zip(starts, limits, steps, strict=True)])
    if not (x.builder.any_size and shape) and shape == x.shape:
        return x
    result = TensorType(shape, x.dtype)
    return x.builder.emit("stablehlo.slice", [x], result, starts=starts, limits=limits, steps=steps)


def narrow(x: Value, dim: int, start: int, limit: int, step: int = 1) -> Value:
    starts, limits, steps = [0] * x.rank, list(x.shape), [1] * x.rank
    starts[dim], limits[dim], steps[dim] = start, limit, step
    return slice(x, starts, limits, steps)


def select(x: Value, dim: int, index: int) -> Value:
    return reshape(narrow(x, dim, index, index + 1), x.shape[:dim] + x.shape[dim + 1 :])


def _known(starts: Sequence[Operand]) -> list[int] | None:
    numbers = [Number.of(start) for start in starts if not isinstance(start, Value)]
    if len(numbers) == len(starts) and builtins.all(number.is_constant for number in numbers):
        return [number.peek() for number in numbers]
    return None


def _start_values(x: Value, starts: Sequence[Operand]) -> list[Value]:
    return [x.builder.value(start, index_dtype(*x.shape)) for start in starts]


def slice_at(x: Value, starts: Sequence[Operand], sizes: Sequence[int]) -> Value:
    """A slice whose start may be a number or a 0-d value. XLA clamps such a start."""
    known = _known(starts)
    if known is not None:
        return slice(x, known, [start + size for start, size in zip(known, sizes, strict=True)])
    operands = [x, *_start_values(x, starts)]
    return x.builder.emit("stablehlo.dynamic_slice", operands, TensorType(tuple(sizes), x.dtype))


def update_at(x: Value, update: Value, starts: Sequence[Operand]) -> Value:
    is_whole = x.builder.same(update.shape, x.shape)
    if is_whole and not builtins.any(isinstance(at, Value) for at in starts):
        return update
    operands = [x, update, *_start_values(x, starts)]
    return x.builder.emit("stablehlo.dynamic_update_slice", operands, x.type)


def slice_along(x: Value, dim: int, start: Operand, size: int = 1) -> Value:
    """`slice_at` in one dimension. It keeps the others whole."""
    starts = [start if other == dim else 0 for other in range(x.rank)]
    return slice_at(x, starts, (*x.shape[:dim], size, *x.shape[dim + 1 :]))


def update_along(x: Value, update: Value, dim: int, start: Operand) -> Value:
    return update_at(x, update, [start if other == dim else 0 for other in range(x.rank)])


def row(x: Value, index: Value) -> Value:
    return reshape(slice_along(x, 0, index), x.shape[1:])


def with_row(x: Value, index: Value, update: Value) -> Value:
    return update_along(x, unsqueeze(update, 0), 0, index)


def concatenate(parts: Sequence[Value], dim: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[dim] = builtins.sum(part.shape[dim] for part in parts)
    result = TensorType(tuple(shape), parts[0].dtype)
    return parts[0].builder.emit("stablehlo.concatenate", parts, result, dim=dim)


def stack(parts: Sequence[Value], dim: int) -> Value:
    return concatenate([unsqueeze(part, dim) for part in parts], dim)


def pad(x: Value, widths: Sequence[tuple[int, int, int]], fill: Operand = 0) -> Value:
    """`widths` has (before, after, between) for each dimension. The first two may be negative."""
    if not ((x.builder.any_size and widths) or builtins.any(map(builtins.any, widths))):
        return x
    shape = tuple(
        size + low + high + between * max(size - 1, 0)
        for size, (low, high, between) in zip(x.shape, widths, strict=True)
    )
    low, high, between = zip(*widths, strict=True)
    operands, result = [x, x.builder.value(fill, x.dtype)], TensorType(shape, x.dtype)
    return x.builder.emit("stablehlo.pad", operands, result, low=low, high=high, between=between)


def pad_dim(x: Value, dim: int, low: int, high: int, between: int = 0, fill: Operand = 0) -> Value:
    return pad(x, [(low, high, between) if d == dim else (0, 0, 0) for d in range(x.rank)], fill)


def reverse(x: Value, dims: Iterable[int]) -> Value:
    dims = [dim for dim in dims if x.shape[dim] and not is_one(x.shape[dim])]
    if not dims:
        return x
    return x.builder.emit("stablehlo.reverse", [x], x.type, dims=tuple(dims))


def reinterpret(flat: Value, dtype: torch.dtype) -> Value:
    """The bytes of a vector as a vector of another dtype, padded to a whole element."""
    if flat.dtype == dtype:
        return flat
    if flat.dtype.is_complex:
        parts = reshape(stack([real(flat), imag(flat)], 1), (2 * flat.numel,))
        return reinterpret(parts, dtype)
    if dtype.is_complex:
        pairs = _grouped(reinterpret(flat, dtype.to_real()), 2)
        return make_complex(select(pairs, 1, 0), select(pairs, 1, 1))
    if flat.dtype == torch.bool:
        return reinterpret(flat.to(torch.uint8), dtype)
    if dtype == torch.bool:
        return reinterpret(flat, torch.uint8).to(dtype)
    if dtype.itemsize > flat.dtype.itemsize:
        flat = _grouped(flat, dtype.itemsize // flat.dtype.itemsize)
    result = bitcast(flat, dtype)
    return reshape(result, (result.numel,))


def _grouped(flat: Value, size: int) -> Value:
    padded = pad_dim(flat, 0, 0, -flat.numel % size)
    return reshape(padded, (padded.numel // size, size))
