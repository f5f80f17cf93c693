"""Reflection and replication padding, and their gradients. Negative widths crop."""

from collections.abc import Iterator, Sequence

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering.context import Context
from lazytpu.lowering.math.banded import repeat
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

_NAMES = [f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)]


def _sides(x: Value, widths: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each padded dimension with its two widths, which are listed from the last dimension."""
    for index in range(len(widths) // 2):
        yield x.rank - 1 - index, widths[2 * index], widths[2 * index + 1]


def _sources(b: Context, size: int, low: int, high: int) -> list[tuple[int, int]]:
    """The ranges of the input that the two borders copy."""
    if "reflection" in b.op.name:
        return [(1, 1 + low), (size - 1 - high, size - 1)]
    return [(0, 1), (size - 1, size)]


@rule(*(getattr(aten, name) for name in _NAMES))
def pad(b: Context, x: Value, widths: Sequence[int]) -> Value:
    for dim, *sides in _sides(x, widths):
        borders: list[list[Value]] = [[], []]
        for side, source in enumerate(_sources(b, x.shape[dim], *sides)):
            if sides[side] > 0:
                part = hlo.reverse(hlo.narrow(x, dim, *source), [dim])
                borders[side].append(repeat(part, dim, sides[side] // part.shape[dim]))
        x = hlo.concatenate([*borders[0], x, *borders[1]], dim)
        x = hlo.pad_dim(x, dim, min(sides[0], 0), min(sides[1], 0))
    return x


@rule(*(getattr(aten, f"{name}_backward") for name in _NAMES))
def pad_backward(b: Context, grad: Value, x: Value, widths: Sequence[int]) -> Value:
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
