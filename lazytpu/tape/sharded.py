"""A storage's contents on a mesh, and the copies between them and the host."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lazytpu.errors import LazyTPUError
from lazytpu.ir import Recording
from lazytpu.ir.primitives import SHARD
from lazytpu.ir.sharding import Placement, Sharding
from lazytpu.ir.types import Shape
from lazytpu.runtime import buffers, client, meshes
from lazytpu.tape.storage import Storage

Claim = tuple[str, int]
"""The name of a piece of data and its checksum. Hosts that name one piece must agree on it."""


@dataclass(slots=True, weakref_slot=True, eq=False)
class ShardedBuffer:
    """Takes the place of a storage's buffer. Inside `preflight` it has no array."""

    array: buffers.Buffer
    sharding: Sharding
    shape: Shape
    claim: Claim | None = None
    """What this host put in, until the other hosts have been seen to agree."""
    is_shared: bool = True
    """False for replicas that this host computed alone, from values that may be its own."""
    true_shape: Shape | None = None
    """If it has padding, which `shape` includes."""

    @property
    def parts(self) -> list[buffers.Buffer]:
        """One for each of this host's devices."""
        return [] if self.array is None else meshes.parts_of(self.array)

    def corners(self) -> list[meshes.Corner]:
        return meshes.grid(self.sharding.mesh).corners(self.sharding.spec, self.shape)

    def distinct_parts(self) -> dict[meshes.Corner, buffers.Buffer]:
        return dict(zip(self.corners(), self.parts, strict=True))


def copies(held: Sequence[Any]) -> list[Any]:
    """Of storages' buffers, of any kind. They stay when the originals are donated."""
    is_wrapped = [hasattr(each, "array") for each in held]
    arrays = buffers.copies(
        [x.array if wraps else x for x, wraps in zip(held, is_wrapped, strict=True)]
    )
    triples = zip(held, is_wrapped, arrays, strict=True)
    return [replace(x, array=array) if wraps else array for x, wraps, array in triples]


def mark_of(storage: Storage) -> Sharding | None:
    """The sharding that the storage keeps through writes, if it is in the layout it was set for."""
    layout, sharding = getattr(storage, "mark", None) or (None, None)
    return sharding if layout is storage.layout else None


def mark(storage: Storage, sharding: Sharding) -> None:
    storage.mark = (storage.layout, sharding) if sharding.spec else None


def placement_of(held_by_value: Mapping[int, Any], storages: Sequence[Storage]) -> Placement | None:
    inputs = [
        (value, held.sharding)
        for value, held in held_by_value.items()
        if type(held) is ShardedBuffer
    ]
    marks = tuple([mark_of(storage) for storage in storages])
    return Placement(tuple(inputs), marks) if inputs or any(marks) else None


def unsplit_values(recording: Recording, inputs: Mapping[int, Any]) -> set[int]:
    """Those that can be computed without another host."""
    found: set[int] = set()
    for node in recording.nodes():
        held = inputs.get(node.value)
        sharding = node.op.args[1] if node.op.target == SHARD else getattr(held, "sharding", None)
        is_split = isinstance(sharding, Sharding) and sharding.is_split
        if not is_split and found.issuperset(node.operands):
            found.update((node.value, *node.results))
    return found


def part_index(corner: meshes.Corner, shape: Shape) -> tuple[Any, ...]:
    """The index of a part. The ellipsis keeps a 0-d array an array."""
    return (*(slice(at, at + size) for at, size in zip(corner, shape, strict=True)), ...)


def corner(shape: Shape) -> tuple[Any, ...]:
    """The index of a padded array's elements."""
    return part_index((0,) * len(shape), shape)


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def scatter(array: np.ndarray, sharding: Sharding) -> ShardedBuffer:
    """Uploads to each of this host's devices its own part of the array."""
    grid, size = meshes.grid(sharding.mesh), sharding.part_shape(array.shape)
    parts = [array[part_index(corner, size)] for corner in grid.corners(sharding.spec, array.shape)]
    claim = ("", checksum(array)) if client.host_count() > 1 else None
    return ShardedBuffer(
        grid.upload(parts, sharding.spec, array.shape), sharding, array.shape, claim
    )


def download(held: Any, into: np.ndarray) -> None:
    """From any kind of buffer."""
    array = getattr(held, "array", held)
    if type(array) is np.ndarray:  # an upload that waits on the host for its padding
        np.copyto(into, array)
    elif type(held) is not ShardedBuffer:
        buffers.download(array, into)
    elif held.true_shape is None:
        _gather(held, into)
    else:
        _gather(held, whole := np.empty(held.shape, into.dtype))
        np.copyto(into, whole[corner(held.true_shape)])


def _gather(held: ShardedBuffer, into: np.ndarray) -> None:
    parts, size = held.distinct_parts(), held.sharding.part_shape(held.shape)
    if sum(part.size for part in parts.values()) < into.size:
        raise LazyTPUError(
            f"this tensor is sharded as {held.sharding}, and other hosts hold parts of it. To read "
            "it, replicate a clone on every host: lazytpu.shard(t.clone(), mesh, [None] * t.dim())."
        )
    for corner, part in parts.items():
        buffers.download(part, into[part_index(corner, size)])


def moved(buffer: Any, shape: Shape, sharding: Sharding) -> ShardedBuffer:
    """A copy of any buffer under another sharding, by way of the host."""
    array = np.empty(shape, getattr(buffer, "array", buffer).dtype)
    download(buffer, array)
    return scatter(array, sharding)
