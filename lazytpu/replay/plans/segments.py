"""A stretch of recorded ops, which can be put on the tape again in one go."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from lazytpu.ir import Function, Layout, Node, Recording
from lazytpu.ir.source import RawSource
from lazytpu.record import rng
from lazytpu.replay.plans.code import Register, Registers
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape import sharded
from lazytpu.tape.step import Transaction
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

_PLACEMENTS_KEPT = 4
buffer_of = operator.attrgetter("buffer")
Writes = list[tuple[int, Layout]]
"""The values that a storage gets, oldest first. A failed check goes back to one of them."""


class Formula(NamedTuple):
    """A number of an op that follows the number in a register."""

    value: int
    position: int
    register: Register
    compute: Callable[[Any], Any] | None = None


@dataclass(eq=False)
class Segment:
    function: Function
    """It has the values of the tape that it was cut from. Its effects are the ops that can fail."""
    imports: list[Register]
    """The storage behind each of the function's inputs."""
    results: dict[Register, Writes]
    new: dict[Register, Layout]
    """The results that the segment creates."""
    order: list[Register]
    """All those storages by their first use, which is the order of a step's outputs."""
    draws: dict[int, tuple[Register | None, int]]
    """Each random op's generator, or else the device's draws since the segment began."""
    drawn: int
    """How far it moves the device's random stream."""
    exact: list[Formula]
    """For the numbers that are known to be variables. `formulas` adds the inferred ones."""
    transactions: list[tuple[Register, int, int]]
    """The snapshot of each optimizer that steps in it, and the slice of `ops` that is its step."""
    formulas: list[Formula] = field(default_factory=list)
    _placements: dict[Any, "Placement"] = field(default_factory=dict)

    may_differ, is_output, alive, needs_tape, site = False, False, None, True, None

    @functools.cached_property
    def ops(self) -> list[Node]:
        inputs = set(self.function.inputs)
        return [node for node in self.function.nodes if node.value not in inputs]

    def registers(self) -> list[Register]:
        others = [*(x.register for x in self.formulas), *(x for x, _, _ in self.transactions)]
        return [*self.order, *others, *(x for x, _ in self.draws.values() if x is not None)]

    @functools.cached_property
    def _outline(self) -> tuple[list[Any], Any]:
        """Its entries and the rest, in a form that does not depend on what was on the tape."""
        ops, names = Recording([], {}, {}), zip(self.function.inputs, self.imports, strict=True)
        at = ops.inline(self.function, {value: f"r{x}" for value, x in names})  # type: ignore[misc]
        results = {x: [(at[v], layout) for v, layout in w] for x, w in self.results.items()}
        draws = {at[value]: how for value, how in self.draws.items()}
        exact = [(at[x.value], *x[1:]) for x in self.exact]
        entries = [*filter(None, ops.entries)]
        return entries, (results, self.new, draws, self.drawn, exact, self.transactions)

    def first_other_op(self, other: "Segment") -> tuple[RawSource | None] | None:
        """The line in `other` from which its ops differ, if they do."""
        for a, b, node in zip_longest(self._outline[0], other._outline[0], other.ops):
            if a != b and _facts(a) != _facts(b):
                return (node.source if node else None,)
        return None

    def is_like(self, other: Any) -> bool:
        """But for its ops and their numbers."""
        return type(other) is Segment and self._outline[1] == other._outline[1]

    def undoing(self, registers: Registers) -> list[Callable[[], Any]]:
        """Its ops may stay on the tape, where nothing needs them."""
        storages = [registers[x] for x in self.results if x >= 0]
        if any(state.tape.is_pending(x) or isinstance(x.buffer, Exception) for x in storages):
            raise NotReplayableError("it may have to take back a write to a pending tensor")
        copies = zip(storages, sharded.copies([*map(buffer_of, storages)]), strict=True)
        return [functools.partial(_restore, x, x.layout, copy) for x, copy in copies]

    def perform(self, registers: Registers) -> bool:
        self.bind(registers).append()
        return True

    def bind(self, registers: Registers) -> "Bound":
        """Makes its new storages, and takes its numbers and random keys. The tape is unchanged."""
        tape, on_tape = state.tape, {}
        if tape.touched:
            pairs = zip(self.function.inputs, [registers[x] for x in self.imports], strict=True)
            on_tape = {value: x.value for value, x in pairs if x.epoch is tape.epoch}
        if (placed := self._placements.get(key := (len(tape.entries), *on_tape.items()))) is None:
            if len(self._placements) >= _PLACEMENTS_KEPT:
                self._placements.clear()
            placed = self._placements[key] = Placement(self, len(tape.entries), on_tape)
        for register, layout in self.new.items():
            registers[register] = Storage(layout)
        storages = placed.pick(registers)
        inputs = placed.pick_inputs(storages)
        if any(issubclass(kind, Exception) for kind in {*map(type, map(buffer_of, inputs))}):
            tape.contents(next(x for x in inputs if isinstance(x.buffer, Exception)))  # raises
        transactions = [Transaction(span, registers[x]) for x, span in placed.transactions]
        return Bound(placed, self._numbers(placed, registers), [*storages], transactions)

    def _numbers(self, placed: "Placement", registers: Registers) -> dict[int, Any]:
        at, numbers = placed.values, dict(placed.recording.numbers)
        changed = {x.value: list(numbers[at[x.value]]) for x in self.formulas}
        for value, position, register, compute in self.formulas:
            number = registers[register]
            changed[value][position] = compute(number) if compute else number
        numbers.update({at[value]: tuple(each) for value, each in changed.items()})
        start = rng.stream.draws
        for value, (generator, count) in self.draws.items():
            rng.stream.draws = start + count
            key = rng.next_key(() if generator is None else (registers[generator],), {})
            numbers[at[value]] = (*numbers[at[value]][:-2], *key)
        rng.stream.draws = start + self.drawn
        return numbers


class Placement:
    """A segment inlined at one place on a tape. A position is an index into what `pick` gives."""

    def __init__(self, segment: Segment, start: int, on_tape: dict[int, int]) -> None:
        """`on_tape` has the tape's value for each input that is there already."""
        function, self.recording = segment.function, Recording([None] * start, {}, {})
        at = self.values = self.recording.inline(function, on_tape)
        ends = [*(at[node.value] for node in segment.ops), len(self.recording.entries)]
        del self.recording.entries[:start]
        imports = zip(segment.imports, function.inputs, strict=True)
        inputs = {x: at[value] for x, value in imports if value not in on_tape}
        order = [x for x in segment.order if x in inputs or x in segment.results]
        positions = {register: i for i, register in enumerate(order)}
        self.pick, self.pick_inputs = picker(order), picker([*map(positions.__getitem__, inputs)])
        self.inputs, self.checks = [*inputs.values()], [at[value] for value in function.effects]
        self.transactions = [(x, range(ends[i], ends[j])) for x, i, j in segment.transactions]
        self.results = [
            (positions[x], x in segment.new, [(at[value], layout) for value, layout in writes])
            for x, writes in segment.results.items()
        ]
        #: See `kept_steps`.
        self.kept: Any = None


class Bound(NamedTuple):
    """A placed segment with one call's numbers and storages."""

    placed: Placement
    numbers: dict[int, Any]
    storages: list[Storage]
    transactions: list[Transaction]

    def append(self) -> None:
        tape, (placed, numbers, storages, transactions) = state.tape, self
        tape.numbers.update(numbers)
        tape.sources.update(placed.recording.sources)
        tape.entries += placed.recording.entries
        tape.checks += placed.checks
        tape.transactions += transactions
        tape.touched += map(weakref.ref, storages)
        for storage, value in zip(placed.pick_inputs(storages), placed.inputs, strict=True):
            tape.inputs[value], tape.owners[value] = storage.buffer, weakref.ref(storage)
            storage.value, storage.input, storage.epoch = value, value, tape.epoch
            tape.reads_checked |= bool(storage.is_checked)
        for position, is_new, writes in placed.results:
            storage = storages[position]
            if is_new:
                (storage.value, storage.layout), storage.epoch = writes[0], tape.epoch
            for value, layout in writes[is_new:]:
                tape.rebind(storage, layout, value)


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, which gives a sequence for any number of indices."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return lambda items: [items[index] for index in indices]


def _facts(entry: Any) -> Any:
    """An op that went unused is forgotten, and then made again as another object."""
    if entry is None:
        return None
    op, *operands = entry
    return operands, op.target, op.operands, op.results, repr((op.args, op.kwargs)), op.precision


def _restore(storage: Storage, layout: Layout, buffer: Any) -> None:
    storage.layout = layout
    storage.assign(buffer)
