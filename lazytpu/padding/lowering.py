"""Lowers a symbolic step to a program that serves all sizes up to some bounds."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lazytpu.hlo.value import Value
from lazytpu.ir import Function, Node, TensorType, dtypes
from lazytpu.ir.numbers import Evaluator, GuardSet, Number, StepNumbers
from lazytpu.ir.sharding import Sharding
from lazytpu.ir.types import Shape
from lazytpu.lowering.partitioning import Partitioning
from lazytpu.lowering.program import Lowering
from lazytpu.lowering.target import Target
from lazytpu.padding import growth
from lazytpu.padding.dims import Dims, Variable, variables_in
from lazytpu.padding.rules import attention, contractions, moves  # noqa: F401  (they register the rules)
from lazytpu.padding.rules.axes import Axes
from lazytpu.padding.rules.padder import Padder
from lazytpu.padding.symbolic import Match, SymbolicStep

#: Where, among a step's numbers, a padded program finds the step's `Match`.
MATCH = -1


@dataclass(frozen=True)
class _Table:
    """A constant of several elements that goes with the sizes. Each launch uploads it."""

    elements: bytes | Variable
    dims: Dims
    type: TensorType

    def evaluate(self, numbers: StepNumbers) -> np.ndarray:
        match: Any = numbers[MATCH]
        given = self.elements
        elements = given if isinstance(given, bytes) else match.values[given.index]
        shape, flat = match.shape(self.dims), dtypes.widened_array(elements, self.type.dtype)
        padded = np.zeros(self.type.shape, flat.dtype)
        padded[tuple(map(slice, shape))] = flat.reshape(shape)
        return padded


class PaddedLowering(Lowering):
    """Inputs and outputs have their elements first along each dimension, and padding after."""

    def __init__(
        self,
        function: Function,
        target: Target,
        symbolic: SymbolicStep,
        bounds: Mapping[Variable, int],
        inputs: Mapping[int, Shape],
        match: Match,
        poisons: bool = False,
    ) -> None:
        """`inputs` has the shape of each one that is padded, which is at least its bounds."""
        super().__init__(function, target)
        self._inputs = inputs
        self._symbolic, self._poisons = symbolic, poisons
        numbers: Any = {**self.guards.numbers, MATCH: match}
        self.guards = GuardSet(numbers)
        summed = contractions.summed_in_matrices(x for x, _ in symbolic.counted_modules())
        self._axes = Axes(self.b, symbolic.factoring, bounds, self._scalar, summed)
        #: Those of each value of the function.
        self.dims: dict[int, Dims] = {}
        for position, node in enumerate(function.nodes):
            self.dims.update(zip(node.results, symbolic.result_dims(position), strict=False))

    def partitioned(self, partitioning: Partitioning) -> Partitioning:
        """Left to itself, the compiler could split a dimension that later sizes do not divide."""
        whole, extended = Sharding(partitioning.mesh), growth.extensions(self.function)

        def chosen(x: int) -> Sharding | None:
            """A growing cache stays split as it was, if that is along fixed dimensions."""
            old = partitioning.inputs[extended[x]] if x in extended else whole
            split = [dim for dim, axes in zip(self.dims[x], old.spec, strict=False) if axes]
            return (whole if variables_in(split) else old) if variables_in(self.dims[x]) else None

        pairs = zip(partitioning.outputs, self.function.outputs, strict=True)
        outputs = [known or chosen(x) for known, x in pairs]
        return dataclasses.replace(partitioning, outputs=tuple(outputs))

    def input(self, node: Node) -> tuple[Value, Value]:
        dims, (shape, dtype) = self.dims[node.value], node.op.results[0].type
        argument = self.b.fresh(TensorType(self._inputs.get(node.value, shape), dtype), "input")
        return argument, self._spoiled(self._axes.unpacked(argument, dims, range(len(dims))), dims)

    def results(self, position: int, node: Node, operands: list[Value]) -> list[Value]:
        module, numbers = self._symbolic.module(position), []
        for index, (dtype, number) in enumerate(self._symbolic.numbers(position)):
            evaluate = functools.partial(_of_node, self._symbolic, number, node.value)
            numbers.append(self.b.value(self._number((position, index), evaluate), dtype))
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
        return Number(evaluate, key, frozenset(), self.guards)

    def _scalar(self, variable: Variable, dtype: torch.dtype) -> Value:
        def evaluate(numbers: Any) -> Any:
            size = numbers[MATCH].values[variable.index]
            return dtypes.scalar_of(size, dtype) if type(size) is bytes else size

        return self.b.value(self._number((variable, dtype), evaluate), dtype)

    def _table(self, elements: bytes | Variable, type_: TensorType) -> Value:
        padded = TensorType(self._axes.extents(type_.shape), type_.dtype)
        argument = self.b.fresh(TensorType(padded.shape, dtypes.widened(padded.dtype)), "table")
        self.tables.append((argument, _Table(elements, type_.shape, padded)))
        return argument.to(padded.dtype)


def _of_node(symbolic: SymbolicStep, number: Evaluator, node: int, numbers: Any) -> Any:
    return symbolic.evaluate(number, node, numbers[MATCH].inputs, numbers)
