"""Runs a step as a sequence of smaller steps, which are cut from its `Function`.

A `Remainder` and its `Stage`s depend only on the step's key, so they can be cached. A `Progress`
holds the buffers and numbers of one run.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

from lazytpu.ir import Function, Node, Recording
from lazytpu.tape.step import OutputSpec, Step
from lazytpu.tape.tape import state


@dataclasses.dataclass(eq=False)
class Remainder:
    """The nodes of a step that have not run yet. Inputs are not among them."""

    whole: Function
    out_spec: OutputSpec
    nodes: Sequence[Node]

    @functools.cached_property
    def needs(self) -> set[int]:
        """The values that its nodes read, and those that the step must produce."""
        return {x for node in self.nodes for x in node.operands}.union(self.out_spec.outputs)


R = TypeVar("R", bound=Remainder)


class Stage(Generic[R]):
    """Some of a remainder's nodes, in the given order, as a recording of their own.

    Only the last stage donates, since a later one may read the same inputs, or fail.
    """

    def __init__(self, source: R, nodes: Sequence[Node], is_last: bool = False) -> None:
        made, whole = {x for node in nodes for x in node.results}, source.out_spec
        taken = {node.value for node in nodes}
        #: What is left after it, and the step's outputs that it gives, by position, if it is last.
        self.rest = None if is_last else _without(source, taken)
        self.positions = [*_left_to_last(source, made)] if is_last else []
        self._whole, closed = whole, Function.of(nodes, (), taken)
        unread = {whole.outputs[i] for i in self.positions}.difference(made, closed.inputs)
        copied = [Node.input(value, source.whole.types[value]) for value in sorted(unread)]
        self.function = Function.of([*closed.nodes, *copied], unread, taken)
        recording = Recording([], {}, {})
        #: Its own value for each of the step's.
        own = self.values = recording.inline(self.function, {})
        self.entries = recording.entries
        self.positions.sort(key=lambda i: own[whole.outputs[i]])
        self._checks = tuple(sorted(own[x] for x in whole.checks if x in taken))
        updates = [(own[a], own[b]) for a, b in whole.updates or () if a in own and b in made]
        #: If the step is gated then every stage is, so that a failure is handed on.
        self._updates = None if whole.updates is None else tuple(sorted(updates))
        #: The step's value for each of its results that a later stage needs.
        self.handed_on = {own[x]: x for x in made & self.rest.needs} if self.rest else {}

    def out_spec_with(self, outputs: Iterable[int]) -> OutputSpec:
        """For a stage that is not the last. `outputs` must include `handed_on`."""
        outputs = tuple(sorted(outputs))
        return OutputSpec(outputs, (None,) * len(outputs), self._checks, None, self._updates)

    @functools.cached_property
    def out_spec(self) -> OutputSpec:
        if self.rest:
            return self.out_spec_with(self.handed_on)
        outputs = tuple(self.values[self._whole.outputs[i]] for i in self.positions)
        donors = [self._whole.donors[i] for i in self.positions]
        own_donors = tuple(None if donor is None else self.values.get(donor) for donor in donors)
        return OutputSpec(outputs, own_donors, self._checks, None, self._updates)


def _without(source: R, taken: set[int]) -> R:
    return dataclasses.replace(source, nodes=[x for x in source.nodes if x.value not in taken])


def _left_to_last(source: Remainder, made: set[int]) -> Iterable[int]:
    """Outputs that earlier stages made need only second copies: no two storages share a buffer."""
    due = made.union(source.whole.inputs)
    for position, value in enumerate(source.out_spec.outputs):
        if value in due:
            yield position
        due.add(value)


class Progress:
    """One run of a step in stages. Storages keep their old values until the last is launched."""

    def __init__(self, step: Step) -> None:
        self._step, self.has_launched = step, False
        #: The buffer of each value that earlier stages have made, while it is needed.
        self._made: dict[int, Any] = {}

    def step_for(self, stage: Stage[Any], out_spec: OutputSpec) -> Step:
        """An executor runs it like any step. Its results go to later stages, or to the storages."""
        whole, made, own = self._step, self._made, stage.values
        numbers, sources = whole.recording.numbers, whole.recording.sources
        recording = Recording(
            stage.entries,
            {own[node.value]: numbers[node.value] for node in stage.function.nodes if node.numbers},
            {own[node.value]: sources.get(node.value) for node in stage.function.nodes},
        )
        inputs = stage.function.inputs
        return Step(
            recording,
            out_spec,
            {own[x]: made[x] if x in made else whole.inputs[x] for x in inputs},
            {own[x]: whole.owners[x] for x in inputs if x in whole.owners},
            (),
            whole=whole,
            is_continued=self.has_launched,
            on_results=functools.partial(self._take, stage, out_spec),
        )

    def _take(self, stage: Stage[Any], out_spec: OutputSpec, results: Iterable[Any]) -> None:
        if stage.rest is None:
            fresh = dict(zip(stage.positions, results, strict=True))
            outputs = enumerate(self._step.out_spec.outputs)
            state.commit(
                self._step, [fresh[i] if i in fresh else self._made[x] for i, x in outputs]
            )
        else:
            fresh = dict(zip(out_spec.outputs, results, strict=True))
            kept = {value: held for value, held in self._made.items() if value in stage.rest.needs}
            self._made = kept | {value: fresh[own] for own, value in stage.handed_on.items()}
            self.has_launched |= bool(out_spec.outputs or out_spec.checks)
