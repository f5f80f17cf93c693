"""What the runtime has done so far, and how long it took."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

PHASES = ("recording", "lowering", "compiling", "executing", "upload", "download", "waiting")


@dataclass
class Metrics:
    """Counts since the start, or since `reset_metrics()`."""

    compiles: int = 0
    """Calls of the XLA compiler, with those in the background."""
    disk_hits: int = 0
    """Executables loaded from the disk cache."""
    cache_hits: int = 0
    """Steps whose executable was already in memory."""
    executions: int = 0
    host_reads: int = 0
    replays: int = 0
    """Calls of `jit` functions whose Python did not run."""
    fallbacks: dict[str, int] = field(default_factory=dict)
    """How often each op ran on the CPU."""
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    """Host time per phase. `compiling` is the wait for the compiler, and `executing` the launch.
    The device's own time shows as `waiting`."""
    bytes: dict[str, int] = field(default_factory=lambda: {"upload": 0, "download": 0})


class Clock:
    """Recording is timed per op, so its time is kept where it is cheapest to add to."""

    __slots__ = ("accounted", "recording")

    def __init__(self) -> None:
        self.recording = 0.0
        #: The time given to any phase so far. It keeps a nested phase from counting twice.
        self.accounted = 0.0


totals, clock = Metrics(), Clock()
#: For the counts that several threads add to at once.
lock = threading.Lock()
_thread = threading.local()


def metrics() -> Metrics:
    """A snapshot of the counters."""
    return dataclasses.replace(
        totals,
        fallbacks=dict(totals.fallbacks),
        seconds=totals.seconds | {"recording": clock.recording},
        bytes=dict(totals.bytes),
    )


def reset() -> None:
    vars(totals).update(vars(Metrics()))
    clock.recording = 0.0


def time_this_thread_apart() -> None:
    """For a thread that works beside the others, whose phases its own are then no part of."""
    _thread.clock = Clock()


def count_upload(nbytes: int) -> None:
    totals.bytes["upload"] += nbytes


def count_replay(start: float) -> None:
    """`start` is when it began, less all the time that had been given to phases by then."""
    spent = time.perf_counter() - clock.accounted - start
    clock.recording += spent
    clock.accounted += spent
    totals.replays += 1


@contextlib.contextmanager
def timed(phase: str) -> Iterator[None]:
    """Adds the block's time to a phase, and shows it as a range in `torch.profiler`."""
    own = getattr(_thread, "clock", clock)
    start = time.perf_counter() - own.accounted
    try:
        if torch.autograd._profiler_enabled():
            with torch.profiler.record_function(f"lazytpu::{phase}"):
                yield
        else:
            yield
    finally:
        spent = time.perf_counter() - own.accounted - start
        totals.seconds[phase] += spent
        own.accounted += spent
