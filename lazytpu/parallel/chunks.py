"""Shows `torch.distributed.checkpoint` the parts of a tensor that this process holds."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint import ChunkStorageMetadata, WriteItem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from lazytpu.device.api import torch_module
from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.ir import Layout
from lazytpu.ir.sharding import Sharding
from lazytpu.ir.types import Shape
from lazytpu.parallel.staging import Staging
from lazytpu.record import transfers
from lazytpu.record.tensor import LazyTPUTensor, ref_of, whole
from lazytpu.runtime import buffers, client, meshes
from lazytpu.tape import sharded
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

_CPU = torch.device("cpu")
Chunks = Mapping[meshes.Corner, Shape]


def on_mesh(shape: Shape, sharding: Sharding) -> Chunks:
    return dict.fromkeys(_corners(shape, sharding), tuple(sharding.part_shape(shape)))


def of_rank(shape: Shape, mesh: Any, placements: Sequence[Any]) -> Chunks:
    """The one that this rank holds of a DTensor. It may be empty."""
    size, corner = compute_local_shape_and_global_offset(shape, mesh, placements)
    return {tuple(corner): tuple(size)}


class _Chunked(torch.Tensor):
    """It has a shape, no values, and the three methods by which DTensor is checkpointed too."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    chunks: Chunks

    def __new__(cls, shape: Shape, dtype: torch.dtype, chunks: Chunks) -> Any:
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)
        self.chunks = chunks
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise TypeError(f"{func} cannot be applied to the parts of a checkpoint")

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [
            ChunkStorageMetadata(torch.Size(corner), torch.Size(size))
            for corner, size in self.chunks.items()
            if math.prod(size)
        ]

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        return self.part(tuple(index.offset or ()))

    def part(self, corner: meshes.Corner) -> torch.Tensor:
        return torch.empty(self.chunks[corner], dtype=self.dtype, device="cpu")


class Outgoing(_Chunked):
    """Each part is downloaded from its device of the mesh when its turn comes to be written."""

    held: sharded.ShardedBuffer

    def buffer(self, corner: meshes.Corner) -> buffers.Buffer:
        return self.held.parts[_corners(self.held.shape, self.held.sharding).index(corner)]

    def part(self, corner: meshes.Corner) -> torch.Tensor:
        part = super().part(corner)
        buffers.download(self.buffer(corner), transfers.to_numpy(part))
        return part


class OnHost(_Chunked):
    def __init__(self, shape: Shape, dtype: torch.dtype, chunks: Chunks) -> None:
        self.parts: dict[meshes.Corner, torch.Tensor] = {}

    def part(self, corner: meshes.Corner) -> torch.Tensor:
        if corner not in self.parts:
            self.parts[corner] = super().part(corner)
        return self.parts[corner]

    def upload(self, sharding: Sharding, target: LazyTPUTensor | None) -> LazyTPUTensor:
        """Into the storage of `target`, whose old values are then never computed, or a new one."""
        torch_module.init()
        shape, grid = tuple(self.shape), meshes.grid(sharding.mesh)
        parts = [transfers.to_numpy(self.part(corner)) for corner in _corners(shape, sharding)]
        array = grid.upload(parts, sharding.spec, shape)
        if target is None:
            target = whole(Storage(Layout.contiguous(shape, self.dtype)))
        with state.lock:
            storage, layout, _ = ref_of(target)
            storage.layout = layout
            storage.assign(sharded.ShardedBuffer(array, sharding, shape))
            sharded.mark(storage, sharding)
        torch.autograd.graph.increment_version(target)
        return target


def readable(value: Any) -> Any:
    """The value, in a form whose parts can be read straight from the device after a barrier."""
    if isinstance(value, DTensor) and any(x.is_partial() for x in value.placements):
        placements = [Replicate() if x.is_partial() else x for x in value.placements]
        return value.redistribute(placements=placements)
    if isinstance(value, LazyTPUTensor) and ref_of(value)[1] is not ref_of(value)[0].layout:
        return value.detach().clone()
    return value


def is_on_hosts(value: Any) -> bool:
    """Whether it is a computed tensor on a mesh that spans several hosts."""
    return client.host_count() > 1 and _sharded_buffer(value) is not None


def outgoing(value: Any, staging: Staging | None = None) -> Any:
    """What is written for a `readable` leaf. With `staging`, it is a copy on the host."""
    if not isinstance(value, torch.Tensor):
        return value
    shape = tuple(value.shape)
    if not value.numel():
        return torch.empty(shape, dtype=value.dtype, device="cpu")
    if isinstance(value, DTensor):
        made = OnHost(shape, value.dtype, of_rank(shape, value.device_mesh, value.placements))
        ((corner, size),), local = made.chunks.items(), value.to_local().detach()
        if math.prod(size) and local.shape != size:
            raise LazyTPUError(f"a DTensor of {list(shape)} is not split as {value.placements} say")
        made.parts[corner] = _on_cpu(local, staging)
        return made
    if (held := _sharded_buffer(value)) is None:
        return _on_cpu(value, staging)
    if held.true_shape:
        held = sharded.moved(held, held.true_shape, held.sharding)
    leaving = Outgoing(held.shape, value.dtype, on_mesh(held.shape, held.sharding))
    leaving.held = held
    if staging is None:
        return leaving
    made = OnHost(held.shape, value.dtype, leaving.chunks)
    for corner, size in leaving.chunks.items():
        layout = Layout.contiguous(size, value.dtype)
        made.parts[corner] = staging.download(leaving.buffer(corner), layout)
    return made


def host_copy(tensor: LazyTPUTensor, staging: Staging) -> torch.Tensor:
    """It is a plain tensor, unless other hosts may hold parts of it."""
    if not is_on_hosts(tensor):
        return staging.copy(tensor)
    if (own := readable(tensor)) is not tensor:
        barrier.mark_step(wait=True)
    return outgoing(own, staging)


def _on_cpu(tensor: torch.Tensor, staging: Staging | None) -> torch.Tensor:
    return staging.copy(tensor) if staging else tensor.detach().cpu().resolve_conj().resolve_neg()


def _sharded_buffer(value: Any) -> sharded.ShardedBuffer | None:
    held = ref_of(value)[0].buffer if isinstance(value, LazyTPUTensor) else None
    return held if type(held) is sharded.ShardedBuffer else None


def digest_of(leaf: torch.Tensor | bytes) -> str:
    """Of the parts that this process holds."""
    if isinstance(leaf, bytes):
        return hashlib.sha256(leaf).hexdigest()
    digest = hashlib.sha256(f"{leaf.shape} {leaf.dtype} {getattr(leaf, 'chunks', '')}".encode())
    for part in map(leaf.part, leaf.chunks) if isinstance(leaf, _Chunked) else [leaf]:
        flat = part.contiguous().as_strided([part.numel()], [1])
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _corners(shape: Shape, sharding: Sharding) -> list[meshes.Corner]:
    return meshes.grid(sharding.mesh).corners(sharding.spec, shape)
