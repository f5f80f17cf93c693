"""What one run did, and how it differs from another."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from lazytpu.ir import Node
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
    """What needs nothing from the device, and so is done first. It can be undone."""
    events: list[Event]
    result: Register
    variables: dict[Register, Variable]
    given: dict[int, Any]
    """The value of each variable that the guards find."""
    generators: list[Register]
    survivors: list[Register]
    """The storages that the run made, and that outlive it."""

    @property
    def segments(self) -> list[Segment]:
        return [event for event in self.events if isinstance(event, Segment)]

    def numbers(self) -> Iterator[tuple[Segment, Node, int]]:
        """The places of the ops' numbers, but for random keys and known variables."""
        for segment in self.segments:
            exact = {x[:2] for x in segment.exact}
            for node in segment.ops:
                count = len(node.numbers) - 2 * (node.value in segment.draws)
                yield from (
                    (segment, node, i) for i in range(count) if (node.value, i) not in exact
                )

    def first_difference(self, new: "Trace") -> Difference | None:
        """Once the device has given a branch another value, all else may differ."""
        branches = ([x for x in trace.events if x.may_differ] for trace in (self, new))
        for a, b in zip(*branches, strict=False):
            if not a.is_like(b):
                return Difference(Kind.VALUE, b.site)
        for old, segment in zip_longest(self.segments, new.segments):
            if line := (None,) if None in (old, segment) else old.first_other_op(segment):
                return Difference(Kind.OPS, *line)
        if self.guards.paths != new.guards.paths or self.variables.keys() != new.variables.keys():
            return Difference(Kind.VALUE)  # as when a cache has been filled
        for a, b in zip_longest(self.prologue + self.events, new.prologue + new.events):
            if not (a and a.is_like(b)):
                return Difference(Kind.STATE, (b or a).site)
        return None
