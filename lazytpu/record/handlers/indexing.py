"""Advanced indexing: brings CPU indices to the device, and turns masks into indices."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from lazytpu.lowering import private_ops
from lazytpu.lowering.arguments import check_put_dtypes, check_values_fit
from lazytpu.lowering.registry import aten
from lazytpu.record import arguments, transfers
from lazytpu.record.dispatch import call
from lazytpu.record.dispatch_table import handler
from lazytpu.record.tensor import LazyTPUTensor

Indices = Sequence[torch.Tensor | None]
_MASKS = (torch.bool, torch.uint8)


def _are_ready(indices: Indices) -> bool:
    return all(
        i is None or (isinstance(i, LazyTPUTensor) and i.dtype not in _MASKS) for i in indices
    )


def _uploaded(index: torch.Tensor) -> torch.Tensor:
    return transfers.upload(index) if index.is_cpu else arguments.on_device(index)


def _check_mask(x: torch.Tensor, mask: torch.Tensor, dim: int) -> None:
    if dim + mask.dim() > x.dim():
        raise IndexError(f"too many indices for tensor of dimension {x.dim()}")
    for offset, size in enumerate(mask.shape):
        if size != x.shape[dim + offset]:
            raise IndexError(
                f"The shape of the mask {list(mask.shape)} at index {offset} does not match the "
                f"shape of the indexed tensor {list(x.shape)} at index {dim + offset}"
            )


def _integer_indices(x: torch.Tensor, indices: Indices) -> Indices:
    """Each mask on the device costs a host read, for the number of places that it selects."""
    if not isinstance(x, LazyTPUTensor):
        raise arguments.mixed_devices(x)
    result: list[torch.Tensor | None] = []
    for index in indices:
        if index is None:
            result.append(None)
        elif index.dtype in _MASKS:
            _check_mask(x, index, len(result))
            result += _uploaded(index.nonzero()).unbind(1)
        else:
            result.append(_uploaded(index))
    return result


@handler(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: torch.Tensor, indices: Indices) -> Any:
    if _are_ready(indices):
        return NotImplemented
    return call(aten.index.Tensor, x, _integer_indices(x, indices))


def _index_put(
    func: OpOverload,
    x: torch.Tensor,
    indices: Indices,
    values: torch.Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Any:
    if _are_ready(indices):
        return NotImplemented
    if len(indices) > x.dim():
        raise IndexError(f"too many indices for tensor of dimension {x.dim()} (got {len(indices)})")
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    dim, first = given[0]
    if len(given) == 1 and first.dtype in _MASKS:
        if first.dim():
            return _put_by_mask(x, first, dim, values, accumulate)
        if values.numel() == 1 and not accumulate:
            return call(aten.masked_fill.Tensor, x, first.bool(), values.reshape(()))
    return call(func, x, _integer_indices(x, indices), values, accumulate)


for _func in (aten.index_put.default, aten._unsafe_index_put.default, aten._index_put_impl.default):
    handler(_func)(functools.partial(_index_put, _func))


def _put_by_mask(
    x: torch.Tensor, mask: torch.Tensor, dim: int, values: torch.Tensor, accumulate: bool
) -> torch.Tensor:
    """Needs no host read: the values say how many places there must be, and the device checks."""
    _check_mask(x, mask, dim)
    rank = x.dim() - mask.dim() + 1
    if values.numel() == 1 and not accumulate:  # a fill, which takes any dtype and rank
        values = values.reshape(())
    else:
        check_put_dtypes(x.dtype, values.dtype)
    shape = (1,) * (rank - values.dim()) + tuple(values.shape)
    check_values_fit(values.shape, (*x.shape[:dim], shape[dim], *x.shape[dim + mask.dim() :]))
    values = arguments.on_device(values).view(shape)
    return call(private_ops.masked_put, x, _uploaded(mask).bool(), values, dim, accumulate)


@handler(aten.one_hot.default)
def one_hot(x: torch.Tensor, num_classes: int = -1) -> Any:
    if num_classes != -1 or x.numel() == 0 or x.dtype != torch.int64:
        return NotImplemented
    return call(aten.one_hot.default, x, max(int(x.max()) + 1, 1))
