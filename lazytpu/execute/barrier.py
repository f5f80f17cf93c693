"""The barrier: takes the pending work from the tape, and hands it to the executor."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence

from lazytpu.diagnostics import journal
from lazytpu.errors import OutOfMemoryError
from lazytpu.execute import in_flight, preemption, recovery
from lazytpu.execute.executor import Executor, Peeked
from lazytpu.execute.meshes import OnMeshes
from lazytpu.execute.one_device import OneDevice
from lazytpu.runtime import memory
from lazytpu.tape import listener
from lazytpu.tape.step import Step
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import UntraceableError, state
from lazytpu.untraced import untraced

executor: Executor = OneDevice()
_barriers = 0
#: For each of the last few flushes, the length of its step, or 0 if it was not at a barrier.
_step_lengths = deque([0], maxlen=4)


@untraced
@listener.live(listener.Role.LAUNCH)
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
    preemption.note_barrier()


def barriers() -> int:
    """How often `mark_step` has been called."""
    return _barriers


def longest_recent_step() -> int:
    return max(_step_lengths)


def flush(cause: str, reading: Sequence[Storage] = ()) -> Peeked:
    """The one path by which work runs. Call it with the lock held.

    `reading` has the pending storages whose values are wanted. If other hosts are not reading
    them, all work stays pending, and their buffers are returned.
    """
    tape = state.tape
    if tape.tracing:
        raise UntraceableError("it has a barrier")
    if tape.entries:
        _step_lengths.append(len(tape.entries) if cause == journal.BARRIER else 0)
    failures: list[Exception] = []
    while state.tape is tape:  # again, after a step that could run only in part
        try:
            peeked = executor.run(tape.take(executor.shards), cause, reading)
        except recovery.REFUSALS as refusal:
            failures += filter(None, [_recover(refusal, cause, is_first=not failures)])
        else:
            if peeked is not None and not failures:
                return peeked
            if peeked is not None:
                break
    if failures:
        del tape, failures[1:]  # the traceback would keep the step's inputs alive
        memory.gauge.failures += isinstance(failures[0], OutOfMemoryError)
        raise failures.pop()
    in_flight.finish_old()
    return {}


def _recover(refusal: recovery.Refusal, cause: str, is_first: bool) -> Exception | None:
    """The error to raise, or `None` if the same work is worth another try."""
    if not recovery.is_out_of_memory(refusal):
        return recovery.drop_failed_work(state.tape, refusal, executor.target)
    if is_first and executor.is_alone and recovery.free_garbage():  # others have been told
        return None
    step = state.tape.take(executor.shards)
    return recovery.drop_step(step, refusal, executor.target, cause == journal.BARRIER)


def launch_beside_tape(step: Step) -> None:
    """For a step that has the tape's work and more. A launch begins a new tape."""
    with contextlib.suppress(*recovery.REFUSALS):
        executor.run_beside_tape(step)


def use(other: Executor) -> None:
    """Gives all later steps to another executor."""
    global executor
    executor = other


def use_meshes() -> None:
    """Call it before a tensor is sharded."""
    if not executor.shards:
        use(OnMeshes())


@contextlib.contextmanager
def using(other: Executor) -> Iterator[None]:
    """Runs what is pending, and gives the block's steps to another executor."""
    global executor
    with state.lock:
        flush(journal.BARRIER)
        in_flight.finish_all()
        outer, executor = executor, other
    try:
        yield
    finally:
        executor = outer
