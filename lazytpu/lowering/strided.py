"""Reads and writes a strided view of a storage's value.

A view whose dimensions nest without overlap is a slice of the storage seen as a grid. Any other is
a gather or a scatter.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import Layout, sizes
from lazytpu.ir.numbers import Number, apply
from lazytpu.ir.types import Shape


def in_memory_order(value: Value, layout: Layout) -> Value:
    """A storage's value, flat."""
    return hlo.reshape(hlo.transpose(value, layout.order), (value.numel,))


def _from_memory_order(flat: Value, layout: Layout) -> Value:
    packed = hlo.reshape(flat, [layout.shape[dim] for dim in layout.order])
    return hlo.transpose(packed, hlo.inverse_permutation(layout.order))


def _apply_flags(value: Value, view: Layout) -> Value:
    value = hlo.conj(value) if view.conj else value
    return -value if view.neg else value


def _spread_dims(view: Layout) -> list[int]:
    """The dimensions along which the address changes, outermost first."""
    return [x for x in view.order if not sizes.is_one(view.shape[x]) and view.strides[x] > 0]


@dataclass(frozen=True)
class _GridSlice:
    """Part of a grid: along each axis, `sizes` elements that lie `steps` apart."""

    grid: Shape
    pitches: Shape
    sizes: Shape
    steps: Shape

    @classmethod
    def over(cls, length: int, axes: Sequence[tuple[int, int]]) -> "_GridSlice":
        """For a storage of this length and a view's (size, stride) pairs, outermost first."""
        rows, outer = [], length
        for size, stride in [*axes, (1, 1)]:
            pitch = sizes.lift(math.gcd, outer, stride)
            if not (sizes.is_one(size) and sizes.same(outer, pitch)):
                rows.append((outer // pitch, pitch, size, stride // pitch))
            outer = pitch
        return cls(*(tuple(row[column] for row in rows) for column in range(4)))

    @property
    def spans(self) -> Shape:
        return tuple((n - 1) * step + 1 for n, step in zip(self.sizes, self.steps, strict=True))

    def starts(self, offset: int) -> list[int]:
        return [offset // pitch % n for n, pitch in zip(self.grid, self.pitches, strict=True)]

    def holds(self, offset: int) -> bool:
        """Whether the view stays inside each axis, so that it does not wrap into the next row."""
        return all(
            start + span <= size
            for start, span, size in zip(self.starts(offset), self.spans, self.grid, strict=True)
        )

    def starts_at(self, offset: Number) -> list[Number]:
        return [
            Number.of(0) if sizes.same(span, size) else offset // pitch % size
            for size, pitch, span in zip(self.grid, self.pitches, self.spans, strict=True)
        ]


def _merged(axes: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and sizes.same(merged[-1][1], size * stride):
            size *= merged.pop()[0]
        merged.append((size, stride))
    return merged


def _window(length: int, base: Layout, view: Layout, offset: Number) -> _GridSlice | None:
    axes = [(view.shape[dim], view.strides[dim]) for dim in _spread_dims(view)]
    # Unmerged keeps the user's dimensions, and with them their sharding. A flat storage, such as a
    # bucket of DDP, stays flat, because XLA copies all of it for an update in another shape.
    for merges in (True, False) if len(base.shape) == 1 else (False, True):
        window = _GridSlice.over(length, _merged(axes) if merges else axes)
        if window.holds(offset.peek()) if offset.is_constant else apply(window.holds, offset):
            return window
    return None


def _addresses(flat: Value, view: Layout, offset: Number) -> Value:
    b, dims = flat.builder, _spread_dims(view)
    shape, dtype = [view.shape[dim] for dim in dims], hlo.index_dtype(flat.numel)
    terms = (b.iota(shape, axis, dtype) * view.strides[dim] for axis, dim in enumerate(dims))
    return functools.reduce(Value.__add__, terms, b.value(offset, dtype))


def read(value: Value, base: Layout, view: Layout, offset: Number) -> Value:
    b = value.builder
    if view.type.numel == 0:
        return b.full(view.shape, 0, view.dtype)
    flat, offset = hlo.reinterpret(in_memory_order(value, base), view.dtype), offset.specialize()
    window = _window(flat.numel, base, view, offset)
    if window is None:
        picked = hlo.take(flat, _addresses(flat, view, offset), 0)
    else:
        grid = hlo.reshape(flat, window.grid)
        spanned = hlo.slice_at(grid, window.starts_at(offset), window.spans)
        picked = hlo.slice(spanned, [0] * grid.rank, window.spans, window.steps)
    dims = _spread_dims(view)
    picked = hlo.reshape(picked, [view.shape[dim] for dim in dims])
    picked = hlo.transpose(picked, [dims.index(dim) for dim in sorted(dims)])
    return _apply_flags(hlo.expand(picked, view.shape, sorted(dims)), view)


def write(value: Value, update: Value, base: Layout, view: Layout, offset: Number) -> Value:
    if view.type.numel == 0:
        return value
    dims = _spread_dims(view)
    limits = [size if dim in dims else 1 for dim, size in enumerate(view.shape)]
    update = hlo.slice(_apply_flags(update, view), [0] * update.rank, limits)
    update = hlo.reshape(hlo.transpose(update, view.order), [view.shape[dim] for dim in dims])

    flat, offset = hlo.reinterpret(in_memory_order(value, base), view.dtype), offset.specialize()
    window = _window(flat.numel, base, view, offset)
    if window is None:
        flat = hlo.scatter(flat, [_addresses(flat, view, offset)], [0], update)
    else:
        grid, starts = hlo.reshape(flat, window.grid), window.starts_at(offset)
        update = _spread(hlo.reshape(update, window.sizes), window, grid, starts)
        flat = hlo.reshape(hlo.update_at(grid, update, starts), flat.shape)
    return _from_memory_order(
        hlo.narrow(hlo.reinterpret(flat, base.dtype), 0, 0, value.numel), base
    )


def _spread(update: Value, window: _GridSlice, grid: Value, starts: list[Number]) -> Value:
    """The update, with the grid's old values in the gaps between its elements."""
    if sizes.same(window.spans, window.sizes):
        return update
    gaps = [(0, 0, step - 1) for step in window.steps]
    written = hlo.pad(update.builder.full(update.shape, True, torch.bool), gaps, False)
    return hlo.where(written, hlo.pad(update, gaps), hlo.slice_at(grid, starts, window.spans))
