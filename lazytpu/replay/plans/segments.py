"""A stretch of recorded ops, which can be put on the tape again in one go."""

import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from lazytpu.ir import Layout, Op, Recording, primitives
from lazytpu.ir.source import RawSource
from lazytpu.record import rng
from lazytpu.replay.plans.code import Register, Registers
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape import sharded
from lazytpu.tape.step import Transaction
from lazytpu.tape.storage import History, Storage
from lazytpu.tape.tape import Tape, state

_PLACEMENTS_KEPT = 4


@dataclass(frozen=True, slots=True)
class Result:
    """The values that the segment gives a storage."""

    storage: Register
    value: int
    layout: Layout
    is_new: bool
    earlier: tuple[tuple[int, Layout], ...]
    """Those before the last, oldest first. A failed check goes back to one of them."""
    changes_layout: bool


@dataclass(frozen=True, slots=True)
class Draw:
    """Where a random op gets its key."""

    value: int
    generator: Register | None
    count: int
    """Without a generator, the device's draws since the segment began."""


@dataclass(frozen=True, slots=True)
class Formula:
    """A number of an op that follows the number in a register."""

    value: int
    position: int
    register: Register
    compute: Callable[[Any], Any] | None = None


class Placement(NamedTuple):
    """The segment with the values that it gets on one tape."""

    recording: Recording
    values: list[int]
    checks: list[int]
    inputs: list[tuple[int, int]]
    """The register and value of each import that is not yet on the tape."""
    new: list[tuple[int, Layout, int, History]]
    written: list[tuple[int, list[tuple[int, Layout]]]]
    spans: list[range]
    """Those of the transactions."""


@dataclass(slots=True, eq=False)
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
    exact: list[Formula]
    """For the numbers that are known to be variables. `formulas` adds the inferred ones."""
    transactions: list[tuple[Register, int, int]]
    """The snapshot of each optimizer that steps in it, and the values that the step spans."""
    checked: frozenset[int]
    """Not every op that can fail: those that a fence or a loop has replaced must stay unused."""
    arrivals: list[tuple[int, int]]
    """Before which value each import came onto the tape, by its register."""
    order: list[int]
    """The registers of storages by their first use, which is the order of a step's outputs."""
    spare: list[Result] = field(default_factory=list)
    """Results that nothing uses. They are alive at a launch, and so are part of its program."""
    formulas: list[Formula] = field(default_factory=list)
    _placements: dict[Any, Placement] = field(default_factory=dict)

    may_differ, is_output, alive = False, False, None

    @property
    def site(self) -> RawSource | None:
        return self.source_near(0)

    def source_near(self, value: int) -> RawSource | None:
        return next((x for at, x in self.recording.sources.items() if at >= value), None)

    def registers(self) -> list[int]:
        others = [*(x.register for x in self.formulas), *(x for x, _, _ in self.transactions)]
        others += [draw.generator for draw in self.draws if draw.generator]
        return [*self.order, *(register.index for register in others)]

    def first_other_op(self, other: "Segment") -> int | None:
        pairs = enumerate(
            zip_longest(self.recording.entries, other.recording.entries, fillvalue=())
        )
        return next((value for value, (a, b) in pairs if not _same_entry(a, b)), None)

    def is_like(self, other: Any) -> bool:
        """But for its ops and their numbers."""
        facts = operator.attrgetter("imports", "results", "draws", "drawn", "exact", "transactions")
        return type(other) is Segment and facts(self) == facts(other)

    def undoing(self, registers: Registers) -> list[Callable[[], Any]]:
        """Its ops may stay on the tape, where nothing needs them."""
        storages = [registers[x.storage.index] for x in self.results if x.storage.is_given]
        kept = [storage for storage in storages if not state.tape.is_pending(storage)]
        if len(kept) < len(storages) or any(isinstance(x.buffer, Exception) for x in kept):
            raise NotReplayableError("it may have to take back a write to a pending tensor")
        copies = sharded.copies([storage.buffer for storage in kept])
        return [
            functools.partial(_restore, *each)
            for each in zip(kept, [x.layout for x in kept], copies, strict=True)
        ]

    def perform(self, registers: Registers) -> bool:
        tape = state.tape
        epoch, storages = tape.epoch, [registers[each.index] for each in self.imports]
        key = (len(tape.entries), *[s.value if s.epoch is epoch else None for s in storages])
        placed = self._placements.get(key) or self._place(key, storages)
        for storage in storages:
            if isinstance(storage.buffer, Exception):
                tape.contents(storage)  # raises, unless it has been overwritten
        numbers = dict(placed.recording.numbers)
        self.set_numbers(numbers, placed.values, registers)
        self.append(placed, numbers, registers)
        return True

    def placement_on_empty_tape(self) -> Placement | None:
        return self._placements.get((0, *[None] * len(self.imports)))

    def append(self, placed: Placement, numbers: dict[int, Any], registers: Registers) -> None:
        tape = state.tape
        tape.numbers.update(numbers)
        tape.sources.update(placed.recording.sources)
        tape.entries.extend(placed.recording.entries)
        tape.checks += placed.checks
        for (snapshot, _, _), span in zip(self.transactions, placed.spans, strict=True):
            tape.transactions.append(Transaction(span, registers[snapshot.index]))
        _bind(tape, placed, registers)
        tape.touched += [weakref.ref(registers[index]) for index in self.order]

    def set_numbers(self, numbers: dict[int, Any], values: list[int], registers: Registers) -> None:
        changed = {x.value: list(numbers[values[x.value]]) for x in self.formulas}
        for x in self.formulas:
            number = registers[x.register.index]
            changed[x.value][x.position] = x.compute(number) if x.compute else number
        numbers.update({values[value]: tuple(each) for value, each in changed.items()})
        stream, start = rng.stream, rng.stream.draws
        for draw in self.draws:
            stream.draws = start + draw.count
            generators = (registers[draw.generator.index],) if draw.generator else ()
            value = values[draw.value]
            numbers[value] = (*numbers[value][:-2], *rng.next_key(generators, {}))
        stream.draws = start + self.drawn

    def _place(self, key: tuple[Any, ...], storages: Sequence[Storage]) -> Placement:
        (start, *imported), own = key, self.recording
        placed = Placement(Recording([], {}, {}), [], [], [], [], [], [])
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
                placed.checks.extend([start + len(entries)] * (value in self.checked))
            if value < len(own.entries):
                placed.values.append(start + len(entries))
                entries.append(entry)
        placed.recording.numbers = {placed.values[v]: each for v, each in own.numbers.items()}
        for result in (*self.results, *self.spare):
            chain = [
                (locate(x), layout)
                for x, layout in (*result.earlier, (result.value, result.layout))
            ]
            if result.is_new:
                history: History = None
                for pair in chain[:-1]:
                    history = (*pair, history)
                placed.new.append((result.storage.index, result.layout, chain[-1][0], history))
            else:
                placed.written.append((result.storage.index, chain))
        ends = [*placed.values, start + len(entries)]
        placed.spans.extend(range(ends[first], ends[last]) for _, first, last in self.transactions)
        if len(self._placements) >= _PLACEMENTS_KEPT:
            self._placements.clear()
        self._placements[key] = placed
        return placed


def _same_entry(a: Any, b: Any) -> bool:
    """A signature that went unused is forgotten, and then made again as another object."""
    return a == b or (bool(a and b) and a[1:] == b[1:] and _facts(a[0]) == _facts(b[0]))


def _facts(op: Op) -> tuple[Any, ...]:
    return op.target, op.operands, op.results, repr((op.args, op.kwargs)), op.precision


def _restore(storage: Storage, layout: Layout, buffer: Any) -> None:
    storage.layout = layout
    storage.assign(buffer)


def _bind(tape: Tape, placed: Placement, registers: Registers) -> None:
    """`Tape.contents`, `new_storage` and `rebind`, inlined."""
    epoch, inputs, owners = tape.epoch, tape.inputs, tape.owners
    for index, value in placed.inputs:
        storage = registers[index]
        inputs[value], owners[value] = storage.buffer, weakref.ref(storage)
        storage.value = storage.input = value
        storage.epoch = epoch
        if storage.is_checked:
            tape.reads_checked = True
    for index, layout, value, history in placed.new:
        storage = registers[index] = registers[index] or Storage(layout)
        storage.value, storage.epoch, storage.history = value, epoch, history
    for index, chain in placed.written:
        storage = registers[index]
        for value, layout in chain:
            is_pending = storage.epoch is epoch
            old = (storage.value, storage.layout, storage.history) if is_pending else None
            storage.history = old or (None, storage.layout, None)
            storage.value, storage.layout, storage.epoch = value, layout, epoch
