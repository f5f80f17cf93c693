"""A bounded memory of compiles, host reads and fallbacks, for the diagnostics to explain."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazytpu import counters, settings
from lazytpu.diagnostics import replays
from lazytpu.diagnostics.printing import op_name
from lazytpu.diagnostics.recompiles import advice, comparing, outlines
from lazytpu.diagnostics.recompiles.causes import Change
from lazytpu.errors import PerformanceWarning
from lazytpu.ir import Function, Recording, Source, locations, source
from lazytpu.ir.sharding import Sharding
from lazytpu.ir.source import RawSource
from lazytpu.lowering.program import Interface
from lazytpu.memory.planning import Plan
from lazytpu.padding.notes import PaddedValue, PaddingNote
from lazytpu.runtime import client
from lazytpu.runtime.code import Code
from lazytpu.tape import precision
from lazytpu.tape.step import OutputSpec
from lazytpu.tape.storage import Storage

BARRIER, HOST_READ, NO_BARRIER = "mark_step()", "a host read", "a missing mark_step()"
OTHER_RANK = "a wait for other ranks"
COMPILE, RECOMPILE, READ, FALLBACK = "compile", "recompile", "host read", "fallback"
PADDED, UNSCANNED, CUT = "padded step", "plain loop", "cut step"
REFUSED_KERNEL, PLAIN_REGION = "refused kernel", "plain region"
PROMOTED, FITTED = "promoted", "fitted step"

#: One cause that has cost this many compiles is a loop, and not a warm-up or a last short batch.
RECOMPILES_TO_WARN = 5
MOST_TALLIES = 256
_CHANGES_KEPT = 3


class Pieces(NamedTuple):
    """Of a step that was cut."""

    patterns: Sequence[tuple[int, int, RawSource | None]]
    """For each distinct piece: how often it ran, its ops, and the line of its first op."""
    outlook: str
    """What becomes of the step if it comes again."""


@dataclass(frozen=True)
class Launch:
    """One run of a program. It holds no device memory."""

    recording: Recording
    out_spec: OutputSpec
    interface: Interface
    code: Code | None
    """`None` for a step that ran in pieces."""
    shardings: Sequence[Sharding]
    """Those of the outputs, on a mesh."""
    cause: str
    site: RawSource | None
    is_new: bool
    """Whether its executable had to be compiled or loaded."""
    seconds: float
    """The time it took to get the executable."""
    owners: Mapping[int, weakref.ref[Storage]]
    written: Sequence[weakref.ref[Storage]]
    note: PaddingNote | None
    pieces: Pieces | None = None
    savings: Plan | None = None
    """For a step that has been made to fit in memory."""

    def function(self) -> Function:
        return self.recording.function(self.out_spec.outputs, self.out_spec.checks)

    @property
    def padded_values(self) -> list[PaddedValue]:
        return list(self.note.values) if self.note else []

    @functools.cached_property
    def outline(self) -> outlines.Outline:
        return outlines.Outline(self.recording, self.out_spec, self.interface, self.code, self.site)


@dataclass
class Tally:
    """All the events of one kind and cause that one call in the user's code led to."""

    kind: str
    site: RawSource | None
    detail: str = ""
    """An op's name for a fallback, what launched a compile, or a kind of change."""
    library: str | None = None
    """The installed package that they happened in."""
    loop: advice.Loop | None = None
    inner_sites: dict[Hashable, RawSource] = field(default_factory=dict)
    """The places in that package."""
    reason: str = ""
    count: int = 0
    launches: int = 0
    """How many of the reads had to launch pending work."""
    seconds: float = 0.0
    changes: list[list[Change]] = field(default_factory=list)
    """The causes of the first recompile and of the latest few."""
    padding: PaddingNote | None = None
    """That of the latest padded step."""
    waste: float = 0.0
    """The sum, over padded steps, of the share of work that was done on padding."""
    pieces: Pieces | None = None
    """Those of the latest step that was cut."""
    savings: Plan | None = None
    """Those of the latest step that was made to fit."""
    unpadded: int = 0
    """The latest recompiles in a row that were for a new size, and were not padded."""

    def advice_on_recompiles(self) -> str:
        kind = "shape" if self.unpadded >= RECOMPILES_TO_WARN else self.detail
        return advice.for_recompiles(kind, self.count, self.library, self.loop)


#: The latest launches. A step may have several, and each may be what the next compile resembles.
last_launch: deque[Launch] = deque(maxlen=4)
new_programs: deque[Launch] = deque(maxlen=32)
tallies: dict[Hashable, Tally] = {}
#: The optimizers that have stepped, by which their state is named.
optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
_warned: set[Hashable] = set()
_SIX_PASSES = "six passes"
_SHARED_IN_PIECES = ("loop", "branch", "wiring", "outputs", "evicted")


def reset_metrics() -> None:
    """Sets the counters to zero. Compiled programs stay cached."""
    counters.reset()
    replays.reset()
    tallies.clear()
    _warned.clear()


class _Latest:
    paused = False
    #: The last read: when it ended, its tally, whether it launched, and the time it was given.
    read: tuple[float, Tally, bool, float] | None = None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For launches and reads that are the diagnostics' own doing."""
    before, _Latest.paused = _Latest.paused, True
    try:
        yield
    finally:
        _Latest.paused = before


def _tally(
    kind: str, site: RawSource | None, detail: str, seconds: float, loop: advice.Loop | None = None
) -> Tally:
    library = source.library_of(site)
    key = (kind, locations.users_key_of(site), library, loop, detail)
    tally = tallies.get(key)
    if tally is None:
        if len(tallies) >= MOST_TALLIES:
            del tallies[min(tallies, key=lambda key: tallies[key].seconds)]
        tally = tallies[key] = Tally(kind, site, detail, library, loop)
    if site and library:
        tally.inner_sites[locations.key_of(site)] = site
    tally.count += 1
    tally.seconds += seconds
    return tally


def launched(launch: Launch) -> None:
    if launch.note and launch.note.values and not _Latest.paused:
        padded = _tally(PADDED, launch.site, "", 0.0)
        padded.padding, padded.waste = launch.note, padded.waste + launch.note.waste
    if launch.pieces and not _Latest.paused:
        _tally(CUT, launch.site, "", 0.0).pieces = launch.pieces
    if launch.savings and not _Latest.paused:
        _tally(FITTED, launch.site, "", 0.0).savings = launch.savings
    if not launch.is_new or _Latest.paused:
        last_launch.append(launch)
        return
    changes = _in_view_of_padding(_causes(launch), launch)
    last_launch.append(launch)
    new_programs.append(launch)
    _warn_of_six_passes(launch)
    if not changes:
        launcher = source.library_of(launch.site) or launch.cause
        _tally(COMPILE, launch.site, launcher, launch.seconds)
        return
    cause, loop = changes[0], advice.running_loop()
    site = cause.source or launch.site
    family = advice.family(cause.kind, source.library_of(site), loop)
    tally = _tally(RECOMPILE, site, family, launch.seconds, loop)
    keeps_growing = tally.changes and cause.kind == tally.changes[-1][0].kind == "growth"
    tally.detail = "growth" if keeps_growing else family
    is_unpadded = family == "new size" and not launch.padded_values
    tally.unpadded = (tally.unpadded + 1) * is_unpadded
    tally.changes = [*tally.changes[:1], *tally.changes[1:][2 - _CHANGES_KEPT :], changes]
    if tally.count >= RECOMPILES_TO_WARN and tally.advice_on_recompiles():
        _warn_of_recompiles(launch, tally)


def promoted(seconds: float) -> None:
    """For a step that has run in pieces so far, and has waited this long for its own program."""
    _tally(COMPILE, source.here(), PROMOTED, seconds)


def _causes(launch: Launch) -> list[Change]:
    """Nothing, if the launch is not another version of an earlier one."""
    try:
        earlier = {other.outline: other for other in (*new_programs, *last_launch)}
        old = outlines.nearest(launch.outline, list(earlier))
        if old is None:
            return []
        is_same_step = (old.recording.entries, old.out_spec) == (
            launch.recording.entries,
            launch.out_spec,
        )
        if is_same_step and earlier[old].padded_values != launch.padded_values:
            return [Change("new size", "a shape that had been padded got its own program", None)]
        first, *rest = comparing.between(old, launch.outline)
        if first.kind in _SHARED_IN_PIECES and launch.pieces:
            first = dataclasses.replace(first, kind="new piece")
            first = first if not is_same_step else Change("new piece", "a piece differed", None)
        return [first, *rest]
    except Exception as error:  # the step has been launched, and must not fail for this
        return [Change("unknown", f"the graphs could not be compared: {error!r}", None)]


def _obstacle_text(note: PaddingNote, recording: Recording) -> str:
    node = next((x for x in recording.nodes() if x.value == note.obstacle_at), None)
    if node is None:
        return f"it cannot be padded: {note.obstacle}"
    where = f" at {locations.quoted(node.source)}" if node.source else ""
    return f"it cannot be padded because of {op_name(node.op)}{where}: {note.obstacle}"


def _in_view_of_padding(changes: list[Change], launch: Launch) -> list[Change]:
    """A new size is a fault only where padding cannot take it."""
    note = launch.note or PaddingNote()
    is_resized = bool(changes) and changes[0].kind in ("shape", "growth")
    if note.values and (is_resized or not changes or changes[0].kind in ("evicted", "new size")):
        site = changes[0].source if changes else None
        return [Change("new size", f"it was compiled for {note.sizes_text()}", site)]
    if not is_resized:
        return changes
    if not settings.pads():
        return [*changes, Change("shape", "LAZYTPU_PADDING is off", None)]
    if note.obstacle:
        return [*changes, Change("shape", _obstacle_text(note, launch.recording), None)]
    if launch.note is None:  # it has other ops too, as a Python loop over time has
        changes.sort(key=lambda change: change.kind not in ("loop", "branch"))
    if changes[0].kind in ("loop", "branch"):
        return changes
    return [dataclasses.replace(changes[0], kind="new size"), *changes[1:]]


def _warn_of_recompiles(launch: Launch, tally: Tally) -> None:
    # Once for a function, since one cause can recompile each of a loop's several launches.
    function = launch.site and (launch.site[0].co_filename, launch.site[0].co_firstlineno)
    if function not in _warned:
        _warned.add(function)
        first, *rest = tally.changes[-1]
        causes = "; ".join(map(str, [first, *(x for x in rest if x.source is None)]))
        warn(
            f"this loop keeps recompiling ({tally.count} times so far): {causes}. "
            f"{tally.advice_on_recompiles()} lazytpu.explain() tells more.",
            PerformanceWarning,
        )


def _warn_of_six_passes(launch: Launch) -> None:
    """Once, when full precision is most of the work of a TPU's matrix units."""
    if _SIX_PASSES in _warned or launch.code is None or client.get().platform != "tpu":
        return
    flops = Counter(dict(launch.code.product_flops))
    if 6 * flops[6] > flops[1] + 3 * flops[3] and precision.current("matmul") == "highest":
        _warned.add(_SIX_PASSES)
        warn(
            "float32 matrix products and convolutions run at full precision, which takes six "
            f"bfloat16 passes on a TPU. {precision.ADVICE}",
            PerformanceWarning,
        )


def host_read(flushed: bool, seconds: float) -> None:
    if _Latest.paused:
        return
    if flushed and last_launch and last_launch[-1].is_new:
        seconds = max(0.0, seconds - last_launch[-1].seconds)  # the compile has its own tally
    tally = _tally(READ, source.here(), "", seconds, advice.reading_loop())
    tally.launches += flushed
    _Latest.read = (time.perf_counter(), tally, flushed, seconds)


def fallback(name: str, reason: str, seconds: float) -> None:
    if _Latest.read is not None and _Latest.read[0] >= time.perf_counter() - seconds:
        # The read of its operands is part of the fallback.
        _, read, flushed, spent = _Latest.read
        read.count, read.launches = read.count - 1, read.launches - flushed
        read.seconds -= spent
        if flushed and last_launch and last_launch[-1].is_new:
            seconds = max(0.0, seconds - last_launch[-1].seconds)
    _Latest.read = None
    _tally(FALLBACK, source.here(), name, seconds).reason = reason


def unscanned(site: RawSource | None, reason: str, is_costly: bool) -> None:
    """For a call of `scan_layers` that has left layers out of its loops."""
    _tally(UNSCANNED, site, "costly" * is_costly, 0.0).reason = reason


def plain_region(reason: str) -> None:
    """For a region of `torch.compile` that AOTAutograd cannot take."""
    _tally(PLAIN_REGION, source.here(), "", 0.0).reason = reason


def kernel_refused(kernel: str, reason: str) -> None:
    _tally(REFUSED_KERNEL, source.here(), kernel, 0.0).reason = reason


def kernel_taken_back(kernel: str) -> None:
    """For one that turned out not to be what the compiler refused."""
    for tally in tallies.values():
        if (tally.kind, tally.detail) == (REFUSED_KERNEL, kernel):
            tally.count = 0


def warn(message: str, category: type[Warning]) -> None:
    """Warns at the user's line."""
    raw = source.here()
    if raw is None:
        warnings.warn(message, category, stacklevel=2)
    else:
        line = Source.resolve(raw).line
        file = locations.cell_name(line.file) or line.file
        warnings.warn_explicit(message, category, file, line.number)
