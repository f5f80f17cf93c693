"""Cuts what a run puts on the tape into segments, between the calls that stay live."""

import bisect
import dataclasses
import functools
import weakref
from typing import Any

from lazytpu.ir import Recording
from lazytpu.ir.primitives import VIEW, WRITE
from lazytpu.record import rng
from lazytpu.replay.observing.registry import Registry, unknown_tensor
from lazytpu.replay.observing.variables import Tracked, raw
from lazytpu.replay.plans.code import Register, same_value
from lazytpu.replay.plans.segments import Draw, Formula, Result, Segment
from lazytpu.replay.plans.trace import Event
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape.storage import History, Storage
from lazytpu.tape.tape import state


class Cutter:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._tape: Any = None
        #: Those of the draws from generators that the run has made and seeded itself.
        self._fixed_keys: set[Any] = set()
        self.begin()
        self._pending = self._before

    def check_unambiguous(self) -> None:
        """Two given storages with one value cannot be told apart by the ops that read them."""
        given = [value for each, value, _ in self._pending if self._registry.find_storage(each)]
        if len(set(given)) < len(given):
            raise NotReplayableError("two of its tensors were pending copies of each other")

    def begin(self) -> None:
        tape = state.tape
        references = tape.touched
        if tape is self._tape:
            references = [x for x, _, _ in self._before] + tape.touched[self._touched :]
        alive = {id(x): (x, s) for x in references if (s := x()) and s.epoch is tape.epoch}
        self._before: list[tuple[weakref.ref[Storage], int, History]] = [
            (reference, storage.value, storage.history) for reference, storage in alive.values()
        ]
        self._tape, self._start, self._draws = tape, len(tape.entries), rng.stream.draws
        self._touched: int = len(tape.touched)
        self._random: dict[int, tuple[Register | None, int]] = {}
        self._fixed: list[int] = []
        self._formulas: list[tuple[int, int, Tracked]] = []
        self._transactions: list[tuple[Register, int, int]] = []

    def note_numbers(self, start: int, numbers: list[Any]) -> bool:
        """Says whether the tape has got, since `start`, one op with just these numbers."""
        tape: Any = state.tape
        values = [x for x in range(start, len(tape.entries)) if x in tape.numbers]
        values = [x for x in values if tape.entries[x][0].target not in (VIEW, WRITE)]
        if len(values) != 1 or tape is not self._tape:
            return False
        found = tape.numbers[values[0]][: -2 if values[0] in self._random else None]
        if len(found) != len(numbers) or not all(map(same_value, found, map(raw, numbers))):
            return False
        self._formulas += [(values[0], i, x) for i, x in enumerate(numbers) if type(x) is Tracked]
        return True

    def note_transaction(self, snapshot: Register, start: int) -> None:
        self._transactions.append((snapshot, start, len(state.tape.entries)))

    def note_fixed_draw(self) -> None:
        self._fixed.append(len(state.tape.entries))

    def note_draw(self, generator: Register | None) -> None:
        """Just before a random op is appended."""
        self._random[len(state.tape.entries)] = generator, rng.stream.draws - self._draws

    def cut(self) -> Segment | None:
        """All since `begin`. Its imports and results are settled by `trim`."""
        tape, registry = self._tape, self._registry
        if state.tape is not tape:
            raise NotReplayableError("the pending work was launched in the middle of it")
        behind = {value: x for x, value, _ in self._before if registry.find_storage(x)}
        own, arrivals = Recording([], {}, {}), []
        local: dict[int, int] = {}
        imports: dict[Register, int] = {}

        def locate(value: int, user: int) -> int:
            if value not in local:
                reference = tape.owners[value] if value >= self._start else behind.get(value)
                if reference is None or (register := registry.find_storage(reference)) is None:
                    raise unknown_tensor(tape.sources.get(user))
                local[value] = ~imports.setdefault(register, len(imports))
            return local[value]

        # A checkpoint's ops are copied behind a fence, with their keys.
        keys = {tape.numbers[x][-2:]: how for x, how in self._random.items() if how[0] is None}
        self._fixed_keys.update(tape.numbers[x][-2:] for x in self._fixed)
        for value in range(self._start, len(tape.entries)):
            entry, position = tape.entries[value], len(own.entries)
            if value in tape.inputs:
                if register := registry.find_storage(tape.owners[value]):
                    arrivals.append((position, register.index))
                continue
            if entry is not None:
                entry = (entry[0], *[locate(operand, value) for operand in entry[1:]])
                own.sources[position] = tape.sources.get(value)
                if numbers := tape.numbers.get(value):
                    if entry[0].random and numbers[-2:] in keys:
                        self._random.setdefault(value, keys[numbers[-2:]])
                    if (
                        entry[0].random
                        and value not in self._random
                        and numbers[-2:] not in self._fixed_keys
                    ):
                        raise NotReplayableError(
                            "it computes a random op again, after a read or from a generator"
                        )
                    own.numbers[position] = (
                        (*numbers[:-2], 0, 0) if value in self._random else numbers
                    )
            local[value] = position
            own.entries.append(entry)
        results, order = [], []
        for storage, is_new, is_written, known in self._touched_storages():
            register = registry.add_storage(storage) if is_new else None
            if is_new or is_written:
                register = register or registry.storage(weakref.ref(storage))
                earlier, history, layout = [], storage.history, storage.layout
                while history is not known and history is not None:
                    old, layout, history = history
                    if is_new or history is not known:  # the oldest was there before the segment
                        earlier.append((locate(old, -1), layout))  # type: ignore[arg-type]
                last = locate(storage.value, -1)
                results.append(
                    Result(
                        register,
                        last,
                        storage.layout,
                        is_new,
                        (*reversed(earlier),),
                        layout is not storage.layout,
                    )
                )
        for reference in tape.touched[self._touched :]:
            order += [x.index] if (x := registry.find_storage(reference)) else []
        draws = tuple(Draw(local[value], *how) for value, how in self._random.items())
        drawn = rng.stream.draws - self._draws
        if not (own.entries or results or drawn):
            return None
        exact = [Formula(local[x], i, y.register) for x, i, y in self._formulas if not y.is_pinned]
        own_values = [value for value, position in local.items() if position >= 0]
        place = functools.partial(bisect.bisect_left, own_values)
        transactions = [(x, place(start), place(stop)) for x, start, stop in self._transactions]
        checked = frozenset(local[value] for value in tape.checks if value >= self._start)
        return Segment(
            own, list(imports), results, draws, drawn, exact, transactions, checked, arrivals, order
        )

    def _touched_storages(self) -> list[tuple[Storage, bool, bool, History]]:
        """Those that are alive: whether each is new, whether it is written, and its old history."""
        tape, found = self._tape, {}
        for reference, value, history in self._before:
            if storage := reference():
                found[storage] = (
                    False,
                    storage.history is not history or storage.value != value,
                    history,
                )
        for reference in tape.touched[self._touched :]:
            if (storage := reference()) and storage not in found:
                is_known = self._registry.find_storage(reference) is not None
                is_new = storage.buffer is None and not is_known
                found[storage] = is_new, storage.value != storage.input, None
        return [(storage, *facts) for storage, facts in found.items()]


def trim(events: list[Event], alive: set[int]) -> None:
    """Drops the results that nothing uses, unless they are `alive` at a launch."""
    used: set[int] = set()
    for event in reversed(events):
        if isinstance(event, Segment):
            _trim(event, used, alive)
            used.update(register.index for register in event.imports)
        else:
            used.update(event.registers())
    made: set[int] = set()
    for event in events:
        if isinstance(event, Segment):
            event.spare = [
                x for x in event.spare if x.is_new or x.storage.is_given or x.storage.index in made
            ]
            written = [x.storage.index for x in (*event.results, *event.spare)]
            made.update(written)
            held = dict.fromkeys([*(register.index for register in event.imports), *written])
            # One that was on the tape already, when it was recorded, may not be the next time.
            listed = dict.fromkeys(index for index in event.order if index in held)
            event.order = [*(index for index in held if index not in listed), *listed]
        else:
            made.update(event.registers())


def _trim(segment: Segment, used: set[int], alive: set[int]) -> None:
    results = segment.results
    segment.results = [x for x in results if x.storage.index in used or x.storage.is_given]
    kept = {x.storage for x in segment.results}
    operands = (x for entry in segment.recording.entries if entry for x in entry[1:])
    count = max((~value + 1 for value in operands if value < 0), default=0)
    # The imports that no op reads come last. They are the sources of plain copies.
    copied = dict.fromkeys(v for x in segment.results for v in _values(x) if ~v >= count)
    moved = {value: ~k for k, value in enumerate(copied, count)}
    segment.imports[count:] = [segment.imports[~value] for value in copied]
    segment.spare = [
        x
        for x in results
        if x.storage.index in alive and x.storage not in kept and ~min(_values(x)) < count
    ]
    for i, x in enumerate(segment.results):
        earlier = tuple((moved.get(value, value), layout) for value, layout in x.earlier)
        segment.results[i] = dataclasses.replace(
            x, value=moved.get(x.value, x.value), earlier=earlier
        )


def _values(result: Result) -> list[int]:
    return [*(value for value, _ in result.earlier), result.value]
