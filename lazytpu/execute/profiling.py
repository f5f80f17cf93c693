"""Runs XLA's profiler from the first launch under `torch.profiler`, and labels each launch."""

import time
from typing import NamedTuple

import torch

from lazytpu.diagnostics import journal
from lazytpu.errors import LazyTPUWarning
from lazytpu.execute.program import Program
from lazytpu.pieces.plans import Piece, Plan
from lazytpu.runtime import profiler
from lazytpu.tape.step import Step
from lazytpu.tape.tape import state

_torch_profiler = torch.autograd.profiler


class Label(NamedTuple):
    launch: journal.Launch
    """That of the whole step, if the program is one of its pieces."""
    program: Program
    cut: tuple[Plan, Piece] | None
    is_continued: bool
    """Whether it is a later stage of a step that ranks run."""


def label_next(
    step: Step, launch: journal.Launch, program: Program, cut: tuple[Plan, Piece] | None = None
) -> None:
    """Call it before a launch."""
    if _torch_profiler._is_profiler_enabled:
        if profiler.session is None and _is_recording():
            profiler.use(profiler.Session())
        if profiler.session is not None:
            profiler.session.label = Label(launch, program, cut, step.is_continued)
    elif profiler.session is not None:  # its `with` had bound `__exit__` before that was patched
        stop()


def _is_recording() -> bool:
    """On this thread. `emit_nvtx` and `emit_itt` only mark ranges for other tools."""
    return torch._C._autograd._profiler_type().name == "KINETO"


def stop() -> tuple[profiler.Session, int] | None:
    """Gives the session, and when the device finished by `perf_counter_ns`, less the start-up."""
    if (session := profiler.session) is None:
        return None
    with state.lock:  # another thread may be launching
        profiler.use(None)
    session.wait()
    end = time.perf_counter_ns() - session.startup
    try:
        session.stop()
    except RuntimeError as error:
        journal.warn(f"this profile lacks the device's time: {error}", LazyTPUWarning)
        return None
    return session, end
