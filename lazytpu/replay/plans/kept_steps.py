"""Launches a call's step as the tape would have given it, without putting it on the tape."""

import dataclasses
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lazytpu.execute import barrier
from lazytpu.ir import Recording
from lazytpu.replay.plans.code import Registers
from lazytpu.replay.plans.segments import Placement, Segment
from lazytpu.runtime import buffers
from lazytpu.tape.step import Step, Transaction
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

_buffer_of, _is_checked = map(operator.attrgetter, ("buffer", "is_checked"))


class KeptStep:
    """For a call whose last segment starts on an empty tape, and is followed by the barrier."""

    def __init__(
        self, segment: Segment, placed: Placement, step: Step, registers: Mapping[int, int]
    ) -> None:
        """`registers` has that of each storage, by the id of its weak reference."""
        self._segment, self._placed = segment, placed
        self._values = [value for _, value in self._placed.inputs]
        self._inputs = _picker([index for index, _ in self._placed.inputs])
        self._outputs = _picker([registers[id(weakref.ref(x))] for x in step.destinations])
        self._step = Step(
            self._placed.recording, step.demand, {}, {}, (), is_checked=step.is_checked, memo={}
        )

    @classmethod
    def of(cls, segment: Segment, registers: Mapping[int, int]) -> "KeptStep | None":
        """From the tape, as the barrier is about to take it."""
        step, placed = state.tape.take(with_shardings=False), segment.placement_on_empty_tape()
        outputs = {registers.get(id(weakref.ref(storage))) for storage in step.destinations}
        written = [x for x in segment.results if x.storage.is_given]
        # A given storage that has died by now may outlive another call, and need its write.
        is_whole = all(x.storage.index in outputs and not x.changes_layout for x in written)
        is_alone = placed is not None and step.recording.entries == placed.recording.entries
        return (
            cls(segment, placed, step, registers)
            if placed and is_whole and is_alone and None not in outputs
            else None
        )

    def begin(self, registers: Registers) -> bool:
        """Makes the segment's new storages, unless the step must go through the tape."""
        storages = self._inputs(registers)
        if (
            state.tape.touched
            or barrier.executor.shards
            or (not self._step.is_checked and any(map(_is_checked, storages)))
        ):
            return False
        if not buffers.are_plain(map(_buffer_of, storages)):
            return False
        for index, layout, _, _ in self._placed.new:
            registers[index] = Storage(layout)
        return True

    def launch(self, registers: Registers) -> None:
        """If it is refused, it goes onto the tape, whose barrier recovers what it can."""
        segment, placed, storages = self._segment, self._placed, self._inputs(registers)
        numbers = dict(placed.recording.numbers)
        segment.set_numbers(numbers, placed.values, registers)
        spans = zip(segment.transactions, placed.spans, strict=True)
        step = dataclasses.replace(
            self._step,
            recording=Recording(placed.recording.entries, numbers, placed.recording.sources),
            inputs=dict(zip(self._values, map(_buffer_of, storages), strict=True)),
            owners=dict(zip(self._values, map(weakref.ref, storages), strict=True)),
            destinations=self._outputs(registers),
            transactions=[Transaction(span, registers[x.index]) for (x, _, _), span in spans],
        )
        tape = state.tape
        try:
            barrier.launch_beside_tape(step)
        finally:
            if state.tape is tape:
                segment.append(placed, numbers, registers)


def _picker(indices: Sequence[int]) -> Callable[[Registers], Sequence[Any]]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return lambda registers: [registers[index] for index in indices]
