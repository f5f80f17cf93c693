"""A stretch of recorded ops, which can be put on the tape again in one go."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazytpu.ir import Layout, Recording, primitives
from lazytpu.ir.source import RawSource
from lazytpu.record import rng
from lazytpu.replay.plans.templates import Register, Registers
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import Tape, state

_PLACEMENTS_KEPT = 4


@dataclass(frozen=True, slots=True)
class Result:
    """The value with which the segment leaves a storage."""

    storage: Register
    value: int
    layout: Layout
    is_new: bool


@dataclass(frozen=True, slots=True)
class Draw:
    """Where a random op gets its key."""

    value: int
    generator: Register | None
    count: int
    """Without a generator, the device's draws since the segment began."""


class Formula(NamedTuple):
    """A number of an op that follows the number in a register."""

    value: int
    position: int
    register: int
    compute: Callable[[Any], Any]


class _Placement(NamedTuple):
    """The segment with the values that it gets on one tape."""

    recording: Recording
    values: list[int]
    checks: list[int]
    inputs: list[tuple[int, int]]
    """The register and value of each import that is not yet on the tape."""
    new: list[tuple[int, Layout, int]]
    written: list[tuple[int, Layout, int]]


@dataclass(slots=True)
class Segment:
    """Its values count from 0. The value `~k` is the contents of import `k`, as the segment begins.

    It has no entries for inputs, since an import may or may not be on the tape already.
    """

    recording: Recording
    imports: list[Register]
    results: list[Result]
    draws: tuple[Draw, ...]
    drawn: int
    """How far it moves the device's random stream."""
    arrivals: list[tuple[int, int]] = field(compare=False)
    """Before which value each import came onto the tape, by its register."""
    order: list[int] = field(compare=False)
    """The registers of storages by their first use, which is the order of a step's outputs."""
    spare: list[Result] = field(default_factory=list, compare=False)
    """Results that nothing uses. They are alive at a launch, and so are part of its program."""
    formulas: list[Formula] = field(default_factory=list, compare=False)
    _placements: dict[Any, _Placement] = field(default_factory=dict, compare=False)

    @property
    def site(self) -> RawSource | None:
        return next(iter(self.recording.sources.values()), None)

    def perform(self, registers: Registers) -> bool:
        tape = state.tape
        epoch, storages = tape.epoch, [registers[each.index] for each in self.imports]
        key = (len(tape.entries), *[s.value if s.epoch is epoch else None for s in storages])
        placed = self._placements.get(key) or self._place(key, storages)
        for storage in storages:
            if isinstance(storage.buffer, Exception):
                tape.contents(storage)  # raises, unless it has been overwritten
        tape.numbers.update(placed.recording.numbers)
        tape.sources.update(placed.recording.sources)
        if self.formulas or self.draws or self.drawn:
            self._set_numbers(tape.numbers, placed.values, registers)
        tape.entries.extend(placed.recording.entries)
        tape.checks += placed.checks
        _bind(tape, placed, registers)
        tape.touched += [weakref.ref(registers[index]) for index in self.order]
        return True

    def _set_numbers(
        self, numbers: dict[int, Any], values: list[int], registers: Registers
    ) -> None:
        for value, position, register, compute in self.formulas:
            changed = list(numbers[values[value]])
            changed[position] = compute(registers[register])
            numbers[values[value]] = tuple(changed)
        stream, start = rng.stream, rng.stream.draws
        for draw in self.draws:
            stream.draws = start + draw.count
            generators = (registers[draw.generator.index],) if draw.generator else ()
            value = values[draw.value]
            numbers[value] = (*numbers[value][:-2], *rng.next_key(generators, {}))
        stream.draws = start + self.drawn

    def _place(self, key: tuple[Any, ...], storages: Sequence[Storage]) -> _Placement:
        (start, *imported), own = key, self.recording
        placed = _Placement(Recording([], {}, {}), [], [], [], [], [])
        entries, sources = placed.recording.entries, placed.recording.sources
        positions = {register.index: k for k, register in enumerate(self.imports)}
        arrivals: dict[int, list[int]] = defaultdict(list)
        for value, index in self.arrivals:
            arrivals[value] += [~positions[index]] if index in positions else []

        def locate(value: int, source: RawSource | None = None) -> int:
            if value >= 0:
                return placed.values[value]
            if imported[~value] is None:
                imported[~value] = start + len(entries)
                placed.inputs.append((self.imports[~value].index, imported[~value]))
                sources[imported[~value]] = source
                entries.append((primitives.input_op(storages[~value].layout),))
            return imported[~value]

        for value, entry in enumerate([*own.entries, None]):
            source = own.sources.get(value)
            for arrival in arrivals.get(value, ()):
                locate(arrival, source)
            if entry is not None:
                entry = (entry[0], *[locate(operand, source) for operand in entry[1:]])
                sources[start + len(entries)] = source
                placed.checks.extend([start + len(entries)] * entry[0].can_fail)
            if value < len(own.entries):
                placed.values.append(start + len(entries))
                entries.append(entry)
        placed.recording.numbers = {placed.values[v]: each for v, each in own.numbers.items()}
        for result in (*self.results, *self.spare):
            group = placed.new if result.is_new else placed.written
            group.append((result.storage.index, result.layout, locate(result.value)))
        if len(self._placements) >= _PLACEMENTS_KEPT:
            self._placements.clear()
        self._placements[key] = placed
        return placed


def _bind(tape: Tape, placed: _Placement, registers: Registers) -> None:
    """`Tape.contents`, `new_storage` and `rebind`, inlined."""
    epoch, inputs, owners = tape.epoch, tape.inputs, tape.owners
    for index, value in placed.inputs:
        storage = registers[index]
        inputs[value], owners[value] = storage.buffer, weakref.ref(storage)
        storage.value = storage.input = value
        storage.epoch = epoch
    for index, layout, value in placed.new:
        storage = registers[index] = Storage(layout)
        storage.value, storage.epoch = value, epoch
    for index, layout, value in placed.written:
        storage = registers[index]
        is_pending = storage.epoch is epoch
        old = (storage.value, storage.layout, storage.history) if is_pending else None
        storage.history = old or (None, storage.layout, None)
        storage.value, storage.layout, storage.epoch = value, layout, epoch
