"""Why calls of `jit` functions were not replayed, for the diagnostics to explain."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from lazytpu.ir import locations
from lazytpu.ir.source import RawSource
from lazytpu.tape.tape import state

WARM_UP = "it ran to be recorded, and to show that it repeats"
AUDIT = "it ran to check that its replays are still right"

MOST_REASONS = 64
#: A cause that has cost this many runs is in the loop, and not a change from one phase to the next.
RUNS_TO_ADVISE = 5


@dataclass
class Runs:
    """All the calls that one cause, at one line, kept from being replayed."""

    site: RawSource | None
    reason: str = ""
    advice: str = ""
    count: int = 0
    seconds: float = 0.0


runs: dict[Hashable, Runs] = {}


class Cause(Protocol):
    reason: str
    advice: str
    site: RawSource | None


def note_run(cause: Cause, seconds: float) -> None:
    reason, advice, site = cause.reason, cause.advice, cause.site
    key: Hashable = locations.users_key_of(site), reason.partition(" changed from ")[0]
    with state.lock:
        if key not in runs and len(runs) >= MOST_REASONS:
            key, site, reason, advice = None, None, "other causes", ""
        tally = runs.get(key) or runs.setdefault(key, Runs(site))
        tally.reason, tally.advice = reason, advice
        tally.count += 1
        tally.seconds += seconds


def reset() -> None:
    runs.clear()
