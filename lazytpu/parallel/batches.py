"""Splits batches over a mesh. With several hosts, each gives its own rows."""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lazytpu.frontend import placed, transfers
from lazytpu.frontend.storage import Storage
from lazytpu.frontend.tensor import DEVICE, LazyTPUTensor, whole
from lazytpu.frontend.untraced import untraced
from lazytpu.ir import Layout
from lazytpu.ir.sharding import Axes, Sharding
from lazytpu.parallel import marking
from lazytpu.parallel.mesh import Mesh, usable_axes
from lazytpu.runtime import meshes

BatchAxis = str | Sequence[str] | None


@untraced
def shard_batch(batch: Any, mesh: Mesh, axis: BatchAxis = None) -> Any:
    """The batch on the device, with the first dimension of each tensor split over `axis`.

    `batch` is a tensor, or nested lists, tuples and mappings. `axis` is by default "data", or else
    the mesh's first. With several hosts each passes its own rows, and gets the tensors that hold
    the rows of all.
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


def batch_axes(mesh: Axes, axis: BatchAxis) -> tuple[str, ...]:
    default = "data" if "data" in dict(mesh) else mesh[0][0]
    return marking.axis_names(default if axis is None else axis, mesh)


def by_rows(shape: Sequence[int], mesh: Axes, names: tuple[str, ...]) -> Sharding:
    return marking.parse(shape, mesh, [names, *[None] * (len(shape) - 1)])


def _shard_rows(tensor: torch.Tensor, mesh: Axes, names: tuple[str, ...]) -> torch.Tensor:
    if tensor.dim() == 0:
        return tensor.to(DEVICE)
    known = marking.sharding_of(tensor)
    if placed.host_count() > 1 and not (known and known.is_split):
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
    claim = (str(own), placed.checksum(array))
    held = placed.Placed(
        grid.upload(parts, sharding.spec, layout.shape), sharding, layout.shape, claim
    )
    return whole(Storage(layout, held))
