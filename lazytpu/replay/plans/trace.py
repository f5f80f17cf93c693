"""What one run did, and how it differs from another."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from lazytpu.ir.source import RawSource
from lazytpu.replay.guards.guard_set import GuardSet
from lazytpu.replay.plans.code import Register, Statement
from lazytpu.replay.plans.segments import Segment

Event = Segment | Statement


class Variable(NamedTuple):
    """A number that an op on the device was given, and that may change between calls."""

    value: Any
    label: str
    is_exact: bool
    """Whether each number on the tape that follows it is known."""
    is_offset: bool


class Kind(enum.Enum):
    VALUE = "a value that it reads is another"
    OPS = "it records other ops"
    NUMBER = "it gives an op another number"
    STATE = "it makes another call, or leaves other Python state"


class Difference(NamedTuple):
    kind: Kind
    site: RawSource | None = None


@dataclass
class Trace:
    """Runs that read alike number their registers alike."""

    guards: GuardSet
    prologue: list[Statement]
    """What needs nothing from the device, and so is done first. It can be taken back."""
    events: list[Event]
    result: Register
    variables: dict[int, Variable]
    given: dict[int, Any]
    """The value of each variable that the guards find."""
    size: int
    """How many registers the events fill."""
    survivors: list[int]
    """The registers of the storages that outlive the call."""
    generators: list[int]

    @property
    def segments(self) -> list[Segment]:
        return [event for event in self.events if isinstance(event, Segment)]

    def numbers(self) -> Iterator[tuple[Segment, int, int, Any]]:
        """Those not known to be variables: each one's segment, value, position and itself."""
        for segment in self.segments:
            exact = {(x.value, x.position) for x in segment.exact}
            for value, numbers in segment.recording.numbers.items():
                for i, number in enumerate(numbers):
                    if (value, i) not in exact:
                        yield segment, value, i, number

    def first_difference(self, new: Trace) -> Difference | None:
        """Once the device has given a branch another value, all else may differ."""
        branches = ([x for x in trace.events if x.may_differ] for trace in (self, new))
        for a, b in zip(*branches, strict=False):
            if not a.is_like(b):
                return Difference(Kind.VALUE, b.site)
        for old, segment in zip_longest(self.segments, new.segments):
            if old is None or segment is None:
                return Difference(Kind.OPS)
            if (value := old.first_other_op(segment)) is not None:
                return Difference(Kind.OPS, segment.source_near(value))
        if self.guards.paths != new.guards.paths or self.variables.keys() != new.variables.keys():
            return Difference(Kind.VALUE)  # as when a cache has been filled
        for a, b in zip_longest(self.prologue + self.events, new.prologue + new.events):
            if not (a and a.is_like(b)):
                return Difference(Kind.STATE, (b or a).site)
        return None
