"""`grid_sample` in two and three dimensions, and its gradients."""

import math
from collections.abc import Sequence
from typing import Any

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering.context import Context
from lazytpu.lowering.math.sampling import Sampler, Taps, linear_taps
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
_CUBIC_SHARPNESS = -0.75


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


def _taps(coordinate: Value, size: int, mode: int, padding: int, align_corners: bool) -> Taps:
    b, scale = coordinate.builder, (size - 1 if align_corners else size) / 2
    x = (coordinate + 1) * scale - (0 if align_corners else 0.5)
    if mode == CUBIC:
        offset = b.iota((4,), 0, x.dtype) - 1
        gap = x - hlo.floor(x) - offset
        weights, slopes = _cubic(hlo.absolute(gap), (offset == 0) | (offset == 1))
        places, _ = _brought_inside(hlo.floor(x) + offset, size, padding, align_corners)
        return Taps(places, weights, hlo.where(offset > 0, -slopes, slopes) * scale)
    x, slope = _brought_inside(x, size, padding, align_corners)
    if mode == NEAREST:
        return Taps(hlo.round_to_even(x), *(b.full(x.shape, fill, x.dtype) for fill in (1, 0)))
    taps = linear_taps(x)
    return taps._replace(slopes=slope * taps.slopes * scale)


def _sampler(x: Value, grid: Value, *options: Any) -> Sampler:
    rank = x.rank - 2
    grid = hlo.reshape(wide(grid), (x.shape[0], math.prod(grid.shape[1:-1]), rank))
    axes = [
        _taps(hlo.narrow(grid, 2, rank - 1 - axis, rank - axis), size, *options)
        for axis, size in enumerate(x.shape[2:])
    ]
    return Sampler(x, axes)


@rule(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(b: Context, x: Value, grid: Value, *options: Any) -> Value:
    s = _sampler(x, grid, *options)
    weights = s.weights()
    if x.rank == 5:
        weights = hlo.where(s.inside, weights, 0)  # where a NaN point gives zero, unlike in 2-d
    return hlo.reshape(hlo.movedim(s.samples(weights), 2, 1), b.result.shape)


@rule(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward(
    b: Context, grad: Value, x: Value, grid: Value, *rest: Any
) -> Sequence[Value]:
    s = _sampler(x, grid, *rest[:3])
    grad = hlo.reshape(wide(grad), (*x.shape[:2], s.shape[1]))
    x_grad, parts = s.gradients(hlo.movedim(grad, 1, 2))
    return x_grad, hlo.reshape(hlo.stack(parts[::-1], 2), grid.shape)
