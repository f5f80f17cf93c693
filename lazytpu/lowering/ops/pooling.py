"""Max and average pooling over sliding windows, and their gradients."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.builder import Builder
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import dtypes
from lazytpu.ir.sizes import lift
from lazytpu.ir.types import Shape, contiguous_strides
from lazytpu.lowering.arguments import per_dimension
from lazytpu.lowering.context import Context
from lazytpu.lowering.math.banded import repeat
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

Ints = Sequence[int]

_MOST_OVERLAPS = 32
"""An input that lies in more windows than this gets its gradient by a scatter."""


def spatial_rank(b: Context) -> int:
    """2 or 3, as the op's name says."""
    return 3 if "3d" in b.op.name else 2


def positions(b: Builder, shape: Shape, rank: int) -> Value:
    """Each element's index in its plane, which is the last `rank` dimensions."""
    plane = shape[-rank:]
    dtype = hlo.index_dtype(math.prod(plane) + 1)
    terms = [b.iota(plane, dim, dtype) * step for dim, step in enumerate(contiguous_strides(plane))]
    return b.broadcast(sum(terms[1:], terms[0]), shape)


def maximum_with_index(x: Value, i: Value, y: Value, j: Value) -> tuple[Value, Value]:
    """Like PyTorch's pooling, it keeps the first of equal numbers and the last of NaNs."""
    by_number = (x > y) | ((x == y) & (i < j))
    keep = hlo.where(hlo.is_nan(x), ~hlo.is_nan(y) | (i > j), by_number)
    return hlo.where(keep, x, y), hlo.where(keep, i, j)


def no_maximum(x: Value, index: Value) -> list[Operand]:
    """What any element beats in `maximum_with_index`."""
    return [dtypes.lowest(x.dtype), dtypes.highest(index.dtype)]


def scatter_into_planes(values: Value, indices: Value, shape: Shape, rank: int, add: bool) -> Value:
    """Zeros of this shape, with `values` at the `indices` of their own planes."""
    b, planes = values.builder, math.prod(shape[:-rank])
    flat = (planes, math.prod(values.shape[-rank:]))
    zeros = b.full((planes, math.prod(shape[-rank:])), 0, values.dtype)
    where = [b.iota(flat, 0), hlo.reshape(indices, flat)]
    combine = Value.__add__ if add else None
    return hlo.reshape(hlo.scatter(zeros, where, [0, 1], hlo.reshape(values, flat), combine), shape)


@dataclass(frozen=True)
class Windows:
    """Each field has an element for every dimension, pooled or not."""

    rank: int
    before: Shape
    after: Shape
    sizes: Ints
    strides: Ints
    padding: Ints
    dilations: Ints

    @classmethod
    def of(
        cls,
        rank: int,
        before: Shape,
        after: Shape,
        sizes: Ints,
        strides: Ints = (),
        padding: Ints = (0,),
        dilations: Ints = (1,),
    ) -> "Windows":
        given = zip((sizes, strides or sizes, padding, dilations), (1, 1, 0, 1), strict=True)
        lists = ([fill] * (len(before) - rank) + per_dimension(v, rank) for v, fill in given)
        return cls(rank, before, after, *lists)

    @property
    def pooled(self) -> range:
        return range(len(self.before) - self.rank, len(self.before))

    def extent(self, dim: int) -> int:
        return (self.sizes[dim] - 1) * self.dilations[dim] + 1

    def reduce(self, xs: Sequence[Value], inits: Sequence[Operand], combine: Any) -> list[Value]:
        b = xs[0].builder
        if 0 in self.after:
            return [b.full(self.after, 0, x.dtype) for x in xs]
        # With `ceil_mode`, the last window may hang over the padding.
        pads = []
        for dim, (size, low) in enumerate(zip(self.before, self.padding, strict=True)):
            reach = (self.after[dim] - 1) * self.strides[dim] + self.extent(dim)
            pads.append((low, lift(max, reach - size - low, 0)))
        return hlo.reduce_window(xs, inits, combine, self.sizes, self.strides, pads, self.dilations)

    def maxima(self, x: Value) -> tuple[Value, Value]:
        # Two reductions, so that XLA can drop the dearer one when nothing reads the indices.
        index = positions(x.builder, x.shape, self.rank)
        (values,) = self.reduce([x], [dtypes.lowest(x.dtype)], hlo.maximum)
        return values, self.reduce([x, index], no_maximum(x, index), maximum_with_index)[1]

    def route(self, grad: Value, indices: Value) -> Value:
        """Sends each gradient to the input that its index names."""
        here, grad = positions(grad.builder, self.before, self.rank), wide(grad)
        indices = indices.to(here.dtype)
        counts = {dim: -(-self.extent(dim) // self.strides[dim]) for dim in self.pooled}
        if grad.numel == 0 or math.prod(counts.values()) > _MOST_OVERLAPS:
            return scatter_into_planes(grad, indices, self.before, self.rank, add=True)
        # Stretched by the stride and shifted, the outputs lie over the inputs that they may name.
        for dim in self.pooled:
            grad, indices = (repeat(x, dim, self.strides[dim]) for x in (grad, indices))
        shifts = [[i * self.strides[dim] for i in range(count)] for dim, count in counts.items()]
        terms = []
        for shift in itertools.product(*shifts):
            lows = [*[0] * self.pooled.start, *shift]
            lows = [low - pad for low, pad in zip(lows, self.padding, strict=True)]
            widths = [(low, self.before[d] - grad.shape[d] - low, 0) for d, low in enumerate(lows)]
            terms.append(hlo.where(hlo.pad(indices, widths) == here, hlo.pad(grad, widths), 0))
        return sum(terms[1:], terms[0])

    def divisors(self, b: Builder, count_padding: bool, override: int | None) -> Value:
        """How many elements each window averages."""
        if override:
            return b.constant(override, torch.int32)
        plane, counts = self.after[-self.rank :], []
        for axis, dim in enumerate(self.pooled):
            size, pad = self.before[dim], self.padding[dim]
            start = b.iota(plane, axis) * self.strides[dim] - pad
            low, high = (-pad, size + pad) if count_padding else (0, size)
            counts.append(hlo.minimum(start + self.sizes[dim], high) - hlo.maximum(start, low))
        return functools.reduce(Value.__mul__, counts)

    def spread(self, grad: Value) -> Value:
        """For each input, the sum over the windows that hold it."""
        if grad.numel == 0:
            return grad.builder.full(self.before, 0, grad.dtype)
        widths, sizes = [], list(self.sizes)
        for dim, (stride, pad) in enumerate(zip(self.strides, self.padding, strict=True)):
            if sizes[dim] == stride:
                grad, sizes[dim], stride = repeat(grad, dim, stride), 1, 1
            high = self.before[dim] + pad - (grad.shape[dim] - 1) * stride - 1
            widths.append((sizes[dim] - 1 - pad, high, stride - 1))
        grad = hlo.pad(grad, widths)
        return grad if max(sizes) == 1 else hlo.reduce_window([grad], [0], Value.__add__, sizes)[0]


@rule(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices)
def max_pool(b: Context, x: Value, *geometry: Any) -> tuple[Value, Value]:
    return Windows.of(spatial_rank(b), x.shape, b.result.shape, *geometry[:4]).maxima(x)


@rule(aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward)
def max_pool_backward(b: Context, grad: Value, x: Value, *rest: Any) -> Value:
    *geometry, _ceil_mode, indices = rest
    return Windows.of(spatial_rank(b), x.shape, grad.shape, *geometry).route(grad, indices)


@rule(aten.avg_pool2d, aten.avg_pool3d)
def avg_pool(b: Context, x: Value, *rest: Any) -> Value:
    *geometry, _ceil_mode, count_padding, override = rest
    windows = Windows.of(spatial_rank(b), x.shape, b.result.shape, *geometry)
    (total,) = windows.reduce([wide(x)], [0], Value.__add__)
    return total / windows.divisors(b, count_padding, override).to(total.dtype)


@rule(aten.avg_pool2d_backward, aten.avg_pool3d_backward)
def avg_pool_backward(b: Context, grad: Value, x: Value, *rest: Any) -> Value:
    *geometry, _ceil_mode, count_padding, override = rest
    windows, grad = Windows.of(spatial_rank(b), x.shape, grad.shape, *geometry), wide(grad)
    return windows.spread(grad / windows.divisors(b, count_padding, override).to(grad.dtype))
