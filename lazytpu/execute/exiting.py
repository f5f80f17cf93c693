"""Makes a process fail if a check fails after its last host read, as it would have in eager."""

import atexit
import builtins
import contextlib
import multiprocessing
import os
import sys
import threading
import traceback
from typing import Any

from lazytpu.diagnostics import journal
from lazytpu.execute import barrier, in_flight, preemption, recovery
from lazytpu.ir.collectives import COLLECTIVE
from lazytpu.runtime import client, compiling, shutdown
from lazytpu.tape.tape import state

#: The checks that were pending when this process was forked. They are its parent's to report.
_inherited: list[int] = []


def _note_fork() -> None:
    _inherited[:] = state.tape.checks


def _end_if_last_thread() -> None:
    """Another thread may yet read the error, and catch it."""
    if all(each.daemon or each is threading.current_thread() for each in threading.enumerate()):
        _end()


def _end() -> None:
    try:
        preemption.end()
        _report()
    finally:
        compiling.abandon()


def _report() -> None:
    if client.in_bad_fork() or not (client.started() or state.tape.checks != _inherited):
        return
    is_interactive = hasattr(sys, "ps1") or hasattr(builtins, "get_ipython")
    is_child = multiprocessing.parent_process() is not None  # it may have inherited these
    is_going_well = is_child or not (is_interactive or hasattr(sys, "last_value"))
    try:
        with state.lock:
            in_flight.finish_all()
            if is_going_well:
                _run_pending_checks()
    except Exception as error:
        if is_going_well:
            sys.last_value = error  # as Python does; a rank then tells the others that it failed
            shutdown.set_status(1)
        text = "".join(traceback.format_exception_only(error))
        print(f"lazytpu: a step failed after the last host read:\n{text}", end="", file=sys.stderr)


def _run_pending_checks() -> None:
    """Only what they depend on, and only if that needs no other process."""
    tape: Any = state.tape
    is_shared = any(tape.entries[value][0].target == COLLECTIVE for value in tape.checks)
    if is_shared or client.host_count() > 1:
        return
    with contextlib.suppress(*recovery.REFUSALS), journal.paused():
        while checks := tape.checks:
            step = tape.step_for([], checks, barrier.executor.shards)
            barrier.executor.run(step.part((), checks), journal.HOST_READ)
    in_flight.finish_all()


os.register_at_fork(after_in_child=_note_fork)
atexit.register(_end)
# Threading's handlers come before those of `atexit`, which may save a checkpoint, and are the only
# ones that every child of multiprocessing runs.
with contextlib.suppress(RuntimeError):  # they have already run
    threading._register_atexit(_end_if_last_thread)  # type: ignore[attr-defined]
