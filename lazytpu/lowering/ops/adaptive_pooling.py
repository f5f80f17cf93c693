"""Pooling to a given size, adaptive or fractional, and unpooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir.sizes import lift
from lazytpu.ir.types import Shape
from lazytpu.lowering.bounds import checked_index
from lazytpu.lowering.context import Context
from lazytpu.lowering.math.banded import Band, apply_band
from lazytpu.lowering.missing_meta import meta_kernel
from lazytpu.lowering.ops.pooling import (
    Windows,
    maximum_with_index,
    no_maximum,
    positions,
    scatter_into_planes,
    spatial_rank,
)
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule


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
    return range(x.rank - spatial_rank(b), x.rank)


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


def _even_windows(b: Context, before: Shape, after: Shape) -> Windows | None:
    rank = spatial_rank(b)
    pairs = list(zip(before[-rank:], after[-rank:], strict=True))
    if b.any_size or any(outputs == 0 or inputs % outputs for inputs, outputs in pairs):
        return None
    return Windows.of(rank, before, after, [inputs // outputs for inputs, outputs in pairs])


def _best(x: Value, index: Value, dims: Sequence[int]) -> list[Value]:
    return hlo.reduce([x, index], no_maximum(x, index), dims, maximum_with_index)


@rule(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(b: Context, x: Value, size: Sequence[int]) -> Sequence[Value]:
    shape, rank = b.result.shape, spatial_rank(b)
    if b.result.numel == 0:
        return [b.full(shape, 0, x.dtype)] * 2
    if windows := _even_windows(b, x.shape, shape):
        return windows.maxima(x)
    index = positions(b, x.shape, rank)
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
    rank = spatial_rank(b)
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
    return scatter_into_planes(wide(grad), rest[-1], x.shape, spatial_rank(b), add=True)


@rule(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(b: Context, x: Value, indices: Value, size: Sequence[int], *_: Any) -> Value:
    volume = "x".join(map(str, size))
    message = f"Found an invalid max index: {{}} (output volumes are of size {volume})"
    indices = checked_index(b, indices, math.prod(size), RuntimeError, message)
    return scatter_into_planes(x, indices, b.result.shape, len(size), add=False)
