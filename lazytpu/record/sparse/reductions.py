"""Sums, norms and softmax over the entries of a sparse tensor."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from lazytpu.lowering.registry import Unsupported, aten
from lazytpu.record.sparse import entries
from lazytpu.record.sparse.entries import COO, Entries, Tensor
from lazytpu.record.sparse.table import kernel, require

#: Up to this many lines, softmax keeps a total for each, and need not find those in use.
_FEW_LINES = 2**22


def _wrapped(dim: int, x: Tensor) -> int:
    rank = max(x.dim(), 1)
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension {dim} is out of range for {x.dim()} dimensions")
    return dim % rank


@kernel(aten._sparse_sum_backward.default)
def sum_backward(grad: Tensor, x: Tensor, dims: Sequence[int]) -> Tensor:
    e, summed = Entries.of(x).coalesced(), sorted(_wrapped(dim, x) for dim in dims)
    count = len(e.indices)
    kept = [row for dim, row in enumerate(e.indices.unbind()) if dim not in summed]
    values = entries.values_at(grad, torch.stack(kept) if kept else e.indices[:0])
    for dim in (dim for dim in summed if dim >= count):
        values = values.unsqueeze(dim - count + 1)
    return e._replace(values=values.expand(e.values.shape)).tensor()


@kernel(aten._sparse_csr_sum.dim_dtype)
def compressed_sum(
    x: Tensor, dims: Sequence[int], keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    require(keepdim, "reduction operations on CSR tensors with keepdim=False is unsupported")
    if x.dim() != 2:
        raise Unsupported("dense or batch dimensions")
    e, summed = Entries.of(x), [_wrapped(dim, x) for dim in dims] or [0, 1]
    values = e.values.to(dtype or e.values[:0].sum().dtype, copy=True)
    indices = torch.stack([row * (dim not in summed) for dim, row in enumerate(e.indices.unbind())])
    shape = tuple(1 if dim in summed else size for dim, size in enumerate(e.shape))
    return Entries(indices, values, shape).like(x)


@kernel(aten.linalg_vector_norm.default)
def vector_norm(
    x: Tensor, order: Any = 2, dims: Any = None, keep: bool = False, **dtype: Any
) -> Any:
    if keep or order < 0 or (dims and len(dims) < x.dim()):
        raise NotImplementedError(
            "a sparse tensor has only norms of all its elements, of order 0 or more"
        )
    values = Entries.of(x).coalesced().values.flatten()
    return torch.linalg.vector_norm(aten.constant_pad_nd(values, [0, 1]), order, **dtype)


class _Lines:
    """Reduces the values of a coalesced tensor along one dimension, and spreads the result back."""

    def __init__(self, e: Entries, dim: int) -> None:
        self._dense_dim = dim - len(e.indices) + 1
        if self._dense_dim <= 0:
            others = [d for d in range(len(e.indices)) if d != dim]
            indices = torch.cat([e.indices[:dim], e.indices[dim + 1 :]])
            shape = tuple(e.shape[d] for d in others)
            self._lines, self._count = Entries(indices, e.values, shape).keys(), math.prod(shape)
            if self._count > _FEW_LINES:
                self._count = len(e.values)
                self._lines = torch.searchsorted(self._lines.sort().values, self._lines)

    def sum(self, values: Tensor) -> Tensor:
        if self._dense_dim > 0:
            return values.sum(self._dense_dim, keepdim=True)
        return entries.segment_sums(values, self._lines, self._count).index_select(0, self._lines)

    def max(self, values: Tensor) -> Tensor:
        if self._dense_dim > 0:
            return values.amax(self._dense_dim, keepdim=True)
        largest = entries.segment_extremes(values, self._lines, self._count, "amax", 0)
        return largest.index_select(0, self._lines)


def _softmax(log: bool, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    require(x.layout == COO and x.is_floating_point(), "softmax takes a floating-point COO tensor")
    e, dim = Entries.of(x).coalesced(), _wrapped(dim, x)
    if not e.values.numel():
        return e.tensor()
    lines = _Lines(e, dim)
    shifted = e.values - lines.max(e.values)
    total = lines.sum(shifted.exp())
    return e._replace(values=shifted - total.log() if log else shifted.exp() / total).tensor()


def _softmax_backward(log: bool, grad: Tensor, out: Tensor, dim: int, _: Tensor) -> Tensor:
    e = Entries.of(out).coalesced()
    lines, pull = _Lines(e, _wrapped(dim, out)), entries.values_at(grad, e.indices)
    if log:
        return e._replace(values=pull - e.values.exp() * lines.sum(pull)).tensor()
    return e._replace(values=e.values * (pull - lines.sum(pull * e.values))).tensor()


kernel(aten._sparse_softmax.default)(functools.partial(_softmax, False))
kernel(aten._sparse_log_softmax.default)(functools.partial(_softmax, True))
kernel(aten._sparse_softmax_backward_data.default)(functools.partial(_softmax_backward, False))
kernel(aten._sparse_log_softmax_backward_data.default)(functools.partial(_softmax_backward, True))
