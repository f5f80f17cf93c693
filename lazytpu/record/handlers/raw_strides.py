"""Ops that address a tensor's storage. A decomposition would see only the tensor's own elements."""

from collections.abc import Sequence

import torch

from lazytpu.lowering.registry import aten
from lazytpu.record.routes import handler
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
