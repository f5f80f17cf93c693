"""Why calls of `jit` functions were not replayed, for the diagnostics to explain."""

from collections.abc import Hashable
from dataclasses import dataclass

from lazytpu.ir import locations
from lazytpu.ir.source import RawSource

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
    is_kept: bool = True
    """False once the counters have been reset."""


runs: dict[Hashable, Runs] = {}


def note_run(reason: str, advice: str, site: RawSource | None, seconds: float) -> Runs:
    key = locations.users_key_of(site), reason.partition(" changed from ")[0]
    if key not in runs and len(runs) >= MOST_REASONS:
        key, site, reason, advice = None, None, "other causes", ""  # type: ignore[assignment]
    tally = runs.setdefault(key, Runs(site))
    tally.reason, tally.advice = reason, advice
    tally.count += 1
    tally.seconds += seconds
    return tally


def reset() -> None:
    for tally in runs.values():
        tally.is_kept = False
    runs.clear()
