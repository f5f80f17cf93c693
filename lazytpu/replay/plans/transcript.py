"""What one run did, and how it differs from another."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from lazytpu.ir import Op, Recording
from lazytpu.ir.source import RawSource
from lazytpu.replay.plans.events import Call, Writes, same_value
from lazytpu.replay.plans.segments import Segment
from lazytpu.replay.plans.templates import Constant, Register, Template, parts_of

Event = Segment | Call | Writes


class Variable(NamedTuple):
    """A number that changes between calls, or that is computed from such numbers."""

    register: int
    value: Any
    label: str
    is_given: bool
    """Whether it was there as the call began."""
    is_passed: bool
    """Whether an op on the device was given it."""
    is_offset: bool = False


class NumberSite(NamedTuple):
    segment: Segment
    value: int
    position: int

    @property
    def number(self) -> Any:
        return self.segment.recording.numbers[self.value][self.position]

    @property
    def source(self) -> RawSource | None:
        return self.segment.recording.sources.get(self.value)


@dataclass
class Transcript:
    arithmetic: list[Call]
    """What is computed from the given floats alone, and so can be done first."""
    events: list[Event]
    result: Template
    variables: dict[Hashable, Variable]
    given: int
    """How many registers the guards fill."""
    size: int
    survivors: list[int]
    """The registers of the storages that outlive the call."""
    generators: list[int]
    """The registers of those that it draws from."""
    skipped: list[str]
    """The counters and logs that it changes, and a replay does not."""

    def number_sites(self) -> Iterator[NumberSite]:
        for segment in self.events:
            if isinstance(segment, Segment):
                for value, numbers in segment.recording.numbers.items():
                    yield from (NumberSite(segment, value, i) for i in range(len(numbers)))


class Kind(enum.Enum):
    VALUE = "a value that it reads is another"
    OPS = "it records other ops"
    NUMBER = "it gives an op another number"
    CALL = "it makes another call"
    STATE = "it leaves other Python state"
    RESULT = "it returns something else"


class Difference(NamedTuple):
    kind: Kind
    site: RawSource | None


class Comparison:
    """Of an earlier transcript with that of this call.

    The ids are those of what each one's guards found as this call began.
    """

    def __init__(self, old_ids: Sequence[int], new_ids: Sequence[int]) -> None:
        self._ids = old_ids, new_ids
        self._pairs: dict[int, int] = {}

    def first_difference(self, old: Transcript, new: Transcript) -> Difference | None:
        pairs = [*zip_longest(old.arithmetic, new.arithmetic), *zip_longest(old.events, new.events)]
        for a, b in pairs:
            if not self._same(a, b):
                return self._describe(a, b)
        return None if self._same(old.result, new.result) else Difference(Kind.RESULT, None)

    def _describe(self, a: Any, b: Any) -> Difference:
        if Writes in (type(a), type(b)):
            return Difference(Kind.STATE, None)
        if type(a) is type(b) is Segment:
            return Difference(Kind.OPS, self._first_other_op(a, b))
        if type(a) is type(b) is Call and a.may_differ and self._same(a.args, b.args):
            return Difference(Kind.VALUE, b.site)
        return Difference(Kind.OPS if Segment in (type(a), type(b)) else Kind.CALL, (b or a).site)

    def _first_other_op(self, old: Segment, new: Segment) -> RawSource | None:
        imports = enumerate(zip_longest(old.imports, new.imports))
        moved = {~k for k, pair in imports if not self._same(*pair)}
        for value, (a, b) in enumerate(zip_longest(old.recording.entries, new.recording.entries)):
            if not _same_entry(a, b) or (b and moved.intersection(b[1:])):
                return new.recording.sources.get(value) or old.recording.sources.get(value)
        return new.site

    def _same(self, a: Any, b: Any) -> bool:
        if type(a) is not type(b):
            return False
        if type(a) is Register:
            old, new = self._ids
            if a.index < len(old) or b.index < len(new):
                return a.index < len(old) and b.index < len(new) and old[a.index] == new[b.index]
            return self._pairs.setdefault(a.index, b.index) == b.index
        if type(a) is Recording:
            entries = zip_longest(a.entries, b.entries, fillvalue=())
            return a.entries == b.entries or all(_same_entry(*pair) for pair in entries)
        if type(a) is Constant:
            return same_value(a.value, b.value)
        first, second = parts_of(a), parts_of(b)
        if first is None or second is None:
            return same_value(a, b)
        return len(first) == len(second) and all(map(self._same, first, second))


def _same_entry(a: Any, b: Any) -> bool:
    """A signature that went unused is forgotten, and then made again as another object."""
    return a == b or (bool(a and b) and a[1:] == b[1:] and _facts(a[0]) == _facts(b[0]))


def _facts(op: Op) -> tuple[Any, ...]:
    return op.target, op.operands, op.results, repr((op.args, op.kwargs)), op.precision
