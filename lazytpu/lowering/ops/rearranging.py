"""Ops that copy elements to other places: joining, padding, flipping, rolling, masking."""

from collections.abc import Iterator, Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir.numbers import Number, apply
from lazytpu.lowering.arguments import axis, fill_value, slice_start
from lazytpu.lowering.context import Context
from lazytpu.lowering.math.banded import repeat
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule


@rule(aten.cat.default)
def cat(b: Context, parts: Sequence[Value], dim: int) -> Value:
    if b.result.numel == 0:
        return b.full(b.result.shape, 0, b.result.dtype)
    kept = [part.to(b.result.dtype) for part in parts if part.numel]
    return hlo.concatenate(kept, axis(dim, kept[0].rank))


@rule(aten.stack.default)
def stack(b: Context, parts: Sequence[Value], dim: int) -> Value:
    return hlo.stack([part.to(b.result.dtype) for part in parts], axis(dim, parts[0].rank + 1))


@rule(aten.flip, example=lambda: (torch.randn(2, 3, 4), [0, -1]))
def flip(b: Context, x: Value, dims: Sequence[int]) -> Value:
    return hlo.reverse(x, [axis(dim, x.rank) for dim in dims if x.rank])


@rule(aten.repeat)
def tile(b: Context, x: Value, counts: Sequence[int]) -> Value:
    sizes = (1,) * (len(counts) - x.rank) + x.shape
    tiled = [size for pair in zip(counts, sizes, strict=True) for size in pair]
    spread = b.broadcast(hlo.reshape(x, sizes), tiled, range(1, len(tiled), 2))
    return hlo.reshape(spread, b.result.shape)


@rule(aten.constant_pad_nd)
def constant_pad(b: Context, x: Value, widths: Sequence[int], fill: Number) -> Value:
    pairs = [(widths[i], widths[i + 1], 0) for i in reversed(range(0, len(widths), 2))]
    return hlo.pad(x, [(0, 0, 0)] * (x.rank - len(pairs)) + pairs, fill_value(b, fill, x.dtype))


@rule(aten.roll, moving=("shifts",), example=lambda: (torch.randn(3, 4), [1, -6], [0, 1]))
def roll(b: Context, x: Value, shifts: Sequence[Number], dims: Sequence[int]) -> Value:
    if x.numel == 0:
        return x
    if not dims or x.rank == 0:
        return hlo.reshape(roll(b, hlo.reshape(x, (x.numel,)), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        dim, size = axis(dim, x.rank), x.shape[dim]
        x = hlo.slice_along(hlo.concatenate([x, x], dim), dim, -shift.specialize() % size, size)
    return x


@rule(aten.tril, aten.triu, moving=("diagonal",))
def triangle(b: Context, x: Value, diagonal: Number) -> Value:
    shape = x.shape[-2:]
    limited = apply(max, -shape[0], apply(min, diagonal.specialize(), shape[1]))
    above = b.iota(shape, 1) - b.iota(shape, 0) - b.value(limited, torch.int32)
    return hlo.where(above >= 0 if b.op.target is aten.triu.default else above <= 0, x, 0)


def _placed(b: Context, part: Value, dim: int, start: Number) -> Value:
    """Zeros of the result's shape, with `part` put in along `dim`."""
    if start.is_constant:
        low = start.peek()
        return hlo.pad_dim(part, dim, low, b.result.shape[dim] - part.shape[dim] - low)
    return hlo.update_along(b.full(b.result.shape, 0, part.dtype), part, dim, start)


@rule(aten.select_backward, moving=("index",))
def select_backward(
    b: Context, grad: Value, shape: Sequence[int], dim: int, index: Number
) -> Value:
    dim = axis(dim, len(shape))
    return _placed(b, hlo.unsqueeze(grad, dim), dim, index.specialize() % shape[dim])


@rule(aten.slice_backward, moving=("start", "end"))
def slice_backward(
    b: Context, grad: Value, shape: Sequence[int], dim: int, start: Number, end: Number, step: int
) -> Value:
    dim = axis(dim, len(shape))
    first = slice_start(start, shape[dim])
    return _placed(b, hlo.pad_dim(grad, dim, 0, 0, step - 1), dim, first)


_BORDER_PADS = [
    f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)
]


def _sides(x: Value, widths: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each padded dimension with its two widths, which are listed from the last dimension."""
    for index in range(len(widths) // 2):
        yield x.rank - 1 - index, widths[2 * index], widths[2 * index + 1]


def _sources(b: Context, size: int, low: int, high: int) -> list[tuple[int, int]]:
    """The ranges of the input that the two borders copy."""
    if "reflection" in b.op.name:
        return [(1, 1 + low), (size - 1 - high, size - 1)]
    return [(0, 1), (size - 1, size)]


@rule(*(getattr(aten, name) for name in _BORDER_PADS))
def border_pad(b: Context, x: Value, widths: Sequence[int]) -> Value:
    """Reflection and replication. Negative widths crop."""
    for dim, *sides in _sides(x, widths):
        borders: list[list[Value]] = [[], []]
        for side, source in enumerate(_sources(b, x.shape[dim], *sides)):
            if sides[side] > 0:
                part = hlo.reverse(hlo.narrow(x, dim, *source), [dim])
                borders[side].append(repeat(part, dim, sides[side] // part.shape[dim]))
        x = hlo.concatenate([*borders[0], x, *borders[1]], dim)
        x = hlo.pad_dim(x, dim, min(sides[0], 0), min(sides[1], 0))
    return x


@rule(*(getattr(aten, f"{name}_backward") for name in _BORDER_PADS))
def border_pad_backward(b: Context, grad: Value, x: Value, widths: Sequence[int]) -> Value:
    for dim, low, high in _sides(x, widths):
        whole = hlo.pad_dim(wide(grad), dim, max(-low, 0), max(-high, 0))
        size, low, high = x.shape[dim], max(low, 0), max(high, 0)
        grad = hlo.narrow(whole, dim, low, low + size)
        borders = [(0, low), (low + size, low + size + high)]
        for border, (start, end) in zip(borders, _sources(b, size, low, high), strict=True):
            if border[0] < border[1]:
                part = hlo.reverse(hlo.narrow(whole, dim, *border), [dim])
                part = hlo.sum(part, [dim], keepdim=True) if end - start == 1 else part
                grad = grad + hlo.pad_dim(part, dim, start, size - end)
    return grad
