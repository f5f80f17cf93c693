"""The barrier: launches all pending work as one program, and binds storages to its results."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from lazytpu import interrupts
from lazytpu.frontend import agreement, in_flight, journal, mesh_launch, placed, programs, recovery
from lazytpu.frontend.storage import Storage
from lazytpu.frontend.tape import Tape, UntraceableError, state
from lazytpu.frontend.untraced import untraced
from lazytpu.lowering.partitioning import MeshConflictError, SeveralMeshesError
from lazytpu.lowering.program import LoweringError
from lazytpu.runtime import buffers, executables

_barriers = 0


@untraced
def mark_step(wait: bool = False) -> None:
    """Compiles and launches all pending work as one program.

    It returns while the device runs, unless `wait` is true. An error that depends on values, such
    as an index out of range, is raised by the first barrier or host read that finds it.
    """
    global _barriers
    with state.lock:
        _barriers += 1
        flush(journal.BARRIER)
        if wait:
            in_flight.finish_all()


def barriers() -> int:
    """How often `mark_step` has been called."""
    return _barriers


def is_pending(storage: Storage) -> bool:
    return storage.epoch is state.tape.epoch and storage.value != storage.input


def pending_storages(tape: Tape) -> list[Storage]:
    return [storage for storage in tape.live_storages() if storage.value != storage.input]


def flush(cause: str, reading: Sequence[Storage] = ()) -> dict[Storage, Any]:
    """The one path by which work runs. Call it with the lock held.

    `reading` has the pending storages whose values are wanted. If other hosts are not reading
    them, all work stays pending, and their buffers are returned.
    """
    tape = state.tape
    if tape.tracing:
        raise UntraceableError("it has a barrier")
    failure = None
    while state.tape is tape:
        pending = pending_storages(tape)
        if placed.modes.sharded:
            placed.restore_marked_layouts(tape, pending)
        demand = programs.Demand.of(tape, pending)
        wanted = tuple([storage.value for storage in reading if is_pending(storage)])
        try:
            try:
                _launch(tape, pending, demand, cause, _close, wanted)
            except SeveralMeshesError as part:
                pending = [pending[position] for position in part.positions]
                demand = _demand_for_part(tape, pending, part.values)
                _launch(tape, pending, demand, cause, functools.partial(_drop_checks, demand))
        except agreement.RetryError:
            if reading and not any(map(is_pending, reading)):
                return {}
        except agreement.LoneReadError as request:
            results = mesh_launch.peek(tape, request.values)
            if request.values == wanted:
                return dict(zip(filter(is_pending, reading), results, strict=True))
        except (executables.RefusedError, LoweringError, MeshConflictError) as refusal:
            error = recovery.drop_failed_work(tape, demand, refusal)
            failure = failure or error
    if failure is not None:
        raise failure
    in_flight.finish_old()
    return {}


def _launch_own_work(tape: Tape, cause: str) -> bool:
    """Runs what depends on no split tensor, and says whether there was any such work."""
    own = placed.unsplit_values(tape)
    storages = [
        storage
        for storage in pending_storages(tape)
        if storage.value in own and not ((mark := placed.mark_of(storage)) and mark.is_split)
    ]
    demand = _demand_for_part(tape, storages, own)
    _launch(tape, storages, demand, cause, functools.partial(_drop_checks, demand))
    return bool(storages or demand.checks)


def _demand_for_part(tape: Tape, storages: list[Storage], values: set[int]) -> programs.Demand:
    """It donates nothing, because the rest of the work may read the same inputs."""
    checks = tuple(value for value in tape.checks if value in values)
    demand = programs.Demand.of(tape, storages)
    return dataclasses.replace(demand, donors=(None,) * len(storages), checks=checks)


def _drop_checks(done: programs.Demand, tape: Tape) -> None:
    tape.checks = [value for value in tape.checks if value not in done.checks]


def _launch(
    tape: Tape,
    pending: list[Storage],
    demand: programs.Demand,
    cause: str,
    finish: Callable[[Tape], None],
    reading: Sequence[int] = (),
) -> None:
    if not demand.outputs and not demand.checks:
        finish(tape)
        return
    start = time.perf_counter()
    variant, positions = programs.find(tape, demand)
    program, plan = variant.program, variant.program.partitioning
    if placed.modes.rehearsal:
        launch = journal.Launch.of(tape, variant, pending, cause)
        specs = placed.modes.rehearsal.compile(tape, launch)
        _bind(pending, positions, mesh_launch.phantom_results(variant, specs), plan is not None)
        finish(tape)
        journal.launched(launch)
        return
    on_mesh = None if plan is None else mesh_launch.MeshRun(tape, variant, plan)
    executable, was_loaded = programs.executable_of(tape, variant)
    if on_mesh is None:
        if not variant.wrappers:
            variant.prepare_results()
        inputs = tape.inputs
        arguments = [inputs[value] for value in program.inputs]
        arguments += [buffers.put(pack.evaluate(tape.numbers)) for pack in program.packs]
    else:
        own_work = functools.partial(_launch_own_work, tape, cause)
        arguments = on_mesh.arguments(executable, agreement.Errand(reading, own_work))
    seconds = time.perf_counter() - start
    launch = journal.Launch.of(tape, variant, pending, cause, not was_loaded, seconds)
    receipt: list[Any] = []

    def collect() -> None:
        """It can be called again if it is interrupted."""
        results = executables.results(receipt, variant.wrappers)
        _bind(
            pending,
            positions,
            on_mesh.outputs(results) if on_mesh else results,
            on_mesh is not None,
        )
        in_flight.add(results[-1], launch)
        finish(tape)

    with interrupts.deferred():
        try:
            executables.launch(executable, arguments, receipt)
            collect()
        except BaseException:
            if receipt:  # interrupted with the old buffers already donated
                collect()
            raise
    journal.launched(launch)


def _bind(
    pending: list[Storage], positions: Sequence[int], results: list[Any], on_mesh: bool
) -> None:
    for storage, position in zip(pending, positions, strict=True):
        storage.buffer = results[position]  # `settle`, inlined
        storage.epoch = storage.input = storage.history = None
    if on_mesh:
        for storage in pending:
            placed.mark(storage, storage.buffer.sharding)


def _close(tape: Tape) -> None:
    """What is still on the tape was only read, so it is among the owners of the inputs."""
    epoch = tape.epoch
    for owner in tape.owners.values():
        if (storage := owner()) is not None and storage.epoch is epoch:
            storage.epoch = storage.input = storage.history = None
    state.tape = Tape()
