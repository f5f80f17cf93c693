"""Writes the states of a team's members as one checkpoint. What they share is written once."""

import contextlib
import functools
import hashlib
import io
import pickle
import warnings
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Replicate

from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.parallel import chunks
from lazytpu.parallel.checkpoints import folders, outlines, reading, teams
from lazytpu.record.tensor import LazyTPUTensor, ref_of


class _Print(NamedTuple):
    """Tells whether ranks hold the same value under one name."""

    digest: str
    holders: tuple[int, ...] = ()
    """The ranks whose parts make up the value, if they are only some of the job's."""


class _Share:
    """What one process has to save. Making it raises every error that is pending on the device."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        barrier.mark_step(wait=True)
        self.outline = outlines.Outline(state)
        self.pickled_outline()  # a key may be one that cannot be pickled
        self._values = {name: _settled(leaf.value) for name, leaf in self.outline.leaves.items()}
        barrier.mark_step(wait=True)
        self.parts = {name: chunks.outgoing(value) for name, value in self._values.items()}
        self.needs_others = any(len(_holders(value)) > 1 for value in self._values.values())

    def pickled_outline(self) -> dict[str, bytes]:
        return {key: pickle.dumps(node) for key, node in self.outline.entries.items()}

    def prints(self, size: int) -> dict[str, _Print]:
        """Of all values but those that the whole job holds together."""
        found = {}
        for name, part in self.parts.items():
            holders = _holders(self._values[name])
            is_global = isinstance(part, chunks.Outgoing) and barrier.executor.host_count > 1
            if not (is_global or len(holders) == size):
                found[name] = _Print(_digest(part), holders)
        return found


def save(state: Mapping[str, Any], folder: Path) -> None:
    share, failure = None, None
    try:
        share = _Share(state)
    except Exception as error:  # the others must hear of it
        failure = error

    def introduce() -> tuple[Path, bool, dict[str, _Print]]:
        if share is None:
            raise failure  # type: ignore[misc]
        prints = share.prints(team.size) if team.size > 1 else {}
        return folder.resolve(), share.needs_others, prints

    team = teams.assemble(needs_all=share is not None and share.needs_others)
    places, needs, prints = zip(*team.gather(introduce), strict=True)
    assert share is not None
    if len(set(places)) > 1 and not any(needs) and barrier.executor.host_count == 1:
        team.gather(lambda: _write(share, folder, teams.Team(), {}))
    else:
        _write(share, folder, team, _own_names(prints, team.rank))


def _write(share: _Share, folder: Path, team: teams.Team, renamed: Mapping[str, str]) -> None:
    flat, routes = {}, {}
    for name, leaf in share.outline.leaves.items():
        stored = leaf.node["name"] = renamed.get(name, name)
        flat[stored] = share.parts[name]
        routes[stored] = leaf.route if stored == name else (stored,)

    def prepare() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(folders.locked(folder, to_write=True))
        name = folders.name_for_parts(folder)
        if team != teams.everyone() and (folder / folders.METADATA).exists():
            _require_all_entries(folder, share)
        return name

    def commit() -> None:
        metadata: Any = dcp.FileSystemReader(parts).read_metadata()
        metadata.planner_data = {name: x for each, _ in described for name, x in each.items()}
        reading.attach_outlines(metadata, [entries for _, entries in described], ranks)
        folders.commit(parts, metadata)

    ranks = range(team.size) if team.size > 1 else [teams.everyone().rank]
    described = team.send_to_first((routes, share.pickled_outline()))
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        parts = folder / team.by_first(prepare)
        # Copying ahead is done with CUDA streams.
        writer = dcp.FileSystemWriter(parts, per_thread_copy_ahead=0)
        try:
            planner = _Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
            dcp.save(flat, storage_writer=writer, planner=planner, no_dist=team.size == 1)
        except BaseException:
            folders.remove(parts)
            raise
        team.by_first(commit)


class _Planner(dcp.DefaultSavePlanner):
    def transform_object(self, write_item: Any, object: Any) -> Any:
        return io.BytesIO(object) if isinstance(object, bytes) else object


def _require_all_entries(folder: Path, share: _Share) -> None:
    """A rank that saves alone may only be late or early, and hold one stage of a pipeline."""
    if lost := reading.Reader(folder).names_of_others(teams.everyone().rank) - share.parts.keys():
        raise LazyTPUError(
            f"this rank is saving alone, and would drop {min(lost)!r}, which another rank has "
            f"saved in {folder}. Call save_checkpoint in every rank, after dist.barrier()."
        )


def _own_names(prints: Sequence[Mapping[str, _Print]], rank: int) -> dict[str, str]:
    """A value that differs from the first rank's is named after the first that has it."""

    @functools.cache
    def together(name: str, holders: tuple[int, ...]) -> Hashable:
        return frozenset(prints[x][name].digest for x in holders if name in prints[x])

    def value_of(name: str, holder: int) -> Hashable:
        return together(name, prints[holder][name].holders or (holder,))

    renamed = {}
    for name in prints[rank]:
        having = [other for other in range(rank + 1) if name in prints[other]]
        first = next(x for x in having if value_of(name, x) == value_of(name, rank))
        if first != having[0]:
            renamed[name] = f"{name}{reading.OF_RANK}{first}"
    return renamed


def _settled(value: Any) -> Any:
    """The same, in a form whose parts can be read straight from the device."""
    if isinstance(value, DTensor) and any(x.is_partial() for x in value.placements):
        placements = [Replicate() if x.is_partial() else x for x in value.placements]
        return value.redistribute(placements=placements)
    if isinstance(value, LazyTPUTensor) and ref_of(value)[1] is not ref_of(value)[0].layout:
        return value.detach().clone()
    return value


def _holders(value: Any) -> tuple[int, ...]:
    """The ranks that a tensor is split among, if it is."""
    if not isinstance(value, DTensor) or all(x.is_replicate() for x in value.placements):
        return ()
    return tuple(sorted(value.device_mesh.mesh.flatten().tolist()))


def _digest(part: torch.Tensor | bytes) -> str:
    if isinstance(part, bytes):
        return hashlib.sha256(part).hexdigest()
    digest = hashlib.sha256(f"{part.shape} {part.dtype}".encode())
    for corner, values in chunks.pieces_of(part):
        digest.update(str(corner).encode())
        digest.update(chunks.bytes_of(values).numpy().data)
    return digest.hexdigest()
