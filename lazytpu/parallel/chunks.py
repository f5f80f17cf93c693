"""Shows `torch.distributed.checkpoint` the parts of a device tensor that this host holds."""

from typing import Any

import torch
from torch.distributed.checkpoint import ChunkStorageMetadata, WriteItem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from lazytpu.device import torch_module
from lazytpu.ir import Layout
from lazytpu.ir.sharding import Sharding
from lazytpu.record import transfers
from lazytpu.record.tensor import LazyTPUTensor, ref_of, whole
from lazytpu.runtime import buffers, meshes
from lazytpu.tape import sharded
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

_CPU = torch.device("cpu")


class _Chunked(torch.Tensor):
    """It has a shape, no values, and the three methods by which DTensor is checkpointed too."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    corners: list[meshes.Corner]
    part_shape: torch.Size

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, sharding: Sharding) -> Any:
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)
        self.corners = meshes.grid(sharding.mesh).corners(sharding.spec, shape)
        self.part_shape = torch.Size(sharding.part_shape(shape))
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise TypeError(f"{func} cannot be applied to the parts of a checkpoint")

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        distinct = dict.fromkeys(self.corners)
        return [ChunkStorageMetadata(torch.Size(corner), self.part_shape) for corner in distinct]

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def _new_part(self) -> torch.Tensor:
        return torch.empty(self.part_shape, dtype=self.dtype, device="cpu")


class Outgoing(_Chunked):
    """Each part is downloaded when its turn comes to be written."""

    held: sharded.ShardedBuffer

    @classmethod
    def of(cls, tensor: LazyTPUTensor) -> torch.Tensor:
        """For a tensor that has been computed, and is all of its storage."""
        held = ref_of(tensor)[0].buffer
        if type(held) is not sharded.ShardedBuffer:
            return tensor.detach().cpu()
        if held.true_shape:
            held = sharded.moved(held, held.true_shape, held.sharding)
        self = cls(held.shape, tensor.dtype, held.sharding)
        self.held = held
        return self

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        part, source = self._new_part(), self.held.parts[self.corners.index(_corner(index))]
        buffers.download(source, transfers.to_numpy(part))
        return part


class Incoming(_Chunked):
    """Gathers on the host the parts that this host's devices need."""

    sharding: Sharding
    parts: dict[meshes.Corner, torch.Tensor]

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, sharding: Sharding) -> None:
        self.sharding, self.parts = sharding, {}

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        return self._part(_corner(index))

    def _part(self, corner: meshes.Corner) -> torch.Tensor:
        if corner not in self.parts:
            self.parts[corner] = self._new_part()
        return self.parts[corner]

    def upload(self, target: LazyTPUTensor | None = None) -> LazyTPUTensor:
        """Into the storage of `target`, whose old values are then never computed, or a new one."""
        torch_module.init()
        shape, grid = tuple(self.shape), meshes.grid(self.sharding.mesh)
        parts = [transfers.to_numpy(self._part(corner)) for corner in self.corners]
        array = grid.upload(parts, self.sharding.spec, shape)
        self.parts.clear()
        if target is None:
            target = whole(Storage(Layout.contiguous(shape, self.dtype)))
        with state.lock:
            storage, layout, _ = ref_of(target)
            storage.layout = layout
            storage.assign(sharded.ShardedBuffer(array, self.sharding, shape))
            sharded.mark(storage, self.sharding)
        torch.autograd.graph.increment_version(target)
        return target


def _corner(index: MetadataIndex) -> meshes.Corner:
    return tuple(index.offset or ())
