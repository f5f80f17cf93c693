"""Holds this process's part of a saved tensor on the host, until the whole load has been read."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint import TensorStorageMetadata
from torch.distributed.tensor import DTensor, Replicate

from lazytpu.parallel import chunks
from lazytpu.parallel.checkpoints.outlines import Node
from lazytpu.parallel.marking import sharding_of
from lazytpu.record.tensor import LazyTPUTensor, ref_of


class StagedTensor:
    def __init__(
        self, stored: TensorStorageMetadata, node: Node, like: Any, overwrites: bool = False
    ) -> None:
        """It is placed as `like` is, or as it was when saved. `overwrites` puts it into `like`."""
        self._node, self._like, self.target = node, like, like if overwrites else None
        #: Whether a new tensor may be made for it, if its target aliases another's.
        self.may_be_replaced = True
        shape = tuple(stored.size)
        dtype = stored.properties.dtype if self.target is None else like.dtype
        is_alike = like is not None and shape == like.shape
        self._sharding, self._placements = sharding_of(like) if is_alike else None, None
        if self._sharding is not None:
            layout = chunks.on_mesh(shape, self._sharding)
        elif isinstance(like, DTensor) and (is_alike or shape):
            keeps = [x if is_alike and not x.is_partial() else Replicate() for x in like.placements]
            self._placements = tuple(keeps)
            self.target = self.target if self._placements == like.placements else None
            layout = chunks.of_rank(shape, like.device_mesh, self._placements)
        else:
            layout = {(0,) * len(shape): shape}
        self.parts = chunks.OnHost(shape, dtype, layout)

    def deliver(self) -> torch.Tensor:
        with torch.no_grad():
            placed = self._placed()
        self.parts.parts.clear()
        if self.target is not None:
            return self.target
        needs_grad = self._node.get("requires_grad", False)
        if self._node.get("is_parameter"):
            return nn.Parameter(placed, needs_grad)
        return placed.requires_grad_(needs_grad)

    def _placed(self) -> torch.Tensor:
        like, target = self._like, self.target
        if self._sharding is not None:
            return self.parts.upload(self._sharding, target)
        (values,) = map(self.parts.part, self.parts.chunks)
        if target is not None:
            return _local(target).copy_(values)
        values = values.to(self._node.get("device", "cpu") if like is None else like.device)
        if self._placements is None:
            return values
        shape = self.parts.shape
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            values, like.device_mesh, self._placements, shape=shape, stride=stride
        )


def unalias(tensors: Iterable[StagedTensor]) -> None:
    """Fresh tensors may share memory where the saved ones differ, as `[torch.zeros(2)] * 3` do."""
    first: dict[Hashable, StagedTensor] = {}
    for staged in sorted(tensors, key=lambda staged: staged.may_be_replaced):
        if staged.target is not None:
            other = first.setdefault(_address(_local(staged.target)), staged)
            is_alias = staged.may_be_replaced and other is not staged
            if is_alias and chunks.digest_of(staged.parts) != chunks.digest_of(other.parts):
                staged.target = None


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _address(tensor: torch.Tensor) -> Hashable:
    if isinstance(tensor, LazyTPUTensor):
        return id(ref_of(tensor)[0]), tensor.storage_offset()
    return tensor.data_ptr()
