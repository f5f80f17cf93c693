"""Writes the states of a team's members as one checkpoint. What they share is written once."""

import contextlib
import functools
import io
import pickle
import warnings
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Replicate

from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.parallel import chunks
from lazytpu.parallel.checkpoints import folders, outlines, reading, teams
from lazytpu.record.tensor import LazyTPUTensor, ref_of


class _Fingerprint(NamedTuple):
    """Tells whether ranks hold the same value under one name."""

    digest: str
    holders: tuple[int, ...] = ()
    """The ranks whose parts make up the value, if they are only some of the job's."""


class _LocalState:
    """What one process has to save. Making it raises every error that is pending on the device."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        barrier.mark_step(wait=True)
        self.outline = outlines.Outline(state)
        self.pickled_outline()  # a key may be one that cannot be pickled
        self._values = {name: _readable(leaf.value) for name, leaf in self.outline.leaves.items()}
        barrier.mark_step(wait=True)
        self.parts = {name: chunks.outgoing(value) for name, value in self._values.items()}
        self.needs_others = any(len(_holders(value)) > 1 for value in self._values.values())

    def pickled_outline(self) -> dict[str, bytes]:
        return {key: pickle.dumps(node) for key, node in self.outline.entries.items()}

    def fingerprints(self, size: int) -> dict[str, _Fingerprint]:
        """For all values but those that the whole job holds together."""
        found = {}
        for name, part in self.parts.items():
            holders = _holders(self._values[name])
            is_global = isinstance(part, chunks.Outgoing) and barrier.executor.host_count > 1
            if not (is_global or len(holders) == size):
                found[name] = _Fingerprint(chunks.digest_of(part), holders)
        return found


def save(state: Mapping[str, Any], folder: Path) -> None:
    local, failure = None, None
    try:
        local = _LocalState(state)
    except Exception as error:  # the others must hear of it
        failure = error

    def introduce() -> tuple[Path, bool, dict[str, _Fingerprint]]:
        if local is None:
            raise failure  # type: ignore[misc]
        fingerprints = local.fingerprints(team.size) if team.size > 1 else {}
        return folder.resolve(), local.needs_others, fingerprints

    team = teams.assemble(needs_all=local is not None and local.needs_others)
    places, needs, fingerprints = zip(*team.gather(introduce), strict=True)
    assert local is not None
    if len(set(places)) > 1 and not any(needs) and barrier.executor.host_count == 1:
        team.gather(lambda: _write(local, folder, teams.Team(), {}))
    else:
        _write(local, folder, team, _own_names(fingerprints, team.rank))


def _write(local: _LocalState, folder: Path, team: teams.Team, renamed: Mapping[str, str]) -> None:
    flat, paths = {}, {}
    for name, leaf in local.outline.leaves.items():
        stored = leaf.node["name"] = renamed.get(name, name)
        flat[stored] = local.parts[name]
        paths[stored] = leaf.path if stored == name else (stored,)

    def prepare() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(folders.locked(folder, to_write=True))
        name = folders.name_for_parts(folder)
        if team != teams.everyone() and (folder / folders.METADATA).exists():
            _require_all_entries(folder, local)
        return name

    def commit() -> None:
        metadata: Any = dcp.FileSystemReader(parts).read_metadata()
        metadata.planner_data = {name: x for each, _ in described for name, x in each.items()}
        reading.attach_outlines(metadata, [entries for _, entries in described], ranks)
        folders.commit(parts, metadata)

    ranks = range(team.size) if team.size > 1 else [teams.everyone().rank]
    described = team.send_to_first((paths, local.pickled_outline()))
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


def _require_all_entries(folder: Path, local: _LocalState) -> None:
    """A rank that saves alone may only be late or early, and hold one stage of a pipeline."""
    if lost := reading.Reader(folder).names_of_others(teams.everyone().rank) - local.parts.keys():
        raise LazyTPUError(
            f"this rank is saving alone, and would drop {min(lost)!r}, which another rank has "
            f"saved in {folder}. Call save_checkpoint in every rank, after dist.barrier()."
        )


def _own_names(fingerprints: Sequence[Mapping[str, _Fingerprint]], rank: int) -> dict[str, str]:
    """A value that differs from the first rank's is named after the first that has it."""

    @functools.cache
    def together(name: str, holders: tuple[int, ...]) -> Hashable:
        return frozenset(fingerprints[x][name].digest for x in holders if name in fingerprints[x])

    def value_of(name: str, holder: int) -> Hashable:
        return together(name, fingerprints[holder][name].holders or (holder,))

    renamed = {}
    for name in fingerprints[rank]:
        having = [other for other in range(rank + 1) if name in fingerprints[other]]
        first = next(x for x in having if value_of(name, x) == value_of(name, rank))
        if first != having[0]:
            renamed[name] = f"{name}{reading.OF_RANK}{first}"
    return renamed


def _readable(value: Any) -> Any:
    """The value, in a form whose parts can be read straight from the device."""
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
