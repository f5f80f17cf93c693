"""A bounded memory of launches, host reads and fallbacks, for the diagnostics to explain."""

from __future__ import annotations

import warnings
from collections import deque
from dataclasses import dataclass

from lazytpu.frontend.programs import Variant
from lazytpu.frontend.tape import Tape
from lazytpu.ir import Graph, Recording, Source, source
from lazytpu.ir.source import RawSource

BARRIER, HOST_READ, NO_BARRIER = "mark_step()", "a host read", "a missing mark_step()"


@dataclass(frozen=True)
class Launch:
    """One run of a program. It holds no device memory."""

    recording: Recording
    variant: Variant
    cause: str
    site: RawSource | None
    is_new: bool
    """Whether its executable had to be compiled or loaded."""
    seconds: float
    """The time it took to get the executable."""

    @classmethod
    def of(cls, tape: Tape, variant: Variant, cause: str, is_new: bool, seconds: float) -> Launch:
        return cls(tape.recording(), variant, cause, source.here(), is_new, seconds)

    def graph(self) -> Graph:
        return self.recording.graph(self.variant.demand.outputs, self.variant.demand.checks)


last_launch: deque[Launch] = deque(maxlen=1)
new_programs: deque[Launch] = deque(maxlen=32)
host_reads: deque[tuple[RawSource | None, bool, float]] = deque(maxlen=1024)
fallbacks: deque[tuple[RawSource | None, str, str, float]] = deque(maxlen=1024)


def launched(launch: Launch) -> None:
    last_launch.append(launch)
    if launch.is_new:
        new_programs.append(launch)


def host_read(flushed: bool, seconds: float) -> None:
    host_reads.append((source.here(), flushed, seconds))


def fallback(name: str, reason: str, seconds: float) -> None:
    fallbacks.append((source.here(), name, reason, seconds))


def warn(message: str, category: type[Warning]) -> None:
    """Warns at the user's line."""
    raw = source.here()
    if raw is None:
        warnings.warn(message, category, stacklevel=2)
    else:
        line = Source.resolve(raw).line
        warnings.warn_explicit(message, category, line.file, line.number)
