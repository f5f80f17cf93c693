"""Walks nested batches, and moves them to the device."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.utils.rnn import PackedSequence

from lazytpu.device.api import torch_module
from lazytpu.execute import barrier
from lazytpu.record import copying
from lazytpu.record.tensor import DEVICE, LazyTPUTensor

if TYPE_CHECKING:
    from lazytpu.parallel import Mesh


def map_leaves(fn: Callable[[Any], Any], batch: Any) -> Any:
    """Keeps the types of containers. Unlike pytree, it knows dataclasses and any mapping."""
    if isinstance(batch, PackedSequence):  # its batch sizes must stay on the CPU
        return fn(batch)
    if isinstance(batch, Mapping):
        items = {key: map_leaves(fn, value) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return items
        mapping = copy.copy(batch)
        for key, value in items.items():
            mapping[key] = value
        return mapping
    if isinstance(batch, list | tuple):
        parts = [map_leaves(fn, part) for part in batch]
        return getattr(type(batch), "_make", type(batch))(parts)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            if hasattr(batch, field.name):
                object.__setattr__(record, field.name, map_leaves(fn, getattr(batch, field.name)))
        return record
    return fn(batch)


def device_tensors(batch: Any) -> list[LazyTPUTensor]:
    leaves: list[Any] = []
    map_leaves(lambda leaf: leaves.append(leaf) or leaf, batch)  # type: ignore[func-returns-value]
    return [leaf for leaf in leaves if isinstance(leaf, LazyTPUTensor)]


def all_chips() -> Mesh | None:
    """The mesh over which a framework splits its batches, if this process has several chips."""
    chips, hosts = barrier.executor.device_count, barrier.executor.host_count
    if chips == 1 or hosts > 1:
        return None
    from lazytpu.parallel import Mesh, marking

    axes = dict(marking.mesh_of_weights() or {"data": chips})
    return Mesh(axes) if "data" in axes else None


def to_device(batch: Any, mesh: Mesh | None = None, must_divide: bool = False) -> Any:
    """With a mesh, tensors are split by rows. Those that do not divide evenly are replicated."""

    def move(leaf: Any) -> Any:
        if mesh is not None and isinstance(leaf, torch.Tensor):
            return _split(leaf, mesh, must_divide)
        return _upload(leaf) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(move, batch)


def _upload(leaf: Any) -> Any:
    """Avoids `to`, which takes the tape's lock and would stall the step being recorded."""
    if type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.requires_grad:
        torch_module.init()
        return copying.to_copy(leaf)
    return leaf.to(DEVICE)


def _split(tensor: torch.Tensor, mesh: Mesh, must_divide: bool) -> torch.Tensor:
    from lazytpu.parallel import shard_batch
    from lazytpu.runtime.client import host_count

    ways = mesh.shape.get("data", next(iter(mesh.shape.values())))
    # Hosts hold different rows, so they have nothing to replicate.
    if tensor.dim() and len(tensor) % ways and not must_divide and host_count() == 1:
        return _upload(tensor)
    return shard_batch(tensor, mesh)
