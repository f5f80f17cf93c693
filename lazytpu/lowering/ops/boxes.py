"""Non-maximum suppression, and the pooling of regions of interest, as torchvision defines them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir.numbers import Number, apply
from lazytpu.lowering import vision_ops
from lazytpu.lowering.arguments import checked_index
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import rule

#: This many boxes at a time are compared with all the others, so that memory stays linear.
_TILE = 128


def _rounded_down(threshold: float) -> float:
    """The CPU compares a float32 overlap with the threshold in double precision."""
    nearest = np.float32(threshold)
    return float(np.nextafter(nearest, -np.inf) if float(nearest) > threshold else nearest)


def _overlaps(first: Value, second: Value) -> Value:
    """The intersection over the union, for each pair. Both have a row for each coordinate."""
    a = [hlo.unsqueeze(hlo.select(first, 0, i), 1) for i in range(4)]
    c = [hlo.select(second, 0, i) for i in range(4)]
    width, height = (
        hlo.maximum(hlo.minimum(a[i + 2], c[i + 2]) - hlo.maximum(a[i], c[i]), 0) for i in range(2)
    )
    first_area, second_area = ((x[2] - x[0]) * (x[3] - x[1]) for x in (a, c))
    return width * height / (first_area + second_area - width * height)


@rule(vision_ops.suppress)
def suppress(b: Context, boxes: Value, scores: Value, threshold: Number) -> list[Value]:
    count = scores.numel
    tiles, order = (count - 1) // _TILE + 1, lines.sort(scores, 0, descending=True)[1]
    boxes = hlo.matrix_transpose(hlo.take(wide(boxes), order, 0))
    boxes = hlo.pad_dim(boxes, 1, 0, tiles * _TILE - count)
    if boxes.dtype == torch.float32:
        threshold = apply(_rounded_down, threshold)
    limit, places = b.value(threshold, boxes.dtype), b.iota(boxes.shape[1:], 0)

    def settle(tile: Value, alive: Value) -> list[Value]:
        start = tile * _TILE
        is_later = places > b.iota((_TILE, 1), 0) + start
        hits = (_overlaps(hlo.slice_along(boxes, 1, start, _TILE), boxes) > limit) & is_later
        own, within = (
            hlo.slice_along(alive, 0, start, _TILE),
            hlo.slice_along(hits, 1, start, _TILE),
        )

        def spared(kept: Value, hits: Value) -> Value:
            return ~hlo.any(hits & hlo.unsqueeze(kept, 1), [0])

        # Each turn settles at least the next box, and usually all in a few turns.
        kept, _ = hlo.while_loop(
            lambda kept, before: hlo.any(kept != before, [0]),
            lambda kept, _: [own & spared(kept, within), kept],
            [own, ~own],
        )
        return [alive & spared(kept, hits)]

    alive = hlo.narrow(hlo.for_loop(tiles, settle, [places < count])[0], 0, 0, count)
    return [hlo.take(order, lines.where_set(alive, count), 0), hlo.sum(alive.to(torch.int32), [0])]


class _Axis(NamedTuple):
    """How the bins of all regions read the rows or the columns. Values are (region, bin)."""

    taps: Operand
    """The most that any bin has."""
    tap: Callable[[Value], tuple[Value, Value]]
    """From a tap's number, to its places and their weights. A place of -1 is none."""
    samples: Value
    """What a bin's sum is divided by."""


def _interpolated(start: Value, length: Value, bins: int, size: int, ratio: int) -> _Axis:
    """Evenly spaced samples, each between two pixels."""
    b, width = start.builder, hlo.exact_divide(length, bins)
    low = start + b.iota((1, bins), 1, start.dtype) * width
    samples = b.full(low.shape, ratio if ratio > 0 else hlo.ceil(width), low.dtype)
    skipped, count = b.full(low.shape, 0, low.dtype), b.constant(ratio, torch.int32)
    if ratio <= 0:  # however large a box is, only so many of its samples fall on the image
        skipped = hlo.maximum(hlo.floor((-1 - low) * samples / width) - 1, 0)
        needed = hlo.minimum(samples - skipped, 2 * size + 8)
        count = hlo.amax(hlo.where(needed > 0, needed, 0).to(torch.int32), [0, 1])

    def tap(number: Value) -> tuple[Value, Value]:
        sample, is_upper = skipped + (number / 2).to(low.dtype), number % 2
        at = low + hlo.exact_divide((sample + 0.5) * width, samples)
        counts = (sample < samples) & (at >= -1) & (at <= size)
        at = hlo.clamp(at, 0, size - 1)
        place, fraction = hlo.floor(at).to(torch.int32) + is_upper, at - hlo.floor(at)
        weight = hlo.where(is_upper == 1, fraction, 1 - fraction)
        return hlo.where(counts & (place < size), place, -1), weight

    return _Axis(2 * count, tap, samples)


def _whole_pixels(start: Value, length: Value, bins: int, size: int) -> _Axis:
    b, width = start.builder, hlo.exact_divide(hlo.maximum(length, 1), bins)
    number = b.iota((1, bins), 1, start.dtype)
    edges = hlo.floor(number * width), hlo.ceil((number + 1) * width)
    low, high = (hlo.clamp((start + edge).to(torch.int32), 0, size) for edge in edges)
    ones = b.full(low.shape, 1, start.dtype)

    def tap(number: Value) -> tuple[Value, Value]:
        return hlo.where(low + number < high, low + number, -1), ones

    return _Axis(hlo.amax(high - low, [0, 1]), tap, (high - low).to(start.dtype))


def _rounded(x: Value) -> Value:
    """Halves go away from zero."""
    whole = hlo.trunc(x)
    return hlo.where(hlo.absolute(x - whole) >= 0.5, whole + hlo.sign(x), whole)


def _axis(kind: str, start: Value, end: Value, bins: int, size: int, ratio: int) -> _Axis:
    if kind in ("max", "mean"):
        start, end = _rounded(start), _rounded(end)
        return _whole_pixels(start, end - start + int(kind == "max"), bins, size)
    if kind == "aligned":
        return _interpolated(start - 0.5, (end - 0.5) - (start - 0.5), bins, size, ratio)
    return _interpolated(start, hlo.maximum(end - start, 1), bins, size, ratio)


def _images_of(b: Context, rois: Value, count: int) -> Value:
    message = f"a region of interest is in image {{}}, but the batch has {count}"
    index = hlo.select(rois, 1, 0).to(torch.int32)
    return hlo.reshape(checked_index(b, index, count, IndexError, message), (rois.shape[0], 1, 1))


class _Regions:
    """Walks over the taps of all bins at once. Pooled values are (region, row, column, channel)."""

    def __init__(
        self,
        b: Context,
        shape: Sequence[int],
        rois: Value,
        scale: Number,
        bins: Sequence[int],
        ratio: int,
        kind: str,
        by_position: bool,
        *,
        margin: int = 0,
    ) -> None:
        """No bin reads the last `margin` rows and columns."""
        self._images = _images_of(b, rois, shape[0])
        left, top, right, bottom = (
            hlo.narrow(wide(rois), 1, i, i + 1) * scale for i in range(1, 5)
        )
        self._rows = _axis(kind, top, bottom, bins[0], shape[2] - margin, ratio)
        self._columns = _axis(kind, left, right, bins[1], shape[3] - margin, ratio)
        samples = hlo.unsqueeze(_by_row(self._rows.samples) * _by_column(self._columns.samples), 3)
        self.is_empty = samples <= 0
        # Only `ps_roi_align` gives NaN for a box without samples.
        self.samples = samples if by_position and kind == "aligned" else hlo.maximum(samples, 1)
        #: With `by_position`, each bin has channels of its own.
        own = tuple(bins) if by_position else ()
        self._own = [b.iota((1, *own), dim) for dim in (1, 2)] if own else []
        self.split = (shape[0], shape[1] // math.prod(own), *own, *shape[2:])
        self.dims = range(len(self.split) - 1)
        self.shape = (rois.shape[0], *bins, self.split[1])

    def channels_last(self, x: Value) -> Value:
        return hlo.movedim(hlo.reshape(x, self.split), 1, len(self.dims))

    def walk(self, visit: Callable[..., Sequence[Value]], state: Sequence[Value]) -> list[Value]:
        """`visit` gets a tap's coordinates, whether it counts, its weights, and the state."""

        def along_row(i: Value, *state: Value) -> list[Value]:
            rows, row_weights = map(_by_row, self._rows.tap(i))

            def at_column(j: Value, *state: Value) -> Sequence[Value]:
                columns, weights = map(_by_column, self._columns.tap(j))
                parts = (rows >= 0) & (columns >= 0), row_weights * weights
                index = [self._images, *self._own, rows, columns]
                return visit(index, *(hlo.unsqueeze(part, 3) for part in parts), *state)

            return hlo.for_loop(self._columns.taps, at_column, state)

        return hlo.for_loop(self._rows.taps, along_row, state)


def _by_row(x: Value) -> Value:
    return hlo.unsqueeze(x, 2)


def _by_column(x: Value) -> Value:
    return hlo.unsqueeze(x, 1)


@rule(vision_ops.pool_regions)
def pool_regions(b: Context, x: Value, *options: Any) -> Value:
    # `ps_roi_pool` leaves out the last row and column, though its gradient does not.
    r = _Regions(b, x.shape, *options, margin=int(options[-2] == "mean"))
    x = r.channels_last(x)

    def add(index: list[Value], counts: Value, weights: Value, total: Value) -> list[Value]:
        return [total + hlo.where(counts, wide(hlo.gather(x, index, r.dims)) * weights, 0)]

    (total,) = r.walk(add, [b.full(r.shape, 0, r.samples.dtype)])
    return hlo.movedim(total / r.samples, 3, 1)


@rule(vision_ops.pool_regions_backward)
def pool_regions_backward(b: Context, grad: Value, shape: Sequence[int], *options: Any) -> Value:
    r = _Regions(b, shape, *options)
    shares = hlo.movedim(wide(grad), 1, 3) / r.samples

    def add(index: list[Value], _: Value, weights: Value, total: Value) -> list[Value]:
        return [hlo.scatter(total, index, r.dims, shares * weights, Value.__add__)]

    (total,) = r.walk(add, [r.channels_last(b.full(shape, 0, shares.dtype))])
    return hlo.reshape(hlo.movedim(total, len(r.dims), 1), shape)


@rule(vision_ops.region_maxima)
def region_maxima(
    b: Context, x: Value, rois: Value, scale: Number, bins: Sequence[int]
) -> list[Value]:
    r, width = _Regions(b, x.shape, rois, scale, bins, 0, "max", False), x.shape[3]
    x = r.channels_last(wide(x))

    def compare(index: list[Value], counts: Value, _: Value, best: Value, at: Value) -> list[Value]:
        found, place = hlo.gather(x, index, r.dims), hlo.unsqueeze(index[1] * width + index[2], 3)
        wins = counts & (found > best)
        return [hlo.where(wins, found, best), hlo.where(wins, place, at)]

    lowest = hlo.where(r.is_empty, 0, b.full(r.shape, torch.finfo(torch.float32).min, x.dtype))
    results = r.walk(compare, [lowest, b.full(r.shape, -1, torch.int32)])
    return [hlo.movedim(result, 3, 1) for result in results]


@rule(vision_ops.region_maxima_backward)
def region_maxima_backward(
    b: Context, grad: Value, shape: Sequence[int], rois: Value, places: Value
) -> Value:
    grad, images = wide(grad), hlo.unsqueeze(_images_of(b, rois, shape[0]), 3)
    total = b.full((*shape[:2], shape[2] * shape[3]), 0, grad.dtype)
    index = [images, b.iota(grad.shape, 1), places]
    return hlo.reshape(hlo.scatter(total, index, range(3), grad, Value.__add__), shape)
