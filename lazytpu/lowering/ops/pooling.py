"""Max and average pooling, over sliding windows or to a given size, and unpooling."""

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
from lazytpu.lowering.arguments import checked_index, per_dimension
from lazytpu.lowering.context import Context
from lazytpu.lowering.math.banded import Band, apply_band, repeat
from lazytpu.lowering.missing_meta import meta_kernel
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, override, rule

Ints = Sequence[int]

_MOST_OVERLAPS = 32
"""An input that lies in more windows than this gets its gradient by a scatter."""
_MOST_TAPS = 27
"""A GPU compares the elements of a window up to this size one by one."""


def _spatial_rank(b: Context) -> int:
    """2 or 3, as the op's name says."""
    return 3 if "3d" in b.op.name else 2


def _positions(b: Builder, shape: Shape, rank: int) -> Value:
    """Each element's index in its plane, which is the last `rank` dimensions."""
    plane = shape[-rank:]
    dtype = hlo.index_dtype(math.prod(plane) + 1)
    terms = [b.iota(plane, dim, dtype) * step for dim, step in enumerate(contiguous_strides(plane))]
    return b.broadcast(sum(terms[1:], terms[0]), shape)


def _maximum_with_index(x: Value, i: Value, y: Value, j: Value) -> tuple[Value, Value]:
    """Like PyTorch's pooling, it keeps the first of equal numbers and the last of NaNs."""
    by_number = (x > y) | ((x == y) & (i < j))
    keep = hlo.where(hlo.is_nan(x), ~hlo.is_nan(y) | (i > j), by_number)
    return hlo.where(keep, x, y), hlo.where(keep, i, j)


def _no_maximum(x: Value, index: Value) -> list[Operand]:
    """What any element beats in `_maximum_with_index`."""
    return [dtypes.lowest(x.dtype), dtypes.highest(index.dtype)]


def _scatter_into_planes(
    values: Value, indices: Value, shape: Shape, rank: int, add: bool
) -> Value:
    """Zeros of this shape, with `values` at the `indices` of their own planes."""
    b, planes = values.builder, math.prod(shape[:-rank])
    flat = (planes, math.prod(values.shape[-rank:]))
    zeros = b.full((planes, math.prod(shape[-rank:])), 0, values.dtype)
    where = [b.iota(flat, 0), hlo.reshape(indices, flat)]
    combine = Value.__add__ if add else None
    return hlo.reshape(hlo.scatter(zeros, where, [0, 1], hlo.reshape(values, flat), combine), shape)


@dataclass(frozen=True)
class _Windows:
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
    ) -> "_Windows":
        given = zip((sizes, strides or sizes, padding, dilations), (1, 1, 0, 1), strict=True)
        lists = ([fill] * (len(before) - rank) + per_dimension(v, rank) for v, fill in given)
        return cls(rank, before, after, *lists)

    @property
    def pooled(self) -> range:
        return range(len(self.before) - self.rank, len(self.before))

    def extent(self, dim: int) -> int:
        return (self.sizes[dim] - 1) * self.dilations[dim] + 1

    def pads(self) -> list[tuple[int, int]]:
        """With `ceil_mode`, the last window may hang over the padding."""
        pads = []
        for dim, (size, low) in enumerate(zip(self.before, self.padding, strict=True)):
            reach = (self.after[dim] - 1) * self.strides[dim] + self.extent(dim)
            pads.append((low, lift(max, reach - size - low, 0)))
        return pads

    def reduce(self, xs: Sequence[Value], inits: Sequence[Operand], combine: Any) -> list[Value]:
        if 0 in self.after:
            return [x.builder.full(self.after, 0, x.dtype) for x in xs]
        geometry = self.sizes, self.strides, self.pads(), self.dilations
        return hlo.reduce_window(xs, inits, combine, *geometry)

    def maxima(self, x: Value) -> tuple[Value, Value]:
        # Two reductions, so that XLA can drop the dearer one when nothing reads the indices.
        index = _positions(x.builder, x.shape, self.rank)
        (values,) = self.reduce([x], [dtypes.lowest(x.dtype)], hlo.maximum)
        return values, self.reduce([x, index], _no_maximum(x, index), _maximum_with_index)[1]

    def maxima_by_taps(self, x: Value) -> tuple[Value, Value]:
        """In one kernel, which stores for the backward pass only small offsets within windows."""
        b, lowest, pitches = x.builder, dtypes.lowest(x.dtype), contiguous_strides(self.before)
        padded = hlo.pad(x, [(*pair, 0) for pair in self.pads()], lowest)
        dtype = hlo.index_dtype(math.prod(self.before[-self.rank :]) + 1)
        corners = {
            dim: b.iota(self.after, dim, dtype) * self.strides[dim] - self.padding[dim]
            for dim in self.pooled
        }
        unset = 1 + sum((self.extent(dim) - 1) * pitches[dim] for dim in self.pooled)
        narrow = torch.uint8 if unset < 2**8 else torch.int16 if unset < 2**15 else dtype
        best, offset = b.full(self.after, lowest, x.dtype), b.full(self.after, unset, narrow)
        for tap in itertools.product(*map(range, self.sizes)):
            starts = [i * dilation for i, dilation in zip(tap, self.dilations, strict=True)]
            rows = zip(starts, self.after, self.strides, strict=True)
            limits = [start + (count - 1) * stride + 1 for start, count, stride in rows]
            value, is_first = hlo.slice(padded, starts, limits, self.strides), offset == unset
            for dim, corner in corners.items():
                is_first &= (corner >= -starts[dim]) & (corner < self.before[dim] - starts[dim])
            # XLA would test `value != value` on all of the input, in a kernel of its own.
            wins = is_first | (value > best) | ~(value >= lowest)
            here = sum(starts[dim] * pitches[dim] for dim in self.pooled)
            best, offset = hlo.where(wins, value, best), hlo.where(wins, here, offset)
        terms = (corner * pitches[dim] for dim, corner in corners.items())
        return best, sum(terms, hlo.fence([offset])[0].to(dtype))

    def route(self, grad: Value, indices: Value) -> Value:
        """Sends each gradient to the input that its index names."""
        here, grad = _positions(grad.builder, self.before, self.rank), wide(grad)
        indices = indices.to(here.dtype)
        counts = {dim: -(-self.extent(dim) // self.strides[dim]) for dim in self.pooled}
        if grad.numel == 0 or math.prod(counts.values()) > _MOST_OVERLAPS:
            return _scatter_into_planes(grad, indices, self.before, self.rank, add=True)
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
    return _Windows.of(_spatial_rank(b), x.shape, b.result.shape, *geometry[:4]).maxima(x)


@override("cuda", aten.max_pool2d_with_indices, aten.max_pool3d_with_indices)
def max_pool_on_gpu(b: Context, x: Value, *geometry: Any) -> tuple[Value, Value]:
    windows = _Windows.of(_spatial_rank(b), x.shape, b.result.shape, *geometry[:4])
    if b.any_size or not b.result.numel or math.prod(windows.sizes) > _MOST_TAPS:
        return NotImplemented
    return windows.maxima_by_taps(x)


@rule(aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward)
def max_pool_backward(b: Context, grad: Value, x: Value, *rest: Any) -> Value:
    *geometry, _ceil_mode, indices = rest
    return _Windows.of(_spatial_rank(b), x.shape, grad.shape, *geometry).route(grad, indices)


@rule(aten.avg_pool2d, aten.avg_pool3d)
def avg_pool(b: Context, x: Value, *rest: Any) -> Value:
    *geometry, _ceil_mode, count_padding, override = rest
    windows = _Windows.of(_spatial_rank(b), x.shape, b.result.shape, *geometry)
    (total,) = windows.reduce([wide(x)], [0], Value.__add__)
    return total / windows.divisors(b, count_padding, override).to(total.dtype)


@rule(aten.avg_pool2d_backward, aten.avg_pool3d_backward)
def avg_pool_backward(b: Context, grad: Value, x: Value, *rest: Any) -> Value:
    *geometry, _ceil_mode, count_padding, override = rest
    windows, grad = _Windows.of(_spatial_rank(b), x.shape, grad.shape, *geometry), wide(grad)
    return windows.spread(grad / windows.divisors(b, count_padding, override).to(grad.dtype))


def _bins(inputs: int, outputs: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A run of inputs for each output, all as long as the longest, and where each truly ends."""
    edges = torch.arange(outputs + 1, device="cpu")[:, None] * inputs
    starts, ends = edges[:-1] // outputs, -(-edges[1:] // outputs)
    return starts + torch.arange(int((ends - starts).max()), device="cpu"), ends


def _averaging(inputs: int, outputs: int) -> Band:
    runs, ends = _bins(inputs, outputs)
    return Band.from_taps(inputs, runs, (runs < ends).double() / (ends - runs[:, :1]))


def _places(inputs: int, outputs: int) -> torch.Tensor:
    """The inputs of each output. A short run repeats its last."""
    runs, ends = _bins(inputs, outputs)
    return runs.minimum(ends - 1).to(hlo.index_dtype(inputs))


def _pooled_dims(b: Context, x: Value) -> range:
    return range(x.rank - _spatial_rank(b), x.rank)


@rule(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(b: Context, x: Value, size: Sequence[int]) -> Value:
    if b.result.numel == 0:
        return b.full(b.result.shape, 0, x.dtype)
    for dim in _pooled_dims(b, x):
        x = apply_band(wide(x), lift(_averaging, x.shape[dim], b.result.shape[dim]), dim)
    return x


@rule(aten._adaptive_avg_pool2d_backward, aten._adaptive_avg_pool3d_backward)
def adaptive_avg_pool_backward(b: Context, grad: Value, x: Value) -> Value:
    if grad.numel == 0:
        return b.full(x.shape, 0, x.dtype)
    for dim in _pooled_dims(b, x):
        band = lift(_averaging, x.shape[dim], grad.shape[dim])
        grad = apply_band(wide(grad), lift(Band.transposed, band), dim)
    return grad


def _even_windows(b: Context, before: Shape, after: Shape) -> _Windows | None:
    rank = _spatial_rank(b)
    pairs = list(zip(before[-rank:], after[-rank:], strict=True))
    if b.any_size or any(outputs == 0 or inputs % outputs for inputs, outputs in pairs):
        return None
    return _Windows.of(rank, before, after, [inputs // outputs for inputs, outputs in pairs])


def _best(x: Value, index: Value, dims: Sequence[int]) -> list[Value]:
    return hlo.reduce([x, index], _no_maximum(x, index), dims, _maximum_with_index)


@rule(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(b: Context, x: Value, size: Sequence[int]) -> Sequence[Value]:
    shape, rank = b.result.shape, _spatial_rank(b)
    if b.result.numel == 0:
        return [b.full(shape, 0, x.dtype)] * 2
    if windows := _even_windows(b, x.shape, shape):
        return windows.maxima(x)
    index = _positions(b, x.shape, rank)
    for dim in _pooled_dims(b, x):
        places = b.tensor(lift(_places, x.shape[dim], shape[dim]))
        x, index = _best(hlo.take(x, places, dim), hlo.take(index, places, dim), [dim + 1])
    return x, index


@rule(aten.adaptive_max_pool2d_backward, aten.adaptive_max_pool3d_backward)
def adaptive_max_pool_backward(b: Context, grad: Value, x: Value, indices: Value) -> Value:
    if windows := _even_windows(b, x.shape, grad.shape):
        return windows.route(grad, indices)
    return fractional_max_pool_backward(b, grad, x, indices)


def _fractional_starts(b: Context, sample: Value, last: int, outputs: int) -> Value:
    """Where each plane's windows start. `sample` is a column with a number in [0, 1) for each."""
    shape, dtype = (sample.shape[0], outputs), sample.dtype

    def scaled(x: Value) -> Value:
        # PyTorch rounds to the input's dtype after each operation, in half precision too.
        step = wide(b.constant(last / max(outputs - 1, 1), dtype))
        return (wide(x.to(dtype)) * step).to(dtype).to(torch.int32)

    order = b.iota(shape, 1)
    starts = scaled(order.to(wide(sample).dtype) + wide(sample)) - scaled(sample)
    return hlo.where(order == outputs - 1, last, starts)


@rule(aten.fractional_max_pool2d, aten.fractional_max_pool3d)
def fractional_max_pool(
    b: Context, x: Value, window: Sequence[int], size: Sequence[int], samples: Value
) -> Sequence[Value]:
    rank = _spatial_rank(b)
    plane, planes = x.shape[-rank:], math.prod(x.shape[:-rank])
    batch = x.shape[0] if x.rank == rank + 2 else 1
    samples = hlo.reshape(hlo.narrow(samples, 0, 0, batch), (planes, rank))
    shape = (planes, *size, *window)
    index = b.full(shape, 0, torch.int32)
    for axis in range(rank):
        column = 1 - axis if rank == 2 else axis  # in two dimensions, the width's comes first
        sample = hlo.narrow(samples, 1, column, column + 1)
        starts = _fractional_starts(b, sample, plane[axis] - window[axis], size[axis])
        along = b.broadcast(starts, shape, [0, 1 + axis]) + b.iota(shape, 1 + rank + axis)
        index = index * plane[axis] + along
    flat = hlo.reshape(x, (planes, math.prod(plane)))
    values = hlo.gather(flat, [b.iota(shape, 0), index], [0, 1])
    best = _best(values, index, range(1 + rank, len(shape)))
    return [hlo.reshape(part, b.result.shape) for part in best]


@meta_kernel(aten.fractional_max_pool3d_backward)
def _like_the_input(grad: torch.Tensor, x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


@rule(aten.fractional_max_pool2d_backward, aten.fractional_max_pool3d_backward)
def fractional_max_pool_backward(b: Context, grad: Value, x: Value, *rest: Any) -> Value:
    return _scatter_into_planes(wide(grad), rest[-1], x.shape, _spatial_rank(b), add=True)


@rule(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(b: Context, x: Value, indices: Value, size: Sequence[int], *_: Any) -> Value:
    volume = "x".join(map(str, size))
    message = f"Found an invalid max index: {{}} (output volumes are of size {volume})"
    indices = checked_index(b, indices, math.prod(size), RuntimeError, message)
    return _scatter_into_planes(x, indices, b.result.shape, len(size), add=False)
