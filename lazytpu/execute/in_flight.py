"""The steps that the device has not been seen to finish, and the errors that they bring back.

A step whose check fails makes no update from there on. Until the error is raised, nor does a later
step that depends on it. The device sees to both, and the host then undoes its own part.
"""

import contextlib
from collections import deque
from collections.abc import Hashable, Iterable, Sequence

from lazytpu import interrupts
from lazytpu.errors import ExecutionError
from lazytpu.execute import undoing
from lazytpu.execute.flights import Flight
from lazytpu.ir.source import describe
from lazytpu.runtime import buffers, executables, job, memory
from lazytpu.tape import listener
from lazytpu.tape.step import Step
from lazytpu.tape.tape import state

#: Enough to record one step while another runs. More would only hold more memory.
MOST_IN_FLIGHT = 2

_steps: deque[Flight] = deque()
#: The steps that have been seen to fail since an error was last raised.
_failed: list[Flight] = []
#: What they and the device have reported. The first is raised, and mentions the others.
_errors: list[Exception] = []


def add(flight: Flight) -> None:
    if not (_steps and _steps[-1].launch is flight.launch):
        _steps.append(flight)


def causes_of(step: Step, inputs: Iterable[int]) -> list[Flight]:
    """The gated steps whose failure must stop this one's updates, which depend on `inputs`."""
    earlier = [x for x in (*_failed, *_steps) if x.flag is not None or x.causes]
    if not earlier:
        return []
    read = set(map(id, map(step.owners.get, inputs)))
    transactions = (step.whole or step).transactions
    causes = [flight for flight in earlier if flight.affects(read, transactions)]
    if step.is_continued:
        causes.append(earlier[-1])
    gated = (cause for x in causes for cause in (x.causes if x.flag is None else [x]))
    return [*dict.fromkeys(gated)]


def inherited_failure(causes: Sequence[Flight], place: Hashable) -> buffers.Buffer | bool:
    """Whether any of them has failed, for a program on the devices that `place` stands for.

    The last one's flag stays on the device. A wait for an earlier one leaves the device busy.
    """
    last = causes[-1] if causes and causes[-1].place == place else None
    others = [x for x in causes if last is None or not (x is last or x in last.causes)]
    if any(flight.failed_at is not None for flight in others):
        return True
    return False if last is None else last.flag


def latest() -> buffers.Buffer | None:
    """What is ready once all the steps so far are done, if any may still be running."""
    listener.tell(listener.Event.UNREPEATABLE, "it asks how far the device has got")
    return _steps[-1].status if _steps and not _steps[-1].status.is_ready() else None


def look() -> None:
    """Takes note of the steps that are done, and raises nothing.

    The processes of a job do not look, so that all find a failure at the same barrier.
    """
    while _steps and job.current is None and _steps[0].status.is_ready():
        _finish_oldest()


def finish_old() -> None:
    """Looks at the steps that are done, and waits only if too many are not."""
    while len(_steps) > MOST_IN_FLIGHT:
        _finish_oldest()
    look()
    _raise_first_error()


def wait() -> None:
    """Until the device is idle. Any errors stay to be raised later."""
    with contextlib.suppress(RuntimeError):
        for flight in _steps:
            buffers.wait(flight.status)


def require_room(nbytes: int, subject: str = "the step") -> None:
    if memory.gauge.shortfall(nbytes):
        with state.lock:
            wait()  # steps that are running hold their temporaries
        if why := memory.gauge.shortfall(nbytes, subject):
            raise executables.NoRoomError(why)


def finish_all() -> None:
    while _steps:
        _finish_oldest()
    _raise_first_error()


def _finish_oldest() -> None:
    flight = _steps[0]
    try:
        buffers.wait(flight.status)
    except RuntimeError as error:
        suspect = flight.launch.function().largest()
        text = (
            f"the step launched at {describe(flight.launch.site)} failed on the device: {error}\n"
            f"Its largest op is {suspect.op!r}, at {describe(suspect.source)}."
        )
        with interrupts.deferred():
            _steps.clear()  # the later steps took this one's results, and fail with it
            _errors.append(ExecutionError(text))
        return
    if flight.has_passed():
        flight.causes = flight.transactions = ()  # a later flight may still refer to this one
        del _steps[0]
    else:
        _finish_failed()


def _finish_failed() -> None:
    """With all later steps too, since the host's part must be undone from the last one back."""
    wait()
    with interrupts.deferred():
        failed = [flight for flight in _steps if flight.failed_at is not None]
        _errors.extend(filter(None, (flight.error() for flight in _steps)))
        _failed.extend(failed)
        _steps.clear()
        undoing.undo(state.tape, _failed)


def _raise_first_error() -> None:
    if not _errors:
        return
    while _steps:
        _finish_oldest()
    with interrupts.deferred():
        undoing.undo(state.tape, _failed)
        undoing.zero_gradients(state.tape, _failed)
        for other in _errors[1:]:
            _errors[0].add_note(f"A later step failed too: {other}")
        del _errors[1:]
        if later := sum(flight.lost_updates for flight in _failed):
            _errors[0].add_note(
                f"{later} later step{'s' * (later > 1)} depended on this one, and made no update."
            )
        _failed.clear()
    raise _errors.pop()
