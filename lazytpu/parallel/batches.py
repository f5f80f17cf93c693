"""Splits batches over a mesh. With several hosts, each gives its own rows."""

import copy
import functools
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from lazytpu.execute import barrier
from lazytpu.ir import Layout
from lazytpu.ir.sharding import Axes, Sharding, describe_mesh
from lazytpu.parallel import marking
from lazytpu.parallel.mesh import Mesh, usable_axes
from lazytpu.record import transfers
from lazytpu.record.sparse import entries
from lazytpu.record.tensor import DEVICE, LazyTPUTensor, whole
from lazytpu.runtime import meshes
from lazytpu.tape import listener, sharded
from lazytpu.tape.storage import Storage
from lazytpu.untraced import untraced

BatchAxis = str | Sequence[str] | None


class DataGroup(NamedTuple):
    rank: int
    size: int


@untraced
def shard_batch(batch: Any, mesh: Mesh, axis: BatchAxis = None) -> Any:
    """The batch on the device, with the first dimension of each tensor split over `axis`.

    `batch` is a tensor, or nested lists, tuples and mappings. `axis` is by default "data", or else
    the mesh's first. With several hosts each passes the rows of its `data_group`, and gets the
    tensors that hold the rows of all.
    """
    axes = usable_axes(mesh)
    names = batch_axes(axes, axis)

    def place(leaf: Any) -> Any:
        if isinstance(leaf, MutableMapping):  # one that pytree does not know, as BatchEncoding
            placed_items = copy.copy(leaf)
            placed_items.update(pytree.tree_map(place, dict(leaf)))
            return placed_items
        if isinstance(leaf, Mapping):
            return pytree.tree_map(place, dict(leaf))
        return _shard_rows(leaf, axes, names) if isinstance(leaf, torch.Tensor) else leaf

    return pytree.tree_map(place, batch)


def data_group(mesh: Mesh, axis: BatchAxis = None) -> DataGroup:
    """Which share of each batch this host loads, and of how many: `(rank, size)` for a sampler.

    Hosts that differ only along other axes than `axis` get the same rank, and must load the same
    rows. With one host it is `(0, 1)`.
    """
    axes = usable_axes(mesh)
    names = batch_axes(axes, axis)
    return (
        _data_group(meshes.grid(axes), names)
        if barrier.executor.host_count > 1
        else DataGroup(0, 1)
    )


@functools.cache
def _data_group(grid: meshes.Grid, names: tuple[str, ...]) -> DataGroup:
    groups, ways = sorted(grid.parts_by_host(names)), Sharding(grid.axes, (names,)).ways
    if any(len(group) * len(groups) != ways for group in groups):
        raise ValueError(
            f"on {describe_mesh(grid.axes)}, the hosts cannot take equal and separate shares of a "
            f"batch that is split over {', '.join(names)}. Choose sizes for the other axes whose "
            f"product divides a host's {len(grid.own)} devices, or is a multiple of them."
        )
    own = {corner[0] for corner in grid.corners((names,), (ways,))}
    return DataGroup(groups.index(tuple(sorted(own))), len(groups))


def batch_axes(mesh: Axes, axis: BatchAxis) -> tuple[str, ...]:
    default = "data" if "data" in dict(mesh) else mesh[0][0]
    return marking.axis_names(default if axis is None else axis, mesh)


def by_rows(shape: Sequence[int], mesh: Axes, names: tuple[str, ...]) -> Sharding:
    return marking.parse(shape, mesh, [names, *[None] * (len(shape) - 1)])


@listener.live(listener.Role.LAUNCH)
def _shard_rows(tensor: torch.Tensor, mesh: Axes, names: tuple[str, ...]) -> torch.Tensor:
    if tensor.dim() == 0 or (entries.is_sparse(tensor) and barrier.executor.host_count == 1):
        return tensor.to(DEVICE)
    known = marking.sharding_of(tensor)
    if barrier.executor.host_count > 1 and not (known and known.is_split):
        result = _from_own_rows(tensor.detach().cpu(), mesh, names)
        result.requires_grad_(tensor.requires_grad)
    elif isinstance(tensor, LazyTPUTensor):
        result = tensor
    elif tensor.requires_grad:
        result = tensor.to(DEVICE)  # type: ignore[assignment]
    else:
        result = transfers.upload(tensor, None, by_rows(tensor.shape, mesh, names))
    marking.apply(result, by_rows(result.shape, mesh, names))
    return result


def _from_own_rows(rows: torch.Tensor, mesh: Axes, names: tuple[str, ...]) -> LazyTPUTensor:
    transfers.refuse_unsupported(rows)
    grid, ways = meshes.grid(mesh), Sharding(mesh, (names,)).ways
    group = _data_group(grid, names)
    slots = [corner[0] for corner in grid.corners((names,), (ways,))]
    own = sorted(set(slots))
    if len(rows) % len(own):
        raise ValueError(
            f"this host's {len(rows)} rows do not divide evenly into its {len(own)} parts of the "
            "batch. Give the DataLoader drop_last=True."
        )
    height = len(rows) // len(own)
    layout = Layout.contiguous((height * ways, *rows.shape[1:]), rows.dtype)
    array = transfers.to_numpy(rows.resolve_conj().resolve_neg().contiguous())
    starts = [own.index(slot) * height for slot in slots]
    sharding = by_rows(layout.shape, mesh, names)
    parts = [array[start : start + height] for start in starts]
    # Hosts that differ only along another axis hold the same rows, and must be given the same.
    claim = (f"data group {group.rank}", sharded.checksum(array))
    held = sharded.ShardedBuffer(
        grid.upload(parts, sharding.spec, layout.shape), sharding, layout.shape, claim
    )
    return whole(Storage(layout, held))
