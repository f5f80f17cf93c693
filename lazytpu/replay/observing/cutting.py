"""Cuts what a run puts on the tape into segments, between the calls that stay live."""

import weakref
from typing import Any

from lazytpu.ir import Layout, Recording
from lazytpu.record import rng
from lazytpu.replay.observing.registry import Registry, unknown_tensor
from lazytpu.replay.plans.segments import Draw, Result, Segment
from lazytpu.replay.plans.templates import Register, registers_in
from lazytpu.replay.plans.transcript import Event
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state


class DisturbedError(NotReplayableError):
    """The run says nothing of the function, because of something else that happened."""


class Cutter:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        #: For each segment, the storage behind each of its imports.
        self._imports: dict[int, list[Register]] = {}
        self._tape: Any = None
        self.begin()
        given = [value for each, value, _ in self._before if registry.find_storage(each)]
        #: Two given storages with one value cannot be told apart by the ops that read them.
        self.is_ambiguous = len(set(given)) < len(given)

    def begin(self) -> None:
        tape = state.tape
        references = tape.touched
        if tape is self._tape:
            references = [x for x, _, _ in self._before] + tape.touched[self._touched :]
        alive = {id(x): (x, s) for x in references if (s := x()) and s.epoch is tape.epoch}
        self._before: list[tuple[weakref.ref[Storage], int, Layout]] = [
            (reference, storage.value, storage.layout) for reference, storage in alive.values()
        ]
        self._tape, self._start, self._draws = tape, len(tape.entries), rng.stream.draws
        self._touched: int = len(tape.touched)
        self._random: dict[int, tuple[Register | None, int]] = {}

    def note_draw(self, generator: Register | None) -> None:
        """Just before a random op is appended."""
        self._random[len(state.tape.entries)] = generator, rng.stream.draws - self._draws

    def cut(self) -> Segment | None:
        """All since `begin`. Its imports and results are settled by `trim`."""
        tape, registry = self._tape, self._registry
        if state.tape is not tape:
            raise DisturbedError("the pending work was launched in the middle of it")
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
                    own.numbers[position] = (
                        (*numbers[:-2], 0, 0) if value in self._random else numbers
                    )
            local[value] = position
            own.entries.append(entry)
        results, order = [], []
        for storage, is_new, is_written in self._touched_storages():
            register = registry.add_storage(storage) if is_new else None
            if is_new or is_written:
                register = register or registry.storage(weakref.ref(storage))
                results.append(Result(register, locate(storage.value, -1), storage.layout, is_new))
        for reference in tape.touched[self._touched :]:
            order += [x.index] if (x := registry.find_storage(reference)) else []
        draws = tuple(Draw(local[value], *how) for value, how in self._random.items())
        drawn = rng.stream.draws - self._draws
        if not (own.entries or results or drawn):
            return None
        return Segment(own, list(imports), results, draws, drawn, arrivals, order)

    def _touched_storages(self) -> list[tuple[Storage, bool, bool]]:
        """Those that are alive, with whether each is new, and whether it has been written."""
        tape, found = self._tape, {}
        for reference, value, layout in self._before:
            if storage := reference():
                found[storage] = False, (storage.value, storage.layout) != (value, layout)
        for reference in tape.touched[self._touched :]:
            if (storage := reference()) and storage not in found:
                is_known = self._registry.find_storage(reference) is not None
                is_new = storage.buffer is None and not is_known
                found[storage] = is_new, storage.value != storage.input
        return [(storage, *facts) for storage, facts in found.items()]


def trim(events: list[Event], used: set[int], alive: set[int], given: int) -> None:
    """Drops the results that nothing uses, unless they are `alive` at a launch."""
    for event in reversed(events):
        if isinstance(event, Segment):
            _trim(event, used, alive, given)
            used.update(register.index for register in event.imports)
        else:
            used.update(registers_in(event))
    made = set(range(given))
    for event in events:
        if isinstance(event, Segment):
            event.spare = [x for x in event.spare if x.is_new or x.storage.index in made]
            written = [x.storage.index for x in (*event.results, *event.spare)]
            made.update(written)
            held = dict.fromkeys([*(register.index for register in event.imports), *written])
            # One that was on the tape already, when it was recorded, may not be the next time.
            listed = dict.fromkeys(index for index in event.order if index in held)
            event.order = [*(index for index in held if index not in listed), *listed]
        else:
            made.update(registers_in(event))


def _trim(segment: Segment, used: set[int], alive: set[int], given: int) -> None:
    results = segment.results
    segment.results = [x for x in results if x.storage.index in used or x.storage.index < given]
    kept = {x.storage for x in segment.results}
    operands = (x for entry in segment.recording.entries if entry for x in entry[1:])
    count = max((~value + 1 for value in operands if value < 0), default=0)
    # The imports that no op reads come last. They are the sources of plain copies.
    copied = dict.fromkeys(x.value for x in segment.results if ~x.value >= count)
    moved = {value: ~k for k, value in enumerate(copied, count)}
    segment.imports[count:] = [segment.imports[~value] for value in copied]
    segment.spare = [
        x
        for x in results
        if x.storage.index in alive and x.storage not in kept and ~x.value < count
    ]
    segment.results = [
        Result(x.storage, moved.get(x.value, x.value), x.layout, x.is_new) for x in segment.results
    ]
