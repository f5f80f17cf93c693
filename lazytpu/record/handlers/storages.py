"""Ops that address or compare whole storages. A decomposition sees only a tensor's elements."""

from collections.abc import Sequence
from typing import Any

import torch

from lazytpu.lowering.registry import aten
from lazytpu.record.dispatch_table import handler
from lazytpu.record.sparse import entries
from lazytpu.record.tensor import LazyTPUTensor


@handler(aten.as_strided_copy.default)
def as_strided_copy(
    x: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> torch.Tensor:
    return x.as_strided(size, stride, offset).clone(memory_format=torch.contiguous_format)


@handler(aten._reshape_alias_copy.default)
def reshape_alias_copy(x: torch.Tensor, size: Sequence[int], stride: Sequence[int]) -> torch.Tensor:
    return as_strided_copy(x, size, stride)


@handler(aten.as_strided_scatter.default)
def as_strided_scatter(
    x: torch.Tensor,
    source: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int | None = None,
) -> torch.Tensor:
    if tuple(size) != source.shape:
        raise RuntimeError(
            "expected src to have a size equal to the slice of self. "
            f"src size = {list(source.shape)}, slice size = {list(size)}"
        )
    result = _copy_with_storage(x)
    result.as_strided(size, stride, offset).copy_(source)
    return result


def _copy_with_storage(x: torch.Tensor) -> torch.Tensor:
    if not isinstance(x, LazyTPUTensor) or x._ref[1].expanded:
        return x.clone()
    storage, layout, offset = x._ref
    memory = x.as_strided([storage.nbytes // x.itemsize], [1], 0).clone()
    return memory.as_strided(layout.shape, layout.strides, offset)


@handler(aten._has_same_storage_numel.default)
def has_same_storage_numel(x: torch.Tensor, other: torch.Tensor) -> bool:
    """Forward-mode autograd asks after `copy_`. False has it copy a tangent across devices too."""
    first, second = (t.untyped_storage().nbytes() // t.itemsize for t in (x, other))
    return x.device == other.device and first == second


@handler(aten._new_zeros_with_same_feature_meta.default)
def new_zeros_like_primal(*args: Any, **kwargs: Any) -> torch.Tensor:
    """PyTorch's kernel reads only metadata, among it the size of the primal's whole storage."""
    kernel = torch._C.DispatchKey.CompositeExplicitAutograd
    return aten._new_zeros_with_same_feature_meta.default._op_dk(kernel, *args, **kwargs)


@handler(*([aten.shallow_copy_data_] if hasattr(aten, "shallow_copy_data_") else []))
def assign_data(x: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """From torch 2.14, Dynamo's graphs have this op for `x.data = source`."""
    x.data = source
    return x


@handler(aten._has_compatible_shallow_copy_type)
def can_assign_data(*tensors: torch.Tensor) -> bool:
    """Makes `Module.to` assign `.data`, which keeps parameters' identity and so their ties."""
    if all(map(entries.is_ours, tensors)):
        return tensors[0].layout == tensors[1].layout
    return all(
        isinstance(tensor, LazyTPUTensor) or (tensor.is_cpu and tensor.layout == torch.strided)
        for tensor in tensors
    )
