"""New memory. It reads as zeros, or under deterministic algorithms as what PyTorch fills in."""

from collections.abc import Sequence
from typing import Any

import torch

from lazytpu.ir import Layout
from lazytpu.lowering.registry import aten
from lazytpu.record import geometry
from lazytpu.record.routes import handler
from lazytpu.record.tensor import LazyTPUTensor, wrap


@handler(aten.empty.memory_format)
def empty(size: Sequence[int], **options: Any) -> LazyTPUTensor:
    return _unset(aten.empty.memory_format(size, **_on_meta(options)))


@handler(aten.empty_strided.default)
def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> LazyTPUTensor:
    return _unset(aten.empty_strided.default(size, stride, **_on_meta(options)))


@handler(aten.new_empty.default)
def new_empty(x: torch.Tensor, size: Sequence[int], *, dtype: Any = None, **_: Any) -> Any:
    return empty(size, dtype=dtype or x.dtype)


@handler(aten.new_empty_strided.default)
def new_empty_strided(x: torch.Tensor, *layout: Sequence[int], dtype: Any = None, **_: Any) -> Any:
    return empty_strided(*layout, dtype=dtype or x.dtype)


@handler(aten.empty_like.default)
def empty_like(x: torch.Tensor, **options: Any) -> Any:
    """Its rule serves otherwise, under which the result is sharded as `x` is."""
    if not geometry.marks_new_memory():
        return NotImplemented
    like = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return _unset(aten.empty_like.default(like, **_on_meta(options)))


def _on_meta(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"device": torch.device("meta"), "pin_memory": None}


def _unset(like: torch.Tensor) -> LazyTPUTensor:
    layout = Layout.of(like)
    tensor = wrap((geometry.unset_storage(layout), layout, 0))
    geometry.mark_new_memory(tensor, 0)
    return tensor
