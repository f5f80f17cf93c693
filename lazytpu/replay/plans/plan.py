"""A trace, made ready to do a call's work without running the function."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from lazytpu.errors import LazyTPUError
from lazytpu.execute import in_flight
from lazytpu.ir import source
from lazytpu.record import rng
from lazytpu.replay.plans import formulas, kept_steps
from lazytpu.replay.plans.code import Registers
from lazytpu.replay.plans.segments import Segment
from lazytpu.replay.plans.trace import Event, Kind, Trace
from lazytpu.replay.refusal import NotReplayableError

_SAMPLES_KEPT = 16
Undoings = list[tuple[int, Callable[[], Any]]]
"""Each with the number of events after which the function would have done what it undoes."""
Replayed = tuple[Any, Sequence[Any]]
"""A result, and storages to hold until the barrier, so that the step has the outputs it had."""


class Plan:
    #: Whether it may be replayed, and whether it was made because another plan's guards failed.
    is_confirmed = is_variant = False
    replays = failures = audit_at = 0

    def __init__(self, key: Hashable, trace: Trace, earlier: Sequence[formulas.Sample]) -> None:
        """`earlier` has the numbers of runs that differed in nothing else."""
        self.key, self.trace, events = key, trace, trace.events
        self.samples = [*earlier[-_SAMPLES_KEPT:], formulas.sample_of(trace)]
        self._prologue = trace.prologue + formulas.solve(trace, self.samples)
        # Output waits for the last event at which a replay may have to be abandoned.
        end = max((i + 1 for i, x in enumerate(events) if x.may_differ), default=0)
        self._events = sorted(events[:end], key=lambda x: x.is_output) + events[end:]
        self._tentative = sum(not x.is_output for x in events[:end])
        self._releases = _releases(self._events)
        last_write = max((x.place for x in trace.prologue if x.undo), default=0)
        self._waits_early = any(x.alive is not None for x in events[:last_write])
        #: The last event that needs the tape. If it is a segment, that can stay off the tape.
        self._last = next((x for x in reversed(events[end:]) if x.needs_tape), None)
        used = {x for event in (*self._prologue, *events) for x in event.registers()}
        trace.guards.wanted = {x for x in (*used, *trace.generators) if x >= 0}
        self.variables = trace.given.keys() & used
        self._empty = [None] * -min(*used, *trace.survivors, 0)

    @property
    def is_due(self) -> bool:
        return self.replays >= self.audit_at

    def find(self, given: Sequence[Any]) -> Registers | None:
        found = self.trace.guards.check(given)
        return found and found + self._empty

    def prepare(self, registers: Registers) -> Undoings:
        """Does the prologue, and gives what undoes it. It raises if that leads elsewhere."""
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

    def replay(self, registers: Registers, undoings: Undoings, given: Any) -> Replayed:
        """Call it with the tape's lock held. If it raises `NotReplayableError`, nothing is done.

        If a barrier follows, `given` is the list that holds the arguments, and is emptied.
        """
        bound, stream = None, rng.stream
        if self._tentative:
            generators = map(registers.__getitem__, self.trace.generators)
            undoings += [(-1, functools.partial(x.set_state, x.get_state())) for x in generators]
            undoings.append((-1, functools.partial(setattr, stream, "draws", stream.draws)))
        try:
            for i, event in enumerate(self._events):
                for index in self._releases.get(i, ()):
                    registers[index] = None
                if i < self._tentative:
                    undoings += [(-1, each) for each in event.undoing(registers)]
                if given and event is self._last and isinstance(event, Segment):
                    bound = event.bind(registers)
                elif not event.perform(registers):
                    raise self._divergence(i, event)
        except NotReplayableError:
            undo(undoings)
            raise
        except BaseException:  # the function would have stopped here, before some of its prologue
            if bound:
                bound.append()
            undo([x for x in undoings if x[0] > i - isinstance(event, Segment)])
            raise
        replayed = registers[self.trace.result], [registers[x] for x in self.trace.survivors]
        if bound:
            for holder in given, registers, undoings:
                holder.clear()
            kept_steps.finish(bound)
        return replayed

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


def _releases(events: list[Event]) -> dict[int, list[int]]:
    """The registers to clear before each launch, where the function had let go of their objects."""
    launches = {i: x.alive for i, x in enumerate(events) if x.alive is not None}
    used = {x: i for i, event in enumerate(events) if launches for x in event.registers() if x < 0}
    releases: dict[int, list[int]] = {}
    for launch, alive in launches.items():
        releases[launch] = [x for x, last in used.items() if last < launch and x not in alive]
        used = {x: last for x, last in used.items() if last >= launch or x in alive}
    return releases
