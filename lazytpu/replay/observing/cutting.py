"""Cuts what a run puts on the tape into segments, between the calls that stay live."""

import bisect
import functools
import itertools
import traceback
import weakref
from typing import Any

import torch.utils.checkpoint

from lazytpu.ir import Function, Node, primitives
from lazytpu.record import rng
from lazytpu.replay import refuse
from lazytpu.replay.observing.registers import Part, Tracked, raw
from lazytpu.replay.plans.code import Register, same_value
from lazytpu.replay.plans.segments import Segment, Writes
from lazytpu.tape.storage import History, Storage
from lazytpu.tape.tape import state

_FRAMES_TO_CHECKPOINT = 6


class Cutter(Part):
    def __init__(self) -> None:
        self._tape: Any = None
        #: The keys from generators that the run has made and seeded itself. They never change.
        self._fixed_keys: set[Any] = set()
        self.begin()
        #: Those that are on the tape as the call begins.
        self.pending = self._before

    def begin(self) -> None:
        tape = state.tape
        references = tape.touched
        if tape is self._tape:
            references = [x[0] for x in self._before] + tape.touched[self._touched :]
        alive = {id(x): (x, s) for x in references if (s := x()) and s.epoch is tape.epoch}
        #: The storages on the tape as the segment begins.
        self._before: list[Any] = [(x, s.value, s.layout, s.history) for x, s in alive.values()]
        self._tape, self._start, self._drawn = tape, len(tape.entries), rng.stream.draws
        self._touched: int = len(tape.touched)
        self._draws: dict[int, tuple[Register | None, int]] = {}
        self._fixed_draws: list[int] = []
        self._formulas: list[tuple[int, int, Tracked]] = []
        #: Each optimizer's snapshot, and the values that its step spans.
        self.transactions: list[tuple[Register, int, int]] = []

    def note_numbers(self, start: int, numbers: list[Any]) -> bool:
        """Says whether the tape has got, since `start`, one op with just these numbers."""
        moves = primitives.VIEW, primitives.WRITE
        nodes = [x for x in state.tape.nodes(start) if x.numbers and x.op.target not in moves]
        if len(nodes) != 1 or state.tape is not self._tape:
            return False
        value, found = nodes[0].value, tuple(nodes[0].numbers)
        if not same_value(found[: -2 if value in self._draws else None], (*map(raw, numbers),)):
            return False
        self._formulas += [(value, i, x) for i, x in enumerate(numbers) if type(x) is Tracked]
        return True

    def note_draw(self, generator: Any) -> None:
        """Just before a random op is appended."""
        value, register = len(state.tape.entries), None
        if generator is not None:
            if generator._cdata == torch.default_generator._cdata:  # type: ignore[attr-defined]
                refuse("it gives the CPU's generator to an op on the device")
            if (register := self.registry.generators().get(generator._cdata)) is None:
                return self._fixed_draws.append(value)
        self._draws[value] = register, rng.stream.draws - self._drawn

    def note_random_state(self, frame: Any) -> None:
        """Only a checkpoint may save a random state and go back to it, since it then returns."""
        callers = itertools.islice(traceback.walk_stack(frame), _FRAMES_TO_CHECKPOINT)
        if not any(x.f_globals is vars(torch.utils.checkpoint) for x, _ in callers):
            refuse(*rng.SEEDING)

    def cut(self) -> Segment | None:
        """All since `begin`."""
        tape, find = self._tape, self.registry.find_storage
        if state.tape is not tape:
            refuse("the pending work was launched in the middle of it")
        nodes = list(tape.nodes(self._start))
        ops = [node.value for node in nodes if node.value not in tape.inputs]
        (results, new), drawn = self._results(), rng.stream.draws - self._drawn
        if not (ops or results or drawn):
            return None
        outputs = [value for writes in results.values() for value, _ in writes]
        function, imports = self._with_imports(Function.of(nodes, outputs, ops))
        used = dict.fromkeys([*imports.values(), *results])
        # One that was on the tape already, when it was recorded, may not be the next time.
        listed = dict.fromkeys(x for x in map(find, tape.touched[self._touched :]) if x in used)
        order: Any = [*(x for x in used if x not in listed), *listed]
        exact: Any = [(x, i, y.register, None) for x, i, y in self._formulas if not y.is_pinned]
        index, draws = functools.partial(bisect.bisect_left, ops), self._draws_of(nodes)
        spans = [(x, index(start), index(stop)) for x, start, stop in self.transactions]
        return Segment(function, imports, results, new, order, draws, drawn, exact, spans)

    def _with_imports(self, function: Function) -> tuple[Function, dict[int, Register]]:
        """Gives each input the layout and the register of its storage."""
        tape, registry = self._tape, self.registry
        behind = {x[1]: x for x in self._before if registry.find_storage(x[0])}
        copied = {x: None for x in function.outputs if x < self._start and x not in function.inputs}
        inputs = dict.fromkeys([*function.inputs, *copied])
        nodes, imports = [*function.nodes, *(Node.input(x, tape.type_of(x)) for x in copied)], {}
        for node in (node for node in nodes if node.value in inputs):
            owner = tape.owners[node.value] if node.value >= self._start else None
            if node.value in behind:
                owner, _, layout, _ = behind[node.value]
                node.op = primitives.input_op(layout)
            imports[node.value] = registry.storage(owner, node.source)
        checks = tuple(value for value in tape.checks if value >= self._start)
        return Function((*inputs,), (*nodes,), function.outputs, checks), imports

    def _draws_of(self, nodes: list[Node]) -> dict[int, tuple[Register | None, int]]:
        """A checkpoint's ops are copied behind a fence, with their keys."""
        numbers, draws = self._tape.numbers, self._draws
        keys = {numbers[x][-2:]: how for x, how in draws.items() if how[0] is None}
        self._fixed_keys.update(numbers[x][-2:] for x in self._fixed_draws)
        for node in nodes:
            if node.op.random and node.numbers and node.value not in draws:
                if (key := node.numbers[-2:]) in keys:
                    draws[node.value] = keys[key]
                elif key not in self._fixed_keys:
                    refuse("it computes a random op again, after a read or from a generator")
        return draws

    def _results(self) -> tuple[dict[Register, Writes], dict[Register, Any]]:
        """The writes to each storage that is alive, and the layouts of the new ones."""
        registry, results, new = self.registry, {}, {}
        before = {s: (value, history) for x, value, _, history in self._before if (s := x())}
        touched = (s for x in self._tape.touched[self._touched :] if (s := x()))
        for storage in dict.fromkeys([*before, *touched]):
            value, history = before.get(storage, (storage.input, None))
            reference = weakref.ref(storage)
            is_old = storage in before or storage.buffer is not None
            if not (is_old or registry.find_storage(reference)):
                new[register := registry.add_storage(storage)] = storage.layout
                results[register] = _writes(storage, None)
            elif storage.value != value or (storage in before and storage.history is not history):
                writes = _writes(storage, history)
                results[registry.storage(reference)] = writes[1:] or writes
        return results, new


def _writes(storage: Storage, known: History) -> Writes:
    """Its values since it had the history `known`, starting with the one that it had then."""
    writes: list[Any] = [(storage.value, storage.layout)]
    history = storage.history
    while history is not known and history is not None:
        value, layout, history = history
        writes.append((value, layout))
    return writes[::-1]
