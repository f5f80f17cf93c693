"""Histograms with edges. Evenly spaced edges are made on the host, by the CPU's own kernel.

Without a given range, that takes one host read, for the least and the largest values.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lazytpu.lowering.registry import aten
from lazytpu.record import arguments, transfers
from lazytpu.record.dispatch_table import handler

Tensor = torch.Tensor


def _points(x: Tensor) -> Tensor:
    if x.dim() < 2:
        raise RuntimeError("torch.histogramdd: input tensor should have at least 2 dimensions")
    return arguments.on_device(x).flatten(0, -2)


@handler(aten._histogramdd_bin_edges.default)
def even_edges(
    x: Tensor, bins: Sequence[int], *, range: Sequence[float] | None = None, **_: Any
) -> list[Tensor]:
    points = _points(x)
    if range is None and points.numel():
        extremes = torch.stack(points.aminmax(dim=0)).cpu()
    else:
        extremes = torch.empty(0, x.shape[-1], dtype=x.dtype, device="cpu")
    return list(map(transfers.upload, aten._histogramdd_bin_edges(extremes, bins, range=range)))


@handler(aten._histogramdd_from_bin_tensors.default)
def count(
    x: Tensor, bins: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    def stand_in(x: Tensor, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=x.dtype, device="cpu")

    points = _points(x)
    if weight is not None and (weight.shape, weight.dtype) != (x.shape[:-1], x.dtype):
        raise RuntimeError(
            "torch.histogramdd: weight must have the input's dtype, and its shape without the "
            f"last dimension, but got {weight.dtype} and {list(weight.shape)}"
        )
    # The CPU kernel checks the rest.
    few = [stand_in(edges, *(min(size, 2) for size in edges.shape)) for edges in bins]
    aten._histogramdd_from_bin_tensors(stand_in(x, 0, x.shape[-1]), few)
    shape = [len(edges) - 1 for edges in bins]
    places = points.new_zeros(len(points), dtype=torch.int64)
    weights = points.new_ones(len(points)) if weight is None else weight.flatten()
    for column, edges, size in zip(points.unbind(1), bins, shape, strict=True):
        place = (torch.bucketize(column.contiguous(), edges, right=True) - 1).clamp(0, size - 1)
        inside = (column >= edges[0]) & (column <= edges[-1])
        places, weights = places * size + place, weights.where(inside, 0)
    counts = weights.new_zeros(math.prod(shape)).index_add(0, places, weights).view(shape)
    if density:
        counts = counts / counts.sum()
        for dim, edges in enumerate(bins):
            counts = counts / edges.diff().view(-1, *[1] * (len(bins) - dim - 1))
    return counts


@handler(aten._histogramdd_from_bin_cts.default)
def count_evenly(x: Tensor, bins: Sequence[int], *, range: Any = None, **options: Any) -> Tensor:
    return count(x, even_edges(x, bins, range=range), **options)


@handler(aten.histogram.bins_tensor)
def histogram(
    x: Tensor, edges: Tensor, *, weight: Tensor | None = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    weight = None if weight is None else weight.flatten()
    return count(x.reshape(-1, 1), [edges], weight=weight, density=density), edges.clone()


@handler(aten.histogram.bin_ct)
def even_histogram(x: Tensor, bins: int = 100, *, range: Any = None, **options: Any) -> Any:
    return histogram(x, *even_edges(x.reshape(-1, 1), [bins], range=range), **options)
