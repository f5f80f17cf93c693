"""Ops that must tell the host something: a truth value, or the size of their result.

Each does its work on the device, and makes one host read.
"""

import contextlib
import weakref
from typing import Any

import torch

from lazytpu.lowering import private_ops
from lazytpu.lowering.registry import aten
from lazytpu.record import arguments, fallback, transfers
from lazytpu.record.dispatch import call, entry_for
from lazytpu.record.dispatch_table import handler
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.tape.tape import state

Groups = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""The distinct values, which of them each element is, and how often each occurs."""

#: The buffer, the layout and offset, and the count of the last mask.
_counted: tuple[weakref.ref[Any], list[Any], int] | None = None


@handler(aten.equal.default)
def equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@handler(aten.allclose.default)
def allclose(a: torch.Tensor, b: torch.Tensor, *tolerances: float) -> bool:
    return bool(aten.isclose.default(a, b, *tolerances).all())


@handler(aten.nonzero.default)
def nonzero(x: torch.Tensor) -> torch.Tensor:
    x = arguments.on_device(x)
    return call(aten.nonzero_static.default, x, size=_count_nonzero(x) if x.numel() else 0)


def _count_nonzero(x: LazyTPUTensor) -> int:
    """`x[mask], y[mask]` reads once. A buffer never changes, since a write makes a new one."""
    global _counted
    storage, *window = x._ref
    if _counted and not state.tape.is_pending(storage) and not state.tape.tracing:
        buffer, known_window, count = _counted
        if buffer() is storage.buffer and known_window == window:
            return count
    count = int(x.bool().sum())
    if not state.tape.is_pending(storage):
        _counted = weakref.ref(storage.buffer), window, count
    return count


@handler(aten.masked_select.default)
def masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    if mask.is_cpu:  # as in `x[mask]`
        mask = transfers.upload(mask)
    x, mask = torch.broadcast_tensors(arguments.on_device(x), mask)
    return call(aten.take.default, x, nonzero(mask.reshape(-1)).view(-1))


@handler(aten.masked_scatter.default)
def masked_scatter(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> Any:
    """The gradient of `masked_select` has that op's mask, which may be on the host."""
    if not mask.is_cpu or torch._C._current_autograd_node() is None:
        return NotImplemented
    return call(aten.masked_scatter.default, x, transfers.upload(mask), source)


@handler(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: torch.Tensor, *, output_size: int | None = None) -> Any:
    if repeats.dim() != 1:
        raise RuntimeError("repeat_interleave only accept 1D vector as repeat")
    if repeats.dtype not in (torch.int32, torch.int64):
        raise NotImplementedError(f"repeats has to be Long or Int tensor, not {repeats.dtype}")
    if repeats.numel() == 0:
        return torch.empty_like(repeats)
    if output_size is not None:
        return NotImplemented
    least, total = torch.stack([repeats.min(), repeats.sum()]).tolist()
    if least < 0:
        raise RuntimeError("repeats can not be negative")
    return call(aten.repeat_interleave.Tensor, repeats, output_size=total)


@handler(aten.bincount.default)
def bincount(
    x: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0
) -> torch.Tensor:
    if x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        raise NotImplementedError(f"bincount is not implemented for {x.dtype}")
    if minlength < 0:
        raise RuntimeError("minlength should be >= 0")
    x, weights = arguments.on_device(x), None if weights is None else arguments.on_device(weights)
    if x.shape == (0,):
        return x.new_zeros(minlength, dtype=torch.int64)
    if weights is not None and weights.shape != x.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    least, most = torch.stack([x.min(), x.max()]).tolist() if x.dim() == 1 else (-1, -1)
    if least < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(most + 1, minlength)).index_add(0, x.long(), weights)


class _UnorderedError(Exception):
    """Rows that hold NaN have no dictionary order."""


def _groups(rows: torch.Tensor, order: torch.Tensor | None, refuses_nan: bool = False) -> Groups:
    """The runs of equal rows in a matrix, whose rows had the positions `order`."""
    starts = aten.constant_pad_nd((rows[1:] != rows[:-1]).any(1), [1, 0], True)
    count = int(starts.sum().masked_fill(rows.isnan().any(), 0) if refuses_nan else starts.sum())
    if not count:
        raise _UnorderedError
    firsts = call(aten.nonzero_static.default, starts, size=count).view(-1)
    owners = starts.cumsum(0) - 1
    counts = aten.constant_pad_nd(firsts[1:], [0, 1], len(rows)) - firsts
    inverse = owners if order is None else owners.scatter(0, order, owners)
    return rows.index_select(0, firsts), inverse, counts


def _of_nothing(func: Any, x: torch.Tensor, *args: Any) -> Any:
    """An empty tensor has no values to read. The CPU kernel knows the shapes, or the error."""
    stand_in = torch.empty(x.shape, dtype=x.dtype, device="cpu")
    return tuple(transfers.upload(result) for result in func(stand_in, *args))


def _unique_elements(x: torch.Tensor, sort: bool, with_inverse: bool, with_counts: bool) -> Groups:
    if x.numel() == 0:
        return _of_nothing(aten._unique2, x, True, with_inverse, with_counts)
    elements, order = x.reshape(-1), None
    if sort:
        elements, order = elements.sort(stable=True)
    values, inverse, counts = _groups(elements.unsqueeze(1), order)
    inverse = inverse.view(x.shape) if with_inverse else inverse.new_empty(0)
    return values.view(-1), inverse, counts if with_counts else counts.new_empty(0)


def _unique_slices(x: torch.Tensor, dim: int, sort: bool) -> Groups:
    if x.numel() == 0 or x.dim() == 0:
        return _of_nothing(aten.unique_dim, x, dim)
    slices = x.movedim(dim, 0)
    rows = slices.reshape(len(slices), -1)
    order = call(private_ops.row_order, rows) if sort else None
    refuses_nan = sort and x.is_floating_point() and len(rows) > 1
    values, inverse, counts = _groups(rows if order is None else rows[order], order, refuses_nan)
    return values.view(-1, *slices.shape[1:]).movedim(0, dim), inverse, counts


@handler(aten._unique2.default)
def unique(
    x: torch.Tensor, _sorted: bool = True, with_inverse: bool = False, with_counts: bool = False
) -> Groups:
    return _unique_elements(x, True, with_inverse, with_counts)


@handler(aten._unique.default)
def unique_without_counts(x: torch.Tensor, *flags: bool) -> tuple[torch.Tensor, torch.Tensor]:
    return unique(x, *flags)[:2]


@handler(aten.unique_consecutive.default)
def unique_consecutive(
    x: torch.Tensor, with_inverse: bool = False, with_counts: bool = False, dim: int | None = None
) -> Groups:
    if dim is None or (dim == 0 and x.dim() == 1):
        return _unique_elements(x, False, with_inverse, with_counts)
    return _unique_slices(x, dim, sort=False)


@handler(aten.unique_dim.default)
def unique_along(x: torch.Tensor, dim: int, *flags: bool) -> Groups:
    """Eager's sort finds NaN equal to anything. The order, and which duplicates stay, then depend
    on each step of its algorithm, so only that kernel can give them.
    """
    with contextlib.suppress(_UnorderedError):
        return _unique_slices(x, dim, sort=True)
    reason = "the order of slices that hold NaN is peculiar to the CPU's sort"
    return fallback.run_on_cpu(entry_for(aten.unique_dim.default), (x, dim, *flags), {}, reason)


handler(aten.unique_dim_consecutive.default)(lambda x, dim, *_: _unique_slices(x, dim, sort=False))
