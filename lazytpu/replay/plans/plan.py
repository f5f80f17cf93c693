"""A trace, made ready to do a call's work without running the function."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier, in_flight
from lazytpu.ir import source
from lazytpu.record import rng
from lazytpu.replay.plans import formulas
from lazytpu.replay.plans.code import Registers, Statement
from lazytpu.replay.plans.kept_steps import KeptStep
from lazytpu.replay.plans.segments import Segment
from lazytpu.replay.plans.trace import Event, Kind, Trace
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape.tape import state

_SAMPLES_KEPT = 16
Undoings = list[tuple[int, Callable[[], Any]]]
"""Each with the number of events after which the function would have done what it takes back."""


class Replayed(NamedTuple):
    result: Any
    survivors: Sequence[Any] = ()
    """Hold them until the barrier, so that the step has the outputs that it had."""
    before_barrier: Callable[[], None] | None = None


class Plan:
    def __init__(self, trace: Trace, earlier: Sequence[formulas.Sample]) -> None:
        """`earlier` has the numbers of runs that differed in nothing else."""
        self.trace, self.samples = trace, [*earlier[-_SAMPLES_KEPT:], formulas.Sample.of(trace)]
        self._prologue = trace.prologue + formulas.solve(trace, self.samples)
        # Output waits for the last event at which a replay may have to be given up.
        end = max((i + 1 for i, x in enumerate(trace.events) if x.may_differ), default=0)
        self._events = sorted(trace.events[:end], key=lambda x: x.is_output) + trace.events[end:]
        self._tentative = sum(not x.is_output for x in trace.events[:end])
        self._releases = _releases(self._events)
        last_write = max((x.place for x in trace.prologue if x.undo), default=0)
        self._waits_early = any(x.alive is not None for x in trace.events[:last_write])
        self._last_segment = _last_segment(self._events[self._tentative :], trace)
        self._kept: KeptStep | None = None
        used = (x for event in (*self._prologue, *self._events) for x in event.registers())
        self.wanted = trace.guards.wanted = {*used, *trace.generators}

    def find(self, given: Sequence[Any]) -> Registers | None:
        found = self.trace.guards.check(given)
        return None if found is None else found + [None] * self.trace.size

    def prepare(self, registers: Registers) -> Undoings:
        """Does the prologue, and gives what takes it back. It raises if that leads elsewhere."""
        undoings: Undoings = []
        if self._waits_early:  # an earlier step's failure sets counts back, and must come first
            in_flight.wait()
            in_flight.look()
        try:
            for event in self._prologue:
                if event.undo:
                    undoings += [(event.place, each) for each in event.undoing(registers)]
                if not event.perform(registers):
                    raise NotReplayableError("")
        except Exception:  # the function then runs, and raises what it would at its own line
            undo(undoings)
            reason = f"it depends on {event.subject}, which changed"
            raise NotReplayableError(reason, "", event.site) from None
        return undoings

    def replay(self, registers: Registers, undoings: Undoings, ends_step: bool) -> Replayed:
        """Call it with the tape's lock held. If it raises `NotReplayableError`, nothing is done."""
        kept, last = None, self._last_segment if ends_step else None
        if self._tentative:
            generators = [registers[index] for index in self.trace.generators]
            undoings += [(-1, functools.partial(x.set_state, x.get_state())) for x in generators]
            undoings.append((-1, functools.partial(setattr, rng.stream, "draws", rng.stream.draws)))
        try:
            for i, event in enumerate(self._events):
                for index in self._releases.get(i, ()):
                    registers[index] = None
                if i < self._tentative:
                    undoings += [(-1, each) for each in event.undoing(registers)]
                if event is last and state.tape.touched:
                    last = None
                if event is last and self._kept and self._kept.begin(registers):
                    kept = self._kept
                elif not event.perform(registers):
                    raise self._divergence(i, event)
        except NotReplayableError:
            undo(undoings)
            raise
        except BaseException:  # the function would have stopped here, before some of its prologue
            undo([x for x in undoings if x[0] > i - isinstance(event, Segment)])
            raise
        finally:
            if kept is not None:
                kept.launch(registers)
        keep = None
        if last is not None and self._kept is None and not barrier.executor.shards:
            indices = {id(weakref.ref(registers[x])): x for x in last.order}
            keep = functools.partial(self._keep, last, indices)
        survivors = () if kept else [registers[index] for index in self.trace.survivors]
        return Replayed(registers[self.trace.result.index], survivors, keep)

    def _keep(self, segment: Segment, registers: dict[int, int]) -> None:
        with state.lock:
            self._kept = KeptStep.of(segment, registers)
            self._last_segment = segment if self._kept else None

    def _divergence(self, position: int, event: Event) -> Exception:
        if position < self._tentative:
            return NotReplayableError(Kind.VALUE.value, "", event.site)
        return LazyTPUError(
            f"lazytpu.jit cannot finish a replay: the call at {source.describe(event.site)} gave "
            "another result than it had before."
        )


def undo(undoings: Undoings) -> None:
    while undoings:
        undoings.pop()[1]()


def _last_segment(events: list[Event], trace: Trace) -> Segment | None:
    """If it is among these events and none after it needs it on the tape."""
    if not trace.segments or (last := trace.segments[-1]) not in events:
        return None
    later = events[events.index(last) + 1 :]
    return None if any(isinstance(x, Statement) and x.needs_tape for x in later) else last


def _releases(events: list[Event]) -> dict[int, list[int]]:
    """The registers to clear before each launch, where the function had let go of their objects."""
    launches = {i: x.alive for i, x in enumerate(events) if x.alive is not None}
    held = {x: i for i, event in enumerate(events) if launches for x in event.registers() if x < 0}
    releases = {}
    for launch, alive in launches.items():
        releases[launch] = [index for index, i in held.items() if i < launch and index not in alive]
        held = {index: i for index, i in held.items() if i >= launch or index in alive}
    return releases
