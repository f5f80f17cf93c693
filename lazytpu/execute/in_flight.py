"""The steps that the device has not been seen to finish, and the errors that they bring back."""

import atexit
import contextlib
import sys
from collections import deque

import numpy as np

from lazytpu.diagnostics.journal import Launch
from lazytpu.errors import ExecutionError
from lazytpu.ir.source import describe
from lazytpu.runtime import buffers, client

#: Enough to record one step while another runs. More would only hold more memory.
MOST_IN_FLIGHT = 2

_steps: deque[tuple[buffers.Buffer, Launch]] = deque()


def add(status: buffers.Buffer, launch: Launch) -> None:
    if not (_steps and _steps[-1][1] is launch):
        _steps.append((status, launch))


def latest() -> buffers.Buffer | None:
    """What is ready once all the steps so far are done, if any may still be running."""
    return _steps[-1][0] if _steps and not _steps[-1][0].is_ready() else None


def finish_old() -> None:
    """Looks at the steps that are done, and waits only if too many are not."""
    while _steps and (len(_steps) > MOST_IN_FLIGHT or _steps[0][0].is_ready()):
        _finish_oldest()


def wait() -> None:
    """Until the device is idle. Any errors stay to be raised later."""
    with contextlib.suppress(RuntimeError):
        for status, _ in _steps:
            buffers.wait(status)


def finish_all() -> None:
    while _steps:
        _finish_oldest()


def _finish_oldest() -> None:
    status, launch = _steps[0]
    try:
        buffers.wait(status)
    except RuntimeError as error:
        _steps.clear()  # the later steps took this one's results, and fail with it
        suspect = launch.graph().largest()
        raise ExecutionError(
            f"the step launched at {describe(launch.site)} failed on the device: {error}\n"
            f"Its largest op is {suspect.op!r}, at {describe(suspect.source)}."
        ) from None
    failures = _failed_checks(status, launch)
    del _steps[0]  # not a call, after which Ctrl-C could strike and the error be lost
    if failures:
        raise failures.pop()


def _failed_checks(status: buffers.Buffer, launch: Launch) -> list[Exception]:
    """The first, if there is one."""
    checks = launch.interface.checks
    report = np.asarray(status).tolist() if checks else []
    for check, failed, value in zip(checks, report[::2], report[1::2], strict=True):
        if failed:
            place = describe(launch.recording.sources[check.node])
            message = check.message.replace("{}", str(value))
            return [check.error(f"{message}\nThe error is in {check.op_name}, at {place}.")]
    return []


@atexit.register
def _report_unseen_errors() -> None:
    while _steps and not client.in_bad_fork():
        try:
            _finish_oldest()
        except Exception as error:
            print(f"lazytpu: a step failed after the last host read: {error}", file=sys.stderr)
