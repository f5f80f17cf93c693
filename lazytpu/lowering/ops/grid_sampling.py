"""`grid_sample` in two and three dimensions, and its gradients."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering.context import Context
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
_CUBIC_SHARPNESS = -0.75


class _Taps(NamedTuple):
    """What each point reads along one axis. All are of shape (batch, point, tap)."""

    places: Value
    weights: Value
    slopes: Value
    """The weights' derivatives by the grid's coordinate."""


def _brought_inside(x: Value, size: int, padding: int, align_corners: bool) -> tuple[Value, Value]:
    """The coordinate after the padding mode, and its derivative."""
    slope = x.builder.full(x.shape, 1, x.dtype)
    if padding == ZEROS:
        return x, slope
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding == REFLECTION and span:
        within = hlo.absolute(x - low) % (2 * span)
        returning = within >= span
        slope = hlo.where((x < low) ^ returning, -slope, slope)
        x = hlo.where(returning, 2 * span - within, within) + low
    slope = hlo.where((x > 0) & (x < size - 1), slope, 0)
    return hlo.where(x > 0, hlo.minimum(x, size - 1), 0), slope


def _cubic(distance: Value, inner: Value) -> tuple[Value, Value]:
    """Keys' kernel and its derivative."""
    a, d = _CUBIC_SHARPNESS, distance
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    near_slope, far_slope = (3 * (a + 2) * d - 2 * (a + 3)) * d, (3 * a * d - 10 * a) * d + 8 * a
    return hlo.where(inner, near, far), hlo.where(inner, near_slope, far_slope)


def _taps(coordinate: Value, size: int, mode: int, padding: int, align_corners: bool) -> _Taps:
    b, scale = coordinate.builder, (size - 1 if align_corners else size) / 2
    x = (coordinate + 1) * scale - (0 if align_corners else 0.5)
    if mode == CUBIC:
        offset = b.iota((4,), 0, x.dtype) - 1
        gap = x - hlo.floor(x) - offset
        weights, slopes = _cubic(hlo.absolute(gap), (offset == 0) | (offset == 1))
        places, _ = _brought_inside(hlo.floor(x) + offset, size, padding, align_corners)
        return _Taps(places, weights, hlo.where(offset > 0, -slopes, slopes) * scale)
    x, slope = _brought_inside(x, size, padding, align_corners)
    if mode == NEAREST:
        return _Taps(hlo.round_to_even(x), *(b.full(x.shape, fill, x.dtype) for fill in (1, 0)))
    offset, fraction = b.iota((2,), 0, x.dtype), x - hlo.floor(x)
    weights = hlo.where(offset == 0, 1 - fraction, fraction)
    return _Taps(hlo.floor(x) + offset, weights, slope * (2 * offset - 1) * scale)


class _Sampler:
    """Reads all taps in one gather of whole channel vectors."""

    def __init__(self, b: Context, x: Value, grid: Value, *options: Any) -> None:
        batch, channels, *sizes = x.shape
        rank, points = len(sizes), math.prod(grid.shape[1:-1])
        self.rows = hlo.movedim(hlo.reshape(x, (batch, channels, math.prod(sizes))), 1, 2)
        grid = hlo.reshape(wide(grid), (batch, points, rank))
        self.axes = [
            _taps(hlo.narrow(grid, 2, rank - 1 - axis, rank - axis), size, *options)
            for axis, size in enumerate(sizes)
        ]
        self.shape = (batch, points, *(taps.places.shape[2] for taps in self.axes))
        self.tap_dims = range(2, 2 + rank)

        dtype = hlo.index_dtype(math.prod(sizes) + 1)
        row, inside = b.full(self.shape, 0, dtype), []
        for axis, (size, taps) in enumerate(zip(sizes, self.axes, strict=True)):
            places = self._along(axis, taps.places)
            inside.append((places >= 0) & (places < size))
            row = row * size + places.to(dtype)
        self.inside = functools.reduce(Value.__and__, inside)
        self.index = [b.iota(self.shape, 0, dtype), hlo.where(self.inside, row, math.prod(sizes))]

    def _along(self, axis: int, x: Value) -> Value:
        return x.builder.broadcast(x, self.shape, [0, 1, 2 + axis])

    def weights(self, slope_along: int | None = None) -> Value:
        factors = [
            self._along(axis, taps.slopes if axis == slope_along else taps.weights)
            for axis, taps in enumerate(self.axes)
        ]
        return functools.reduce(Value.__mul__, factors)

    def values(self) -> Value:
        gathered = wide(hlo.gather(self.rows, self.index, [0, 1]))
        return hlo.where(_for_each_channel(self.inside), gathered, 0)


def _for_each_channel(x: Value) -> Value:
    return hlo.unsqueeze(x, x.rank)


@rule(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(b: Context, x: Value, grid: Value, *options: Any) -> Value:
    s = _Sampler(b, x, grid, *options)
    weights = s.weights()
    if x.rank == 5:
        weights = hlo.where(s.inside, weights, 0)  # where a NaN point gives zero, unlike in 2-d
    out = hlo.sum(s.values() * _for_each_channel(weights), s.tap_dims)
    return hlo.reshape(hlo.movedim(out, 2, 1), b.result.shape)


@rule(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward(
    b: Context, grad: Value, x: Value, grid: Value, *rest: Any
) -> Sequence[Value]:
    s = _Sampler(b, x, grid, *rest[:3])
    batch, points, channels = *s.shape[:2], x.shape[1]
    grad = hlo.reshape(wide(grad), (batch, channels, points))
    grad = b.broadcast(hlo.movedim(grad, 1, 2), (*s.shape, channels), [0, 1, len(s.shape)])
    zeros, shares = b.full(s.rows.shape, 0, grad.dtype), grad * _for_each_channel(s.weights())
    x_grad = hlo.movedim(hlo.scatter(zeros, s.index, [0, 1], shares, Value.__add__), 2, 1)
    pull = hlo.sum(grad * s.values(), [len(s.shape)])
    parts = [hlo.sum(pull * s.weights(axis), s.tap_dims) for axis in range(len(s.axes))]
    return hlo.reshape(x_grad, x.shape), hlo.reshape(hlo.stack(parts[::-1], 2), grid.shape)
