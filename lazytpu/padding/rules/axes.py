"""Masks and moves along the dimensions of padded values. Padding may hold anything, even NaN."""

import functools
import math
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.builder import Builder
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir.types import Shape
from lazytpu.padding.dims import (
    Dim,
    Dims,
    Factoring,
    NeedsExactError,
    Variable,
    variables_in,
)


class Axes:
    def __init__(
        self,
        builder: Builder,
        factoring: Factoring,
        bounds: Mapping[Variable, int],
        scalar: Callable[[Variable, torch.dtype], Value],
        summed: Container[Dim],
    ) -> None:
        """`scalar` gives a variable's value on the step that is running."""
        self.b, self.factoring, self._bounds, self.scalar = builder, factoring, bounds, scalar
        #: The sizes that some product of matrices in the step sums over.
        self.summed = summed

    def extent(self, *dims: Dim) -> int:
        extent = self.factoring.extent(dims, self._bounds)
        if extent >= 2**31 and variables_in(dims):  # sizes and positions are int32
            raise NeedsExactError("a dimension of 2³¹ elements", variables_in(dims))
        return extent

    def extents(self, dims: Dims) -> Shape:
        return tuple([dim if type(dim) is int else self.extent(dim) for dim in dims])

    def size(self, dim: Dim) -> Any:
        """The true size, as an int or an int32 value."""
        return dim if isinstance(dim, int) else self.scalar(dim, torch.int32)

    def is_packed(self, *dims: Dim) -> bool:
        """Whether, in these dimensions taken as one, all the padding comes last."""
        return not variables_in(self.factoring.factors(*dims)[1:])

    def _digits(self, dims: Dims) -> Iterable[tuple[Dim, Value]]:
        """Each factor, and for each slot its index along that factor."""
        factors = self.factoring.factors(*dims)
        grid = self.extents(factors)
        for axis, factor in enumerate(factors):
            yield factor, hlo.reshape(self.b.iota(grid, axis), (math.prod(grid),))

    def positions(self, *dims: Dim) -> Value:
        """For each slot, the true index of the element in it."""
        if self.is_packed(*dims):
            return self.b.iota((self.extent(*dims),), 0)
        (_, position), *inner = self._digits(dims)
        for factor, digit in inner:
            position = position * self.size(factor) + digit
        return position

    def slots(self, index: Value, *dims: Dim) -> Value:
        """The reverse of `positions`."""
        if self.is_packed(*dims):
            return index
        parts, pitch = [], 1
        for factor in reversed(self.factoring.factors(*dims)[1:]):
            size = self.b.value(self.size(factor), index.dtype)
            parts.append(index % size * pitch)
            index, pitch = index / size, pitch * self.extent(factor)
        return sum(parts, index * pitch)

    def valid(self, dims: Dims, axes: Iterable[int], shape: Shape) -> Value | None:
        """Where a value of this shape holds no padding along these axes. None, if everywhere."""
        masks = [
            self.b.broadcast(digit < self.size(factor), shape, [axis])
            for axis in axes
            for factor, digit in (
                self._digits([dims[axis]]) if type(dims[axis]) is Variable else ()
            )
            if type(factor) is Variable
        ]
        return functools.reduce(Value.__and__, masks) if masks else None

    def masked(self, x: Value, dims: Dims, axes: Iterable[int], fill: Operand) -> Value:
        """`x` with `fill` in its padding along these axes."""
        valid = self.valid(dims, axes, x.shape)
        return x if valid is None else hlo.where(valid, x, fill)

    def packed(self, x: Value, dims: Dims, axes: Iterable[int]) -> Value:
        """`x` with its elements first along these axes, so that a slot is a position."""
        for axis in axes:
            if not self.is_packed(dims[axis]):
                x = hlo.take(x, self.slots(self.b.iota((x.shape[axis],), 0), dims[axis]), axis)
        return x

    def unpacked(self, x: Value, dims: Dims, axes: Iterable[int]) -> Value:
        """The reverse of `packed`. Along these axes `x` may have any length that is enough."""
        for axis in axes:
            if self.is_packed(dims[axis]):
                x = resized(x, axis, self.extent(dims[axis]))
            else:
                x = hlo.take(x, self.positions(dims[axis]), axis)
        return x

    def poisoned(self, x: Value, dims: Dims) -> Value:
        return self.masked(x, dims, range(x.rank), poison(x.dtype))


def resized(x: Value, axis: int, length: int) -> Value:
    extra = length - x.shape[axis]
    return hlo.pad_dim(x, axis, 0, extra) if extra > 0 else hlo.narrow(x, axis, 0, length)


def poison(dtype: torch.dtype) -> Any:
    """What does most harm, if it ever gets out of the padding."""
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max
