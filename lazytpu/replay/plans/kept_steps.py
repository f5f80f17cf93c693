"""Launches a call's last segment without putting it on the tape, once its step is known."""

import dataclasses
import operator
import weakref
from typing import Any

from lazytpu.execute import barrier
from lazytpu.ir import Recording
from lazytpu.replay.plans.segments import Bound, buffer_of, picker
from lazytpu.tape import sharded
from lazytpu.tape.step import Step
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

_is_checked = operator.attrgetter("is_checked")


def finish(bound: Bound) -> None:
    """Launches the segment with the pending work, or else appends it. A barrier must follow."""
    tape, placed = state.tape, bound.placed
    earlier = tape.live_storages()
    if not barrier.executor.is_alone or (earlier and not {*earlier}.isdisjoint(bound.storages)):
        return bound.append()
    is_checked = tape.reads_checked or any(map(_is_checked, placed.pick_inputs(bound.storages)))
    facts = [(x.value, x.input, x.layout, x.history, getattr(x, "mark", None)) for x in earlier]
    key = [*tape.entries], [*tape.checks], is_checked, facts
    if placed.kept is None or placed.kept[0] != key:
        placed.kept = key, *_append_and_keep(bound, earlier)
        return None
    try:
        if placed.kept[1] is not None:
            barrier.launch_beside_tape(_step(bound, earlier, *placed.kept[1:]))
    finally:
        if state.tape is tape:  # the barrier recovers what it can of a step that is refused
            bound.append()


def _append_and_keep(bound: Bound, earlier: list[Storage]) -> tuple[Step | None, Any]:
    """Gives the step that the tape then holds, and what picks its outputs from the storages."""
    old: Any = [
        (weakref.ref(bound.storages[i]), x) for i, is_new, x in bound.placed.results if not is_new
    ]
    keeps_layouts = all(storage().layout is writes[-1][1] for storage, writes in old)
    bound.append()
    positions = {id(weakref.ref(x)): i for i, x in enumerate(bound.storages + earlier)}
    bound.storages.clear()  # what only it holds is no output
    length, step = len(state.tape.entries), state.tape.take(barrier.executor.shards)
    # A written storage that has died by now may outlive another call, and need its write.
    if not (keeps_layouts and all(x() for x, _ in old)) or length < len(state.tape.entries):
        return None, None
    recording = Recording([*step.recording.entries], {}, {})
    kept = Step(recording, step.demand, {}, {}, (), is_checked=step.is_checked, memo={})
    return kept, picker([positions[id(weakref.ref(x))] for x in step.destinations])


def _step(bound: Bound, earlier: list[Storage], kept: Step, pick_outputs: Any) -> Step:
    """The step that the tape would give if the segment were on it."""
    tape, (placed, numbers, storages, transactions) = state.tape, bound
    read, outputs = placed.pick_inputs(storages), pick_outputs(storages + earlier)
    inputs, owners, sources = {**tape.inputs}, {**tape.owners}, placed.recording.sources
    inputs.update(zip(placed.inputs, map(buffer_of, read), strict=True))
    owners.update(zip(placed.inputs, map(weakref.ref, read), strict=True))
    if tape.entries:
        numbers, sources = tape.numbers | numbers, tape.sources | sources
    placement = sharded.placement_of(inputs, outputs) if barrier.executor.shards else None
    if placement != kept.demand.placement:
        kept.demand = dataclasses.replace(kept.demand, placement=placement)
    step = dataclasses.replace(kept, inputs=inputs, owners=owners, destinations=outputs)
    step.recording = Recording(kept.recording.entries, numbers, sources)
    step.transactions = tape.transactions + transactions
    return step
