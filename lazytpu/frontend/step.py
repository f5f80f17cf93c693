"""The barrier: launches all pending work as one program, and binds storages to its results."""

import time
from collections.abc import Sequence
from typing import Any

from lazytpu.frontend import in_flight, journal, programs, recovery
from lazytpu.frontend.storage import Storage
from lazytpu.frontend.tape import Tape, UntraceableError, state
from lazytpu.lowering.program import LoweringError
from lazytpu.runtime import buffers, executables

_barriers = 0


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


def flush(cause: str) -> None:
    """The one path by which work runs. Call it with the lock held."""
    tape = state.tape
    if tape.tracing:
        raise UntraceableError("it has a barrier")
    failure = None
    while state.tape is tape:
        pending = pending_storages(tape)
        demand = programs.Demand.of(tape, pending)
        try:
            _launch(tape, pending, demand, cause)
        except (executables.RefusedError, LoweringError) as refusal:
            error = recovery.drop_failed_work(tape, demand, refusal)
            failure = failure or error
    if failure is not None:
        raise failure
    in_flight.finish_old()


def _launch(tape: Tape, pending: list[Storage], demand: programs.Demand, cause: str) -> None:
    if not demand.outputs and not demand.checks:
        _close(tape)
        return
    start = time.perf_counter()
    variant, positions = programs.find(tape, demand)
    program = variant.program
    executable, was_loaded = executables.get(variant.key, program.text)
    inputs = tape.inputs
    arguments = [inputs[value] for value in program.inputs]
    arguments += [buffers.put(pack.evaluate(tape.numbers)) for pack in program.packs]
    launch = journal.Launch.of(tape, variant, cause, not was_loaded, time.perf_counter() - start)

    receipt: list[Any] = []
    try:
        executables.launch(executable, arguments, receipt)
        _bind(tape, pending, positions, receipt, launch)
    except BaseException:
        if receipt:  # interrupted with the old buffers already donated
            _bind(tape, pending, positions, receipt, launch)
        raise
    journal.launched(launch)


def _bind(
    tape: Tape,
    pending: list[Storage],
    positions: Sequence[int],
    receipt: list[Any],
    launch: journal.Launch,
) -> None:
    """It can be called again if it is interrupted."""
    results = executables.results(receipt)
    for storage, position in zip(pending, positions, strict=True):
        storage.settle(results[position])
    in_flight.add(results[-1], launch)
    _close(tape)


def _close(tape: Tape) -> None:
    for storage in tape.live_storages():
        storage.settle(storage.buffer)
    state.tape = Tape()
