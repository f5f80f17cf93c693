"""Reads images between their pixels, and gives the gradients of that. Outside them is zero."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes


class Taps(NamedTuple):
    """What each point reads along one axis. All are of shape (batch, point, tap)."""

    places: Value
    weights: Value
    slopes: Value
    """The weights' derivatives by the point's coordinate."""


def linear_taps(x: Value) -> Taps:
    """For coordinates in pixels, of shape (batch, point, 1)."""
    offset, fraction = x.builder.iota((2,), 0, x.dtype), x - hlo.floor(x)
    weights = hlo.where(offset == 0, 1 - fraction, fraction)
    return Taps(hlo.floor(x) + offset, weights, x.builder.broadcast(2 * offset - 1, weights.shape))


class Sampler:
    """Reads all taps in one gather of whole channel vectors.

    Images are (batch, channel, *space), and samples are (batch, point, channel).
    """

    def __init__(self, x: Value, axes: Sequence[Taps]) -> None:
        b, (batch, channels, *sizes) = x.builder, x.shape
        self.axes, self._image_shape = axes, x.shape
        self.rows = hlo.movedim(hlo.reshape(x, (batch, channels, math.prod(sizes))), 1, 2)
        self.shape = (*axes[0].places.shape[:2], *(taps.places.shape[2] for taps in axes))
        self.tap_dims = range(2, len(self.shape))

        dtype = hlo.index_dtype(math.prod(sizes) + 1)
        row, inside = b.full(self.shape, 0, dtype), []
        for axis, (size, taps) in enumerate(zip(sizes, axes, strict=True)):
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

    def _values(self) -> Value:
        gathered = hlo.gather(self.rows, self.index, [0, 1]).to(dtypes.widened(self.rows.dtype))
        return hlo.where(_for_each_channel(self.inside), gathered, 0)

    def samples(self, weights: Value) -> Value:
        return hlo.sum(self._values() * _for_each_channel(weights), self.tap_dims)

    def gradients(self, grad: Value) -> tuple[Value, list[Value]]:
        """From that of the samples: the image's, and for each axis that of the coordinates."""
        b, last = grad.builder, len(self.shape)
        grad = b.broadcast(grad, (*self.shape, grad.shape[2]), [0, 1, last])
        zeros = b.full(self.rows.shape, 0, grad.dtype)
        shares = grad * _for_each_channel(self.weights())
        rows = hlo.scatter(zeros, self.index, [0, 1], shares, Value.__add__)
        pull = hlo.sum(grad * self._values(), [last])
        parts = [hlo.sum(pull * self.weights(i), self.tap_dims) for i in range(len(self.axes))]
        return hlo.reshape(hlo.movedim(rows, 2, 1), self._image_shape), parts


def _for_each_channel(x: Value) -> Value:
    return hlo.unsqueeze(x, x.rank)
