"""Writes the states of a team's members as one checkpoint. What they share is written once."""

import contextlib
import functools
import io
import pickle
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.parallel import chunks
from lazytpu.parallel.checkpoints import folders, outlines, reading, teams
from lazytpu.parallel.checkpoints.channels import Channel
from lazytpu.parallel.staging import staged
from lazytpu.runtime import job


class _Fingerprint(NamedTuple):
    """Tells whether ranks hold the same value under one name."""

    digest: str
    holders: tuple[int, ...] = ()
    """The ranks whose parts make up the value, if they are only some of the job's."""


class _LocalState:
    """What one process has to save. Making it raises every error that is pending on the device."""

    def __init__(self, state: Mapping[str, Any], is_copy: bool) -> None:
        """A copy is all on the host, and shares no memory with the state."""
        barrier.mark_step(wait=True)
        outline, self.place = outlines.Outline(state), teams.everyone()
        self._entries = outline.entries
        self.pickled_outline()  # a key may be one that cannot be pickled
        self.leaves = {name: (leaf.path, leaf.node) for name, leaf in outline.leaves.items()}
        values = {name: chunks.readable(leaf.value) for name, leaf in outline.leaves.items()}
        barrier.mark_step(wait=True)
        with staged() if is_copy else contextlib.nullcontext() as staging:
            self.parts = {name: chunks.outgoing(value, staging) for name, value in values.items()}
        self._holders = {name: _holders(value) for name, value in values.items()}
        self.needs_others = any(len(holders) > 1 for holders in self._holders.values())
        #: The values that the hosts of a mesh hold together.
        self._global = {name for name, value in values.items() if chunks.is_on_hosts(value)}

    def pickled_outline(self) -> dict[str, bytes]:
        return {key: pickle.dumps(node) for key, node in self._entries.items()}

    def fingerprints(self, size: int) -> dict[str, _Fingerprint]:
        """For all values but those that the whole job holds together."""
        return {
            name: _Fingerprint(chunks.digest_of(part), self._holders[name])
            for name, part in self.parts.items()
            if size > 1 and name not in self._global and len(self._holders[name]) != size
        }


def prepare(state: Mapping[str, Any], folder: Path, in_background: bool) -> Callable[[], None]:
    """Takes the state and meets the other ranks. Gives the rest of the work, for any thread."""
    local, failure = None, None
    try:
        local = _LocalState(state, is_copy=in_background)
    except Exception as error:  # the others must hear of it
        failure = error

    def introduce() -> tuple[Path, bool, str, str]:
        if local is None:
            raise failure  # type: ignore[misc]
        return folder.resolve(), local.needs_others, job.machine(), uuid.uuid4().hex

    team = teams.assemble(needs_all=local is not None and local.needs_others)
    places, needs, machines, names = zip(*team.gather(introduce), strict=True)
    assert local is not None
    channel, folder = Channel(team, names[0], len(set(machines)) == 1), folder.absolute()
    is_apart = len(set(places)) > 1 and not any(needs) and barrier.executor.host_count == 1

    def write() -> None:
        with contextlib.closing(channel):
            if is_apart:
                channel.exchange(_Writing(local, folder, Channel(teams.Team())).run)
            else:
                _Writing(local, folder, channel).run()

    return write


class _Writing:
    """The phases of `dcp.save`, whose own exchanges need a process group. The first commits."""

    def __init__(self, local: _LocalState, folder: Path, channel: Channel) -> None:
        self._local, self._folder, self._channel, self._team = local, folder, channel, channel.team
        self._planner = _Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._lock = contextlib.ExitStack()
        #: Whether the first member may have committed the parts, which must then stay.
        self._may_be_committed = False

    def run(self) -> None:
        exchange, size = self._channel.exchange, self._team.size
        with self._lock:
            name, renamed = exchange(lambda: self._local.fingerprints(size), self._open_folder)
            self._parts = self._folder / name
            # Copying ahead is done with CUDA streams.
            self._writer = dcp.FileSystemWriter(self._parts, per_thread_copy_ahead=0)
            try:
                plan = exchange(lambda: self._plan(renamed), self._combine_plans)
                exchange(lambda: self._write(plan), self._commit)
            except BaseException:
                if not self._may_be_committed:
                    folders.remove(self._parts)
                raise

    def _open_folder(self, fingerprints: list[dict[str, _Fingerprint]]) -> list[Any]:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock.enter_context(folders.locked(self._folder, to_write=True))
        name = folders.name_for_parts(self._folder)
        if self._team != self._local.place and (self._folder / folders.METADATA).exists():
            _require_all_entries(self._folder, self._local)
        return [(name, renamed) for renamed in _own_names(fingerprints)]

    def _plan(self, renamed: Mapping[str, str]) -> tuple[Any, ...]:
        flat, paths, is_first = {}, {}, self._team.rank == 0
        for name, (path, node) in self._local.leaves.items():
            stored = node["name"] = renamed.get(name, name)
            flat[stored] = self._local.parts[name]
            paths[stored] = path if stored == name else (stored,)
        with self._plain_errors():
            self._planner.set_up_planner(flat, self._writer.storage_meta(), is_first)
            self._writer.set_up_storage_writer(is_first)
            plan = self._writer.prepare_local_plan(self._planner.create_local_plan())
        return plan, paths, self._local.pickled_outline()

    def _combine_plans(self, described: list[tuple[Any, ...]]) -> list[Any]:
        plans, paths, entries = zip(*described, strict=True)
        with self._plain_errors():
            combined, self._metadata = self._planner.create_global_plan([*plans])
        self._metadata.planner_data = {name: x for each in paths for name, x in each.items()}
        ranks = range(self._team.size) if self._team.size > 1 else [self._local.place.rank]
        reading.attach_outlines(self._metadata, entries, ranks)
        return self._writer.prepare_global_plan(combined)

    def _write(self, plan: Any) -> list[Any]:
        with self._plain_errors():
            written = self._writer.write_data(self._planner.finish_plan(plan), self._planner).wait()
        self._may_be_committed = self._team.rank > 0
        return written

    def _commit(self, written: list[Any]) -> list[None]:
        with self._plain_errors():
            self._writer.finish(self._metadata, written)
            self._may_be_committed = True
            folders.commit(self._parts, self._metadata)
        return [None] * len(written)

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # `torch.save` hides a full disk behind an error of its own
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise LazyTPUError(f"cannot save a checkpoint in {self._folder}: {cause}") from error


class _Planner(dcp.DefaultSavePlanner):
    def transform_object(self, write_item: Any, object: Any) -> Any:
        return io.BytesIO(object) if isinstance(object, bytes) else object


def _require_all_entries(folder: Path, local: _LocalState) -> None:
    """A rank that saves alone may only be late or early, and hold one stage of a pipeline."""
    if lost := reading.Reader(folder).names_of_others(local.place.rank) - local.parts.keys():
        raise LazyTPUError(
            f"this rank is saving alone, and would drop {min(lost)!r}, which another rank has "
            f"saved in {folder}. Call save_checkpoint in every rank, after dist.barrier()."
        )


def _own_names(fingerprints: Sequence[Mapping[str, _Fingerprint]]) -> list[dict[str, str]]:
    """Each rank's. A value unlike the first rank's is named after the first that has it."""

    @functools.cache
    def together(name: str, holders: tuple[int, ...]) -> Hashable:
        return frozenset(fingerprints[x][name].digest for x in holders if name in fingerprints[x])

    renamed: list[dict[str, str]] = [{} for _ in fingerprints]
    first_holders: dict[str, dict[Hashable, int]] = {}
    for rank, own in enumerate(fingerprints):
        for name, fingerprint in own.items():
            firsts = first_holders.setdefault(name, {})
            first = firsts.setdefault(together(name, fingerprint.holders or (rank,)), rank)
            if first != next(iter(firsts.values())):
                renamed[rank][name] = f"{name}{reading.OF_RANK}{first}"
    return renamed


def _holders(value: Any) -> tuple[int, ...]:
    """The ranks that a tensor is split among, if it is."""
    if not isinstance(value, DTensor) or all(x.is_replicate() for x in value.placements):
        return ()
    return tuple(sorted(value.device_mesh.mesh.flatten().tolist()))
