"""Lowers a graph to a program that serves every step of its template, up to some bounds."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lazytpu.hlo.value import Value
from lazytpu.ir import Function, Node, TensorType, dtypes
from lazytpu.ir.numbers import Assumptions, Evaluator, Guard, Ledger, Number, StepNumbers
from lazytpu.ir.sharding import Sharding
from lazytpu.ir.types import Shape
from lazytpu.lowering.context import Check
from lazytpu.lowering.partitioning import Partitioning
from lazytpu.lowering.program import Lowering
from lazytpu.lowering.target import Target
from lazytpu.padding.dims import Dims, Variable, variables_in
from lazytpu.padding.rules import contractions, moves  # noqa: F401  (they register the rules)
from lazytpu.padding.rules.axes import Axes
from lazytpu.padding.rules.padder import Padder
from lazytpu.padding.skeletons import Size
from lazytpu.padding.templates import Sample, Template

#: Where, among a step's numbers, a padded program finds its variables' values and its fragments.
_SIZES, _FRAGMENTS = -1, -2


def further_numbers(values: Sequence[Size], sample: Sample) -> dict[int, Any]:
    return {_SIZES: values, _FRAGMENTS: sample}


def sample_in(numbers: Mapping[int, Any]) -> Sample:
    return numbers[_FRAGMENTS]


def true_shape(dims: Dims, values: Sequence[Any]) -> Shape:
    return tuple([dim if isinstance(dim, int) else values[dim.index] for dim in dims])


def checks_of(nodes: Sequence[int], sample: Sample) -> tuple[Check, ...]:
    """With this step's sizes in their messages."""
    pairs = zip(nodes, sample, strict=True)
    return tuple(dataclasses.replace(x, node=node) for node, each in pairs for x in each.checks)


def assumptions_of(nodes: Sequence[int], sample: Sample) -> Assumptions:
    """Under which a step with the same ops has the same fragments."""
    found = Assumptions()
    for node, fragment in zip(nodes, sample, strict=True):
        if (assumed := fragment.assumptions) is not None:
            found.constants.update({(node, i): x for (_, i), x in assumed.constants.items()})
            for guard in assumed.guards:
                slots = frozenset((node, index) for _, index in guard.slots)
                found.guards.append(Guard(_at(node, guard.evaluate), guard.expected, slots))
    return found


def _at(node: int, evaluate: Evaluator) -> Evaluator:
    return lambda numbers: evaluate({0: numbers[node]})


@dataclass(frozen=True)
class _Table:
    """A constant of several elements that goes with the sizes. Each launch uploads it."""

    elements: bytes | Variable
    dims: Dims
    type: TensorType

    def evaluate(self, numbers: StepNumbers) -> np.ndarray:
        values: Any = numbers[_SIZES]
        elements = (
            self.elements if isinstance(self.elements, bytes) else values[self.elements.index]
        )
        shape, flat = true_shape(self.dims, values), dtypes.widened_array(elements, self.type.dtype)
        padded = np.zeros(self.type.shape, flat.dtype)
        padded[tuple(map(slice, shape))] = flat.reshape(shape)
        return padded


class PaddedLowering(Lowering):
    """Inputs and outputs have their elements first along each dimension, and padding after."""

    def __init__(
        self,
        graph: Function,
        target: Target,
        template: Template,
        bounds: Mapping[Variable, int],
        inputs: Mapping[int, Shape],
        sample: Sample,
        poisons: bool = False,
    ) -> None:
        """`inputs` has the shape of each one that is padded, which is at least its bounds."""
        super().__init__(graph, target)
        self._inputs = inputs
        self._template, self._sample, self._poisons = template, sample, poisons
        numbers = further_numbers(template.match(sample) or (), sample)
        self.ledger = Ledger({**self.ledger.numbers, **numbers})
        summed = contractions.summed_in_matrices(x for x, _ in template.counted_modules())
        self._axes = Axes(self.b, template.factoring, bounds, self._scalar, summed)
        #: Those of each value of the graph.
        self.dims: dict[int, Dims] = {}
        for position, node in enumerate(graph.nodes):
            self.dims.update(zip(node.results, template.result_dims(position), strict=False))

    def partitioned(self, partitioning: Partitioning) -> Partitioning:
        """Left to itself, the compiler could split a dimension that later sizes do not divide."""
        pairs = zip(partitioning.outputs, self.function.outputs, strict=True)
        whole = Sharding(partitioning.mesh)
        outputs = [known or (whole if variables_in(self.dims[x]) else None) for known, x in pairs]
        return dataclasses.replace(partitioning, outputs=tuple(outputs))

    def input(self, node: Node) -> tuple[Value, Value]:
        dims, (shape, dtype) = self.dims[node.value], node.op.results[0].type
        argument = self.b.fresh(TensorType(self._inputs.get(node.value, shape), dtype), "input")
        return argument, self._spoiled(self._axes.unpacked(argument, dims, range(len(dims))), dims)

    def results(self, position: int, node: Node, operands: list[Value]) -> list[Value]:
        fragment, module = self._sample[position], self._template.module(position)
        numbers = [
            self.b.value(
                self._number((position, index), _of_fragment(position, index, node)), dtype
            )
            for index, (dtype, _) in enumerate(fragment.numbers)
        ]
        made = Padder(self._axes, module, self._table).run(module.main, operands + numbers)
        self.b.status += made[len(node.results) :]
        return [
            self._spoiled(x, self.dims[value]) for x, value in zip(made, node.results, strict=False)
        ]

    def output(self, value: int, x: Value) -> Value:
        return self._axes.packed(x, self.dims[value], range(x.rank))

    def _spoiled(self, x: Value, dims: Dims) -> Value:
        return self._axes.poisoned(x, dims) if self._poisons else x

    def _number(self, key: Any, evaluate: Evaluator) -> Number:
        return Number(evaluate, key, frozenset(), self.ledger)

    def _scalar(self, variable: Variable, dtype: torch.dtype) -> Value:
        def evaluate(numbers: StepNumbers) -> Any:
            size: Any = numbers[_SIZES][variable.index]
            return dtypes.scalar_of(size, dtype) if type(size) is bytes else size

        return self.b.value(self._number((variable, dtype), evaluate), dtype)

    def _table(self, elements: bytes | Variable, type_: TensorType) -> Value:
        padded = TensorType(self._axes.extents(type_.shape), type_.dtype)
        argument = self.b.fresh(TensorType(padded.shape, dtypes.widened(padded.dtype)), "table")
        self.tables.append((argument, _Table(elements, type_.shape, padded)))
        return argument.to(padded.dtype)


def _of_fragment(position: int, index: int, node: Node) -> Evaluator:
    """The running step's own, since a rule may have worked a size into the number."""
    value = node.value

    def evaluate(numbers: Any) -> Any:
        return numbers[_FRAGMENTS][position].numbers[index][1]({0: numbers[value]})

    return evaluate
