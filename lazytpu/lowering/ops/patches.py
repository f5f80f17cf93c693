"""Cutting a tensor into overlapping patches, and adding patches back together."""

from collections.abc import Sequence

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering.arguments import axis, per_dimension
from lazytpu.lowering.context import Context
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

_MOST_SHIFTS = 64
"""Patches that overlap more often than this take a gather or a scatter."""


def _places(x: Value, count: int, size: int, step: int, dilation: int) -> Value:
    return x.builder.iota((count, size), 0) * step + x.builder.iota((count, size), 1) * dilation


def _cut(x: Value, dim: int, size: int, step: int, dilation: int) -> Value:
    """Replaces a dimension by two: the patch, and the place in it."""
    extent = (size - 1) * dilation + 1
    count, shifts = (x.shape[dim] - extent) // step + 1, -(-extent // step)
    if shifts > _MOST_SHIFTS:
        return hlo.take(x, _places(x, count, size, step, dilation), dim)
    blocks = count + shifts - 1
    padded = hlo.pad_dim(x, dim, 0, blocks * step - x.shape[dim])
    x = hlo.reshape(padded, (*x.shape[:dim], blocks, step, *x.shape[dim + 1 :]))
    parts = [hlo.narrow(x, dim, shift, shift + count) for shift in range(shifts)]
    return hlo.narrow(hlo.concatenate(parts, dim + 1), dim + 1, 0, extent, dilation)


def _overlap_add(x: Value, dim: int, length: int, step: int, dilation: int) -> Value:
    """The transpose of `_cut`, which makes the two dimensions one of this length."""
    before, (count, size), after = x.shape[:dim], x.shape[dim : dim + 2], x.shape[dim + 2 :]
    extent = (size - 1) * dilation + 1
    shifts = -(-extent // step)
    if shifts > _MOST_SHIFTS or x.numel == 0:
        zeros = x.builder.full((*before, length, *after), 0, x.dtype)
        places = _places(x, count, size, step, dilation)
        return hlo.scatter(zeros, [places], [dim], x, Value.__add__, at=dim)
    x, terms = hlo.pad_dim(x, dim + 1, 0, shifts * step - extent, dilation - 1), []
    for start in range(0, shifts * step, step):
        part = hlo.narrow(x, dim + 1, start, start + step)
        flat = hlo.reshape(part, (*before, count * step, *after))
        terms.append(hlo.pad_dim(flat, dim, start, length - start - count * step))
    return sum(terms[1:], terms[0])


def _per_axis(*lists: Sequence[int]) -> list[tuple[int, ...]]:
    return list(zip(*(per_dimension(values, 2) for values in lists), strict=True))


@rule(aten.im2col)
def im2col(b: Context, x: Value, *geometry: Sequence[int]) -> Value:
    first = x.rank - 2
    for dim, (size, dilation, pad, step) in zip(
        (first, first + 2), _per_axis(*geometry), strict=True
    ):
        x = _cut(hlo.pad_dim(x, dim, pad, pad), dim, size, step, dilation)
    order = [*range(first), first + 1, first + 3, first, first + 2]
    return hlo.reshape(hlo.transpose(x, order), b.result.shape)


@rule(aten.col2im)
def col2im(b: Context, x: Value, *geometry: Sequence[int]) -> Value:
    axes, leading = _per_axis(*geometry), b.result.shape[:-2]
    counts = [hlo.window_count(n, size, step, (pad, pad), d) for n, size, d, pad, step in axes]
    x, first = hlo.reshape(wide(x), (*leading, axes[0][1], axes[1][1], *counts)), len(leading)
    x = hlo.transpose(x, [*range(first), first + 2, first, first + 3, first + 1])
    for dim, (length, _, dilation, pad, step) in enumerate(axes, first):
        x = hlo.pad_dim(_overlap_add(x, dim, length + 2 * pad, step, dilation), dim, -pad, -pad)
    return x


@rule(aten.unfold_backward)
def unfold_backward(
    b: Context, grad: Value, shape: Sequence[int], dim: int, size: int, step: int
) -> Value:
    if not shape:
        return hlo.sum(grad, range(grad.rank))
    dim = axis(dim, len(shape))
    return _overlap_add(hlo.movedim(wide(grad), grad.rank - 1, dim + 1), dim, shape[dim], step, 1)
