"""A storage's contents on a mesh, and the copies between them and the host."""

import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from lazytpu.errors import LazyTPUError
from lazytpu.frontend.storage import Storage
from lazytpu.frontend.tape import Tape
from lazytpu.ir.primitives import SHARD
from lazytpu.ir.sharding import Sharding
from lazytpu.ir.types import Shape
from lazytpu.lowering.partitioning import Placement
from lazytpu.runtime import buffers, client, meshes

Claim = tuple[str, int]
"""The name of a piece of data and its checksum. Hosts that name one piece must agree on it."""


class Rehearsal(Protocol):
    """What `preflight` puts in the place of the devices."""

    device_count: int
    storages: weakref.WeakSet[Storage]
    """Those that would take memory on the devices."""

    def compile(self, tape: Tape, launch: Any) -> Sequence[meshes.Spec]:
        """Stands for a launch, and says how the compiler split the outputs, if it did."""


class Modes:
    __slots__ = ("rehearsal", "sharded")

    def __init__(self) -> None:
        #: Whether any tensor was ever sharded. Until then, a step looks for no shardings.
        self.sharded = False
        self.rehearsal: Rehearsal | None = None


modes = Modes()

#: The buffer of an unsharded tensor inside `preflight`.
PHANTOM = object()


@dataclass(slots=True, eq=False)
class Placed:
    """Takes the place of a storage's buffer. Inside `preflight` it has no array."""

    array: buffers.Buffer
    sharding: Sharding
    shape: Shape
    claim: Claim | None = None
    """What this host put in, until the other hosts have been seen to agree."""
    is_shared: bool = True
    """False for replicas that this host computed alone, from values that may be its own."""

    @property
    def parts(self) -> list[buffers.Buffer]:
        """One for each of this host's devices."""
        return [] if self.array is None else meshes.parts_of(self.array)

    def corners(self) -> list[meshes.Corner]:
        return meshes.grid(self.sharding.mesh).corners(self.sharding.spec, self.shape)

    def distinct_parts(self) -> dict[meshes.Corner, buffers.Buffer]:
        return dict(zip(self.corners(), self.parts, strict=True))


def host_count() -> int:
    return 1 if modes.rehearsal else client.host_count()


def mark_of(storage: Storage) -> Sharding | None:
    """The sharding that the storage keeps through writes, if it is in the layout it was set for."""
    layout, sharding = getattr(storage, "mark", None) or (None, None)
    return sharding if layout is storage.layout else None


def mark(storage: Storage, sharding: Sharding) -> None:
    storage.mark = (storage.layout, sharding) if sharding.spec else None


def placement_of(tape: Tape, storages: Sequence[Storage]) -> Placement | None:
    inputs = [(value, held.sharding) for value, held in tape.inputs.items() if type(held) is Placed]
    marks = tuple([mark_of(storage) for storage in storages])
    return Placement(tuple(inputs), marks) if inputs or any(marks) else None


def unsplit_values(tape: Tape) -> set[int]:
    """Those that can be computed without another host."""
    found: set[int] = set()
    for node in tape.nodes():
        held = tape.inputs.get(node.value)
        sharding = node.op.args[1] if node.op.target == SHARD else getattr(held, "sharding", None)
        is_split = isinstance(sharding, Sharding) and sharding.is_split
        if not is_split and found.issuperset(node.operands):
            found.update((node.value, *node.results))
    return found


def restore_marked_layouts(tape: Tape, storages: Sequence[Storage]) -> None:
    """A write through `p.view(-1)` changes the layout of the storage. This changes it back."""
    for storage in storages:
        layout = (getattr(storage, "mark", None) or (storage.layout,))[0]
        if layout is not storage.layout and layout.type.nbytes == storage.nbytes:
            tape.rebind(storage, layout, tape.read((storage, layout, 0)))


def window(corner: meshes.Corner, shape: Shape) -> tuple[Any, ...]:
    """The index of a part. The ellipsis keeps a 0-d array an array."""
    return (*(slice(at, at + size) for at, size in zip(corner, shape, strict=True)), ...)


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def scatter(array: np.ndarray, sharding: Sharding) -> Placed:
    """Uploads to each of this host's devices its own part of the array."""
    if modes.rehearsal:
        return Placed(None, sharding, array.shape)
    grid, size = meshes.grid(sharding.mesh), sharding.part_shape(array.shape)
    parts = [array[window(corner, size)] for corner in grid.corners(sharding.spec, array.shape)]
    claim = ("", checksum(array)) if host_count() > 1 else None
    return Placed(grid.upload(parts, sharding.spec, array.shape), sharding, array.shape, claim)


def download(held: Placed, into: np.ndarray) -> None:
    parts, size = held.distinct_parts(), held.sharding.part_shape(held.shape)
    if sum(part.size for part in parts.values()) < into.size:
        raise LazyTPUError(
            f"this tensor is sharded as {held.sharding}, and other hosts hold parts of it. To read "
            "it, replicate a clone on every host: lazytpu.shard(t.clone(), mesh, [None] * t.dim())."
        )
    for corner, part in parts.items():
        buffers.download(part, into[window(corner, size)])


def moved(buffer: Any, shape: Shape, sharding: Sharding) -> Placed:
    """A copy of any buffer under another sharding, by way of the host."""
    if modes.rehearsal:
        return Placed(None, sharding, shape)
    is_placed = type(buffer) is Placed
    array = np.empty(shape, (buffer.array if is_placed else buffer).dtype)
    (download if is_placed else buffers.download)(buffer, array)
    return scatter(array, sharding)
