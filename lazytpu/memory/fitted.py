"""Turns each run of a step into a run of its plan. Executors take that as any step."""

import bisect
import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from lazytpu.ir import Function, Layout, Node, Recording, primitives
from lazytpu.ir.editing import numbers_in_run
from lazytpu.ir.op import PassedNumber
from lazytpu.ir.sharding import Placement
from lazytpu.memory.planning import Plan
from lazytpu.tape.step import OutputSpec, Step
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

#: The wide values that have been left pending. They stay so until they are read.
postponed: weakref.WeakSet[Storage] = weakref.WeakSet()


class Fitted:
    """It holds no buffer."""

    def __init__(self, plan: Plan, out_spec: OutputSpec) -> None:
        self.plan, self._memo = plan, dict[Any, Any]()
        function = _with_late_inputs(plan.editor.function)
        recording, origins = Recording([], {}, {}), plan.editor.origins
        own = self._own = recording.inline(function, {})
        self._entries, self._inputs = recording.entries, function.inputs
        #: The step's node behind each node here.
        self._origins = {own[x.value]: origins.get(x.value, x) for x in function.nodes}
        self._numbered = [node for node in function.nodes if node.numbers]
        ops = [(own[x.value], origins.get(x.value, x).value) for x in function.nodes if x.operands]
        self._starts = [value for value, _ in ops] + [len(self._entries)]
        self._reached = [*itertools.accumulate((value for _, value in ops), max)]
        self._kept = [i for i in range(len(out_spec.outputs)) if i not in plan.deferred]
        self._assumed = [
            (x.slot, x)
            for node in plan.assumed
            for x in plan.editor.numbers_of(node)
            if isinstance(x, PassedNumber)
        ]
        placement, extra = out_spec.placement, len(function.outputs) - len(self._kept)
        updates = [(own[a], own[b]) for a, b in function.updates or () if a in own and b in own]
        self._out_spec = OutputSpec(
            tuple(own[x] for x in function.outputs),
            tuple(own.get(donor) for donor in plan.donors),  # type: ignore[arg-type]
            tuple(sorted(own[x] for x in function.effects)),
            placement
            and Placement(
                tuple(sorted((own[x], how) for x, how in placement.inputs if x in own)),
                (*(placement.outputs[i] for i in self._kept), *[None] * extra),
            ),
            None if function.updates is None else tuple(updates),
        )

    def serves(self, step: Step) -> bool:
        numbers = step.recording.numbers
        return all(numbers[node][index] == number for (node, index), number in self._assumed)

    def origin(self, node: Node) -> Node:
        return self._origins[node.value]

    def _numbers(self, node: Node, step: Step) -> Sequence[Any]:
        numbers = step.recording.numbers
        is_new = node.value in self.plan.editor.origins
        return numbers_in_run(node, numbers) if is_new else numbers[node.value]

    def _place(self, value: int) -> int:
        """Where the work begins that the step has from this value on."""
        return self._starts[bisect.bisect_left(self._reached, value)]

    def step_for(self, step: Step) -> Step:
        own, sources = self._own, step.recording.sources
        recording = Recording(
            self._entries,
            {own[node.value]: self._numbers(node, step) for node in self._numbered},
            {value: sources.get(node.value) for value, node in self._origins.items()},
        )
        destinations = list(step.destinations)
        if self.plan.deferred:
            extra = map(recording.type_of, self._out_spec.outputs[len(self._kept) :])
            destinations = [destinations[i] for i in self._kept]
            destinations += [Storage(Layout.contiguous(*type_)) for type_ in extra]
        inputs = {own[x]: step.inputs[x] for x in self._inputs}

        def commit(buffers: Iterable[Any]) -> None:
            state.commit(dataclasses.replace(step, destinations=destinations), buffers)
            # `last_graph()` names a storage by its value. A stage among ranks has no storages.
            for storage, value in zip(destinations, self._out_spec.outputs, strict=False):
                storage.value = value
            if self.plan.recipe is not None:
                self._carry_over(self.plan.recipe, step, destinations, inputs)

        transactions = [
            dataclasses.replace(x, values=range(*map(self._place, (x.values.start, x.values.stop))))
            for x in step.transactions
        ]
        return dataclasses.replace(
            step,
            recording=recording,
            out_spec=self._out_spec,
            inputs=inputs,
            owners={own[x]: step.owners[x] for x in self._inputs if x in step.owners},
            destinations=destinations,
            transactions=transactions,
            on_results=commit,
            memo=self._memo,
            savings=self.plan if self.plan.saves else None,
        )

    def _carry_over(
        self, recipe: Function, step: Step, results: Sequence[Storage], inputs: dict[int, Any]
    ) -> None:
        """Records the recipe on the new tape, and points the deferred storages at its outputs."""
        tape, plan = state.tape, self.plan
        holders = dict(zip(plan.recipe_sources, results, strict=True))
        arguments = {}
        for value in recipe.inputs:
            if (storage := holders.get(value)) is None:
                buffer = inputs.get(self._own.get(value, -1), step.inputs[value])
                storage = step.owners[value]()
                if storage is None or storage.buffer is not buffer:
                    storage = Storage(Layout.contiguous(*recipe.types[value]), buffer)
            arguments[value] = tape.contents(storage)
        nodes = [
            Node(x.value, x.op, x.operands, self._numbers(x, step), x.source) if x.numbers else x
            for x in recipe.nodes
        ]
        values = tape.inline(dataclasses.replace(recipe, nodes=tuple(nodes)), arguments)
        for position, value in zip(plan.deferred, recipe.outputs, strict=True):
            storage = step.destinations[position]
            storage.value, storage.epoch = values[value], tape.epoch
            storage.buffer = storage.history = None
            tape.touched.append(weakref.ref(storage))
            if position in plan.wide:
                postponed.add(storage)


def _with_late_inputs(function: Function) -> Function:
    """Each just before its first use, so that what else was on the tape leaves no trace."""
    olds = {old for old, _ in function.updates or ()}.union(function.outputs)
    nodes = [x for x in function.nodes if x.op.target != primitives.INPUT or x.value in olds]
    return Function.of(nodes, function.outputs, function.effects, (), function.updates)
