"""A stretch of recorded ops, which can be put on the tape again, or launched beside it."""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from lazytpu.execute import barrier
from lazytpu.ir import Function, Layout, Node, Recording
from lazytpu.lru import LRU
from lazytpu.record import rng
from lazytpu.replay import refuse
from lazytpu.replay.plans.code import Register, Registers
from lazytpu.tape import sharded
from lazytpu.tape.step import Step, Transaction
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

_buffer_of, _is_checked = map(operator.attrgetter, ("buffer", "is_checked"))
Writes = list[tuple[int, Layout]]
"""The values that a storage gets, oldest first. A failed check goes back to one of them."""
Formula = tuple[Any, ...]
"""An op's value, the position of one of its numbers, the variable that it follows, and how."""


@dataclasses.dataclass(eq=False)
class Segment:
    function: Function
    """It has the values of the tape that it was cut from. Its effects are the ops that can fail."""
    imports: dict[int, Register]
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

    may_differ, is_output, alive, needs_tape, site = False, False, None, True, None

    def __post_init__(self) -> None:
        self.ops = [node for node in self.function.nodes if node.value not in self.imports]
        self.formulas, self._placements = self.exact, LRU[Placement](capacity=4)

    def registers(self) -> list[Register]:
        others = [*(x[2] for x in self.exact), *(x[0] for x in self.transactions)]
        return [*self.order, *others, *(x for x, _ in self.draws.values() if x is not None)]

    def open_numbers(self) -> Iterator[tuple[Node, int]]:
        """Where its numbers are, but for random keys and those that are known to be variables."""
        exact = {x[:2] for x in self.exact}
        for node in self.ops:
            count = len(node.numbers) - 2 * (node.value in self.draws)
            yield from ((node, i) for i in range(count) if (node.value, i) not in exact)

    @functools.cached_property
    def outline(self) -> tuple[list[Any], Any]:
        """Its entries and the rest, in a form that does not depend on what was on the tape."""
        ops, names = Recording([], {}, {}), {x: f"r{self.imports[x]}" for x in self.imports}
        at = ops.inline(self.function, names)  # type: ignore[arg-type]
        results = {x: [(at[v], layout) for v, layout in w] for x, w in self.results.items()}
        dynamic = [(at[x[0]], *x[1:]) for x in [*self.draws.items(), *self.exact]]
        return [*filter(None, ops.entries)], (results, self.new, dynamic, self.drawn)

    def is_like(self, other: Any) -> bool:
        """But for its ops and their numbers."""
        is_segment = type(other) is Segment and self.transactions == other.transactions
        return is_segment and self.outline[1] == other.outline[1]

    def undoing(self, registers: Registers) -> list[Callable[[], Any]]:
        """Its ops may stay on the tape, where nothing needs them."""
        storages = [registers[x] for x in self.results if x >= 0]
        if any(state.tape.is_pending(x) or isinstance(x.buffer, Exception) for x in storages):
            refuse("it may have to take back a write to a pending tensor")
        copies = zip(storages, sharded.copies([*map(_buffer_of, storages)]), strict=True)
        layouts = [functools.partial(setattr, x, "layout", x.layout) for x in storages]
        return layouts + [functools.partial(x.assign, copy) for x, copy in copies]

    def perform(self, registers: Registers) -> bool:
        self.bind(registers).append()
        return True

    def bind(self, registers: Registers) -> "Bound":
        """Makes its new storages, and takes its numbers and random keys. The tape is unchanged."""
        tape, imports = state.tape, self.imports.items() if state.tape.touched else ()
        on_tape = [(v, registers[x].value) for v, x in imports if registers[x].epoch is tape.epoch]
        placed = self._placements.memoized(Placement, self, len(tape.entries), *on_tape)
        registers.update(zip(self.new, map(Storage, self.new.values()), strict=True))
        inputs = placed.pick_inputs(storages := [*placed.pick(registers)])
        if any(issubclass(kind, Exception) for kind in {*map(type, map(_buffer_of, inputs))}):
            tape.contents(next(x for x in inputs if isinstance(x.buffer, Exception)))  # raises
        transactions = [Transaction(span, registers[x]) for x, span in placed.transactions]
        return Bound(placed, self._numbers(placed, registers), storages, transactions)

    def _numbers(self, placed: "Placement", registers: Registers) -> dict[int, Any]:
        at, numbers, start = placed.values, dict(placed.recording.numbers), rng.stream.draws
        changed = {x: list(numbers[at[x]]) for x in {*(x[0] for x in self.formulas), *self.draws}}
        for value, position, x, compute in self.formulas:
            changed[value][position] = compute(registers[x]) if compute else registers[x]
        for value, (generator, count) in self.draws.items():
            rng.stream.draws = start + count
            changed[value][-2:] = rng.next_key((registers[generator],) if generator else (), {})
        rng.stream.draws = start + self.drawn
        numbers.update({at[value]: tuple(each) for value, each in changed.items()})
        return numbers


class Placement:
    """A segment inlined at one place on a tape. A position is an index into what `pick` gives."""

    def __init__(self, segment: Segment, start: int, *there: tuple[int, int]) -> None:
        """`there` has each input that is on the tape already, with its value there."""
        function, self.recording = segment.function, Recording([None] * start, {}, {})
        at = self.values = self.recording.inline(function, on_tape := dict(there))
        ends = [*(at[node.value] for node in segment.ops), len(self.recording.entries)]
        del self.recording.entries[:start]
        inputs = {x: at[value] for value, x in segment.imports.items() if value not in on_tape}
        order = [x for x in segment.order if x in inputs or x in segment.results]
        positions = {register: i for i, register in enumerate(order)}
        self.pick, self.pick_inputs = _picker(order), _picker([positions[x] for x in inputs])
        self.inputs, self.checks = [*inputs.values()], [at[value] for value in function.effects]
        self.transactions = [(x, range(ends[i], ends[j])) for x, i, j in segment.transactions]
        self.results = [
            (positions[x], x in segment.new, [(at[value], layout) for value, layout in writes])
            for x, writes in segment.results.items()
        ]
        #: What was pending before it, the step that the two made, and what picks its outputs.
        self.kept: tuple[Any, Step | None, Any] = None, None, None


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

    def finish(self) -> None:
        """Launches it with the pending work, or else appends it. A barrier must follow."""
        tape, placed, earlier = state.tape, self.placed, state.tape.live_storages()
        if not barrier.executor.is_alone or (earlier and not {*earlier}.isdisjoint(self.storages)):
            return self.append()
        read = placed.pick_inputs(self.storages)
        facts = [(x.value, x.input, x.layout, x.history, getattr(x, "mark", 0)) for x in earlier]
        is_checked = tape.reads_checked or any(map(_is_checked, read))
        if placed.kept[0] != (key := ([*tape.entries], [*tape.checks], is_checked, facts)):
            del read
            return self._append_and_keep(key, earlier)
        try:
            if kept := placed.kept[1]:
                outputs = placed.kept[2](self.storages + earlier)
                barrier.launch_beside_tape(self._step(kept, read, outputs))
        finally:
            if state.tape is tape:  # the barrier recovers what it can of a step that is refused
                self.append()

    def _append_and_keep(self, key: Any, earlier: list[Storage]) -> None:
        placed, references = self.placed, [*map(weakref.ref, self.storages + earlier)]
        old = [(i, writes[-1][1]) for i, is_new, writes in placed.results if not is_new]
        keeps_layouts = all(self.storages[i].layout is layout for i, layout in old)
        self.append()
        self.storages.clear()  # what only this list holds is no output
        length, step = len(state.tape.entries), state.tape.take(barrier.executor.shards)
        placed.kept = key, None, None
        # A written storage that has died by now may outlive another call, and need its write.
        is_whole = keeps_layouts and all(references[i]() for i, _ in old)
        if is_whole and length == len(state.tape.entries):
            positions = {id(reference): i for i, reference in enumerate(references)}
            recording = Recording([*step.recording.entries], {}, {})
            kept = Step(recording, step.out_spec, {}, {}, (), is_checked=step.is_checked, memo={})
            outputs = [positions[id(weakref.ref(x))] for x in step.destinations]
            placed.kept = key, kept, _picker(outputs)

    def _step(self, kept: Step, read: Sequence[Storage], outputs: Sequence[Storage]) -> Step:
        """The step that the tape would give if the segment were on it."""
        tape, (placed, numbers, _, transactions) = state.tape, self
        inputs, owners, sources = {**tape.inputs}, {**tape.owners}, placed.recording.sources
        inputs.update(zip(placed.inputs, map(_buffer_of, read), strict=True))
        owners.update(zip(placed.inputs, map(weakref.ref, read), strict=True))
        if tape.entries:
            numbers, sources = tape.numbers | numbers, tape.sources | sources
        placement = sharded.placement_of(inputs, outputs) if barrier.executor.shards else None
        if placement != kept.out_spec.placement:
            kept.out_spec = dataclasses.replace(kept.out_spec, placement=placement)
        step = dataclasses.replace(kept, inputs=inputs, owners=owners, destinations=outputs)
        step.recording = Recording(kept.recording.entries, numbers, sources)
        step.transactions = tape.transactions + transactions
        return step


def _picker(keys: Sequence[Any]) -> Callable[[Any], Sequence[Any]]:
    """`itemgetter`, which gives a sequence for any number of keys."""
    return operator.itemgetter(*keys) if keys[1:] else lambda items: [items[key] for key in keys]
