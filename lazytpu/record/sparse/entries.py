"""The entries of a sparse tensor in any layout, and the ways back to a tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lazytpu.lowering.registry import Unsupported, aten
from lazytpu.record.tensor import DEVICE_TYPE

Tensor = torch.Tensor
COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc


def is_sparse(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout in _MEMBERS


def is_ours(x: object) -> bool:
    """Whether it is a sparse tensor on the device."""
    return isinstance(x, Tensor) and x.layout in _MEMBERS and x.device.type == DEVICE_TYPE


_MEMBERS = {
    COO: (Tensor._indices, Tensor._values),
    **dict.fromkeys(
        (CSR, torch.sparse_bsr), (Tensor.crow_indices, Tensor.col_indices, Tensor.values)
    ),
    **dict.fromkeys(
        (CSC, torch.sparse_bsc), (Tensor.ccol_indices, Tensor.row_indices, Tensor.values)
    ),
}


def members(x: Tensor) -> list[Tensor]:
    """The dense tensors that it is made of. The last has the values."""
    return [get(x) for get in _MEMBERS[x.layout]]


def assembled(
    layout: torch.layout, shape: Sequence[int], is_coalesced: bool, *parts: Tensor
) -> Tensor:
    """The reverse of `members`."""
    options = {"dtype": parts[-1].dtype, "layout": layout, "device": parts[-1].device}
    if layout != COO:
        return aten._sparse_compressed_tensor_unsafe(*parts, shape, **options)
    return aten._sparse_coo_tensor_unsafe(*parts, shape, **options, is_coalesced=is_coalesced)


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """Another tensor with the entries of `x`."""
    indices = [part.clone() for part in members(x)[:-1]]
    return assembled(x.layout, x.shape, x.layout == COO and x.is_coalesced(), *indices, values)


def overwrite(target: Tensor, source: Tensor) -> None:
    if target.layout == COO:
        target.sparse_resize_and_clear_(source.shape, source.sparse_dim(), source.dense_dim())
    else:
        target.resize_as_sparse_(source)
    target.copy_(source)


def segment_sums(values: Tensor, segments: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add(0, segments, values)


def segment_extremes(
    values: Tensor, segments: Tensor, count: int, how: str, empty: float
) -> Tensor:
    start = values.new_full((count, *values.shape[1:]), empty)
    index = per_entry(segments, values).expand_as(values)
    return start.scatter_reduce(0, index, values, how, include_self=False)


def matches(keys: Tensor, ordered: Tensor) -> tuple[Tensor, Tensor]:
    """The places in both vectors of each pair that is equal. It makes one host read."""
    starts = torch.searchsorted(ordered, keys.contiguous())
    counts = torch.searchsorted(ordered, keys.contiguous(), right=True) - starts
    owners = torch.repeat_interleave(counts)
    firsts = starts - (counts.cumsum(0) - counts)
    return owners, firsts[owners] + torch.arange(len(owners), device=keys.device)


def per_entry(x: Tensor, like: Tensor) -> Tensor:
    """A vector, made to broadcast over values that have dense dimensions."""
    return x.view(-1, *[1] * (like.dim() - 1))


class Entries(NamedTuple):
    indices: Tensor
    """Of shape (sparse dimension, entry)."""
    values: Tensor
    shape: tuple[int, ...]
    is_coalesced: bool = False
    """Whether they are in row-major order, and none comes twice."""

    @staticmethod
    def of(x: Tensor) -> "Entries":
        """In the order of the tensor's own values."""
        *indices, values = members(x)
        if x.layout == COO:
            return Entries(indices[0], values, tuple(x.shape), x.is_coalesced())
        if x.layout not in (CSR, CSC) or indices[0].dim() > 1:
            raise Unsupported("blocks, or batches of compressed matrices")
        pairs = aten._convert_indices_from_csr_to_coo(*indices, transpose=x.layout == CSC)
        return Entries(pairs, values, tuple(x.shape), x.layout == CSR or len(values) < 2)

    @staticmethod
    def of_dense(x: Tensor, sparse_dims: int) -> "Entries":
        """It makes one host read, for their number."""
        present = x != 0
        if sparse_dims < x.dim():
            present = present.flatten(sparse_dims).any(-1)
        indices = present.nonzero().t().contiguous()
        return Entries(indices, values_at(x, indices), tuple(x.shape), True)

    @property
    def sparse_shape(self) -> tuple[int, ...]:
        return self.shape[: len(self.indices)]

    def keys(self) -> Tensor:
        """Each entry's place in row-major order."""
        keys = self.indices.new_zeros(self.indices.shape[1])
        for row, size in zip(self.indices.unbind(), self.sparse_shape, strict=True):
            keys = keys * size + row
        return keys

    def coalesced(self) -> "Entries":
        """It makes one host read, for the number of distinct entries."""
        if self.is_coalesced or len(self.values) < 2:
            return self._replace(is_coalesced=True)
        distinct, owners = torch.unique(self.keys(), return_inverse=True)
        indices = self.indices.new_zeros(len(self.indices), len(distinct))
        values = segment_sums(self.values, owners, len(distinct))
        return Entries(indices.index_copy(1, owners, self.indices), values, self.shape, True)

    def selected(self, places: Tensor) -> "Entries":
        return self._replace(indices=self.indices[:, places], values=self.values[places])

    def look_up(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The values at other indices, and whether each is an entry here."""
        wanted, count = self._replace(indices=indices).keys(), len(self.values)
        if not count:
            return self.values.new_zeros(len(wanted), *self.values.shape[1:]), wanted < 0
        keys = ordered = self.keys()
        values = self.values
        if not self.is_coalesced:  # the first of equal keys gets their sum
            ordered = keys.sort().values
            values = segment_sums(values, torch.searchsorted(ordered, keys), count)
        places = torch.searchsorted(ordered, wanted).clamp(max=count - 1)
        found = ordered[places] == wanted
        return values[places].masked_fill(~per_entry(found, values), 0), found

    def added_to(self, dense: Tensor) -> Tensor:
        values = self.values.to(dense.dtype)
        if not len(self.indices):
            return dense + values.sum(0, dtype=dense.dtype)
        if not len(values):
            return dense.clone()
        return dense.index_put(self.indices.unbind(), values, accumulate=True)

    def tensor(self, layout: torch.layout = COO, index_dtype: torch.dtype = torch.int64) -> Tensor:
        if layout == COO:
            parts = self.indices.clone(), self.values.contiguous()
            return assembled(COO, self.shape, self.is_coalesced, *parts)
        if layout not in (CSR, CSC) or len(self.indices) != 2:
            raise Unsupported("blocks, or batches of compressed matrices")
        e, outer = self.coalesced(), int(layout == CSC)
        if outer:
            e = e.selected(e.indices[1].argsort(stable=True))
        starts = aten._convert_indices_from_coo_to_csr(e.indices[outer], e.shape[outer])
        indices = (part.to(index_dtype, copy=True) for part in (starts, e.indices[1 - outer]))
        return assembled(layout, e.shape, True, *indices, e.values.contiguous())

    def like(self, x: Tensor) -> Tensor:
        """In the layout of `x`, with its type of index."""
        return self.tensor(x.layout, members(x)[0].dtype)

    def is_crowded(self) -> bool:
        return len(self.values) > math.prod(self.sparse_shape)


def values_at(x: Tensor, indices: Tensor) -> Tensor:
    """Of a dense or a sparse tensor."""
    if is_sparse(x):
        if (e := Entries.of(x)).indices.shape[0] != len(indices):
            raise Unsupported("operands with different numbers of sparse dimensions")
        return e.look_up(indices)[0]
    count = indices.shape[1]
    if not (len(indices) and count):
        return (
            x.new_zeros(0, *x.shape[len(indices) :])
            if not count
            else x.expand(count, *x.shape).clone()
        )
    # An expanded tensor, such as a row of scales, is never built whole.
    steps = [x.stride(dim) != 0 for dim in range(len(indices))]
    narrow = x[tuple(slice(None if step else 1) for step in steps)]
    return narrow[tuple(row if step else row * 0 for row, step in zip(indices, steps, strict=True))]
