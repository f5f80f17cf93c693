"""From one layout to another, and to some of the entries."""

import functools
from typing import Any

import torch

from lazytpu.lowering.registry import Unsupported, aten
from lazytpu.record.sparse import entries
from lazytpu.record.sparse.entries import COO, CSC, CSR, Entries, Tensor, is_sparse
from lazytpu.record.sparse.table import kernel, require


@kernel(aten._to_dense)
def to_dense(x: Tensor, dtype: Any = None, masked_grad: Any = None) -> Tensor:
    require(dtype is None, "dtype argument is not supported by sparse_to_dense")
    e = Entries.of(x)
    return e.added_to(e.values.new_zeros(e.shape))


@kernel(aten._to_sparse.default)
def to_sparse(
    x: Tensor, *, layout: Any = None, blocksize: Any = None, dense_dim: int | None = None
) -> Tensor:
    layout = layout or COO
    if blocksize is not None or (is_sparse(x) and dense_dim is not None):
        raise Unsupported("blocks")
    if is_sparse(x):  # as on the CPU, values that keep their order are shared
        return Entries.of(x).tensor(layout, entries.members(x)[0].dtype)
    sparse_dims = x.dim() - (dense_dim or 0)
    if not 0 < sparse_dims <= x.dim() or (layout != COO and sparse_dims != 2):
        raise Unsupported("these numbers of sparse and dense dimensions")
    return Entries.of_dense(x, sparse_dims).tensor(layout)


@kernel(aten._to_sparse.sparse_dim)
def with_sparse_dims(x: Tensor, count: int) -> Tensor:
    if is_sparse(x) and count == x.sparse_dim():
        return to_sparse(x)
    return to_sparse(x, dense_dim=x.dim() - count)


def _to_compressed(layout: torch.layout, x: Tensor, dense_dim: int | None = None) -> Tensor:
    return to_sparse(x, layout=layout, dense_dim=dense_dim)


kernel(aten._to_sparse_csr)(functools.partial(_to_compressed, CSR))
kernel(aten._to_sparse_csc)(functools.partial(_to_compressed, CSC))


@kernel(aten._coalesce)
def coalesce(x: Tensor) -> Tensor:
    e = Entries.of(x)
    return e._replace(values=e.values.clone()).coalesced().tensor()


@kernel(aten.sparse_mask)
def sparse_mask(x: Tensor, mask: Tensor) -> Tensor:
    message = (
        f"sparse_mask(): operands have incompatible sizes {list(x.shape)} and {list(mask.shape)}"
    )
    require(x.shape == mask.shape, message)
    require(is_sparse(mask), "sparse_mask(): the mask must be sparse")
    return entries.with_values(mask, entries.values_at(x, Entries.of(mask).indices))


@kernel(aten._sparse_mask_projection.default)
def projected(x: Tensor, mask: Tensor, accumulate: bool = False) -> Tensor:
    """The entries of `x`, with zero for those that the mask lacks."""
    e, marks = Entries.of(x), Entries.of(mask)
    ones = e.values.new_ones(len(marks.values))
    counts, found = marks._replace(values=ones).look_up(e.indices)
    factors = entries.per_entry(counts if accumulate else found, e.values)
    return entries.with_values(x, e.values * factors)


@kernel(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    require(x.layout == COO and index.dim() == 1, "index_select() takes a COO tensor and a vector")
    e, size, dim = Entries.of(x), x.size(dim), dim % x.dim()
    shape = (*e.shape[:dim], len(index), *e.shape[dim + 1 :])
    # Indexing a vector of that size checks the index, though no such vector is built.
    index = index.new_zeros(()).expand(size)[index] + index.where(index >= 0, index + size)
    if dim >= len(e.indices):
        values = e.values.index_select(dim - len(e.indices) + 1, index)
        return Entries(e.indices, values, shape).tensor()
    ordered, order = index.sort(stable=True)
    owners, places = entries.matches(e.indices[dim], ordered)
    e = e.selected(owners)
    return Entries(e.indices.select_scatter(order[places], 0, dim), e.values, shape).tensor()
