"""A step lowered once on symbolic sizes, which then serves each step that passes its guards.

It is made from several samples. Sizes that are equal in all of them are one variable, and those
that never change are fixed. Both are guards too, so nothing is taken on trust.
"""

import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lazytpu.hlo.builder import ids
from lazytpu.ir import Node, Op, sizes, structure
from lazytpu.ir.instructions import Block, Module
from lazytpu.ir.numbers import Assumptions, Evaluator, Guard, GuardSet, Number, Slot, StepNumbers
from lazytpu.ir.primitives import INPUT
from lazytpu.ir.sizes import Column, DivergedError, SizeEnv
from lazytpu.ir.types import Shape
from lazytpu.lowering.context import Check, Context
from lazytpu.lowering.program import lower_node
from lazytpu.lowering.target import Target
from lazytpu.padding.dims import Dims, Factoring, Variable, variables_in
from lazytpu.padding.modules import with_variables


class Sample(NamedTuple):
    """One step. The lists have an element for each of its nodes."""

    nodes: Sequence[int]
    ops: Sequence[Op]
    sizes: Sequence[tuple[Any, ...]]
    numbers: StepNumbers


class Match(NamedTuple):
    """What a symbolic step's formulas give for one step."""

    inputs: Sequence[Any]
    values: Sequence[Any]
    """Those of the variables."""
    assumptions: Assumptions
    """Under which a step with the same ops and other numbers has the same match."""

    def shape(self, dims: Dims) -> Shape:
        return tuple([dim if isinstance(dim, int) else self.values[dim.index] for dim in dims])


@dataclass
class _Part:
    """The lowering of the nodes that were equal in every sample. It calls its node 0."""

    module: Module
    """It takes the operands and then `numbers`, and gives the results and then the status."""
    numbers: list[tuple[torch.dtype, Evaluator]]
    checks: list[Check]
    assumptions: Assumptions
    """Its constants may be symbolic."""


class _NodeGuards(GuardSet):
    """For one node. A number that a rule builds in, such as an offset, can be symbolic."""

    def __init__(self, rows: Sequence[Sequence[Any]], env: SizeEnv, symbol: Any) -> None:
        self._columns, self._env, self._symbol = [*zip(*rows, strict=True)], env, symbol
        varying = [i for i, column in enumerate(self._columns) if len({*map(repr, column)}) > 1]
        self._integers = {i for i in varying if symbol and type(rows[0][i]) is int}
        dynamic = frozenset((0, i) for i in varying if i not in self._integers)
        super().__init__({0: rows[0]}, Assumptions(dynamic))

    def value_of(self, number: Number) -> Any:
        return self._env.call_with(self._env.sample(0), number.evaluate, self.numbers)

    def pin(self, number: Number) -> Any:
        slot, *_ = number.slots
        if number.key != slot or not self._symbol:  # a condition, which other values may meet
            return super().pin(number)
        value = self.assumptions.constants[slot] = self._symbol(slot[1], self._columns[slot[1]])
        return value

    def specialize(self, number: Number) -> Number:
        row = list(self.numbers[0])
        for index in self._integers.intersection(index for _, index in number.slots):
            row[index] = self._symbol(index, self._columns[index])
        return GuardSet({0: row}, self.assumptions).specialize(number)


class SymbolicStep:
    def __init__(
        self, samples: Sequence[Sample], target: Target, all_but: Container[int] | None = None
    ) -> None:
        """Raises `DivergedError` unless all samples take the first one's path through the rules.

        With `all_but`, each other size above 1 is a variable, though it has not changed.
        """
        self._samples, self._target, self._all_but = samples, target, all_but
        self._env, self._nodes = SizeEnv(len(samples)), samples[0].nodes
        #: Where a step has each input: among numbers or among sizes, at which node and index.
        self._sources: list[tuple[bool, int, int]] = []
        self._variables: dict[tuple[type, Column], tuple[Variable, Any]] = {}
        self._parts: list[_Part] = []
        #: For each node, the index of its part.
        self._groups: list[int] = []
        expected: list[tuple[Any, ...]] = []
        known: dict[Hashable, int] = {}
        for position, node in enumerate(self._nodes):
            rows = [sample.numbers.get(node, ()) for sample in samples]
            unkeyed = [row[:-2] for row in rows] if samples[0].ops[position].random else rows
            key = *(sample.ops[position] for sample in samples), repr(unkeyed)
            self._groups.append(known.setdefault(key, len(known)))
            if len(known) > len(self._parts):
                try:
                    expected.append(self._add_part(position, rows))
                except DivergedError as error:
                    error.node = node
                    raise
        constants = {
            (node, index): value
            for node, part in self._each()
            for (_, index), value in part.assumptions.constants.items()
        }
        self._slots: list[Slot] = list(constants)
        self._guards = [(node, x) for node, part in self._each() for x in part.assumptions.guards]
        self._checks = [(node, x) for node, part in self._each() for x in part.checks]
        formulas = [formula for _, formula in self._variables.values()]
        self._evaluate = self._env.compile((expected, [*constants.values()], formulas))
        #: Each variable's value in each sample.
        self.history = {x: column for (_, column), (x, _) in self._variables.items()}
        if not all(agrees := [self.match(sample) is not None for sample in samples]):
            raise DivergedError(agrees)
        del self._samples

    def _each(self) -> list[tuple[int, _Part]]:
        return [(node, self._parts[x]) for node, x in zip(self._nodes, self._groups, strict=True)]

    def _is_variable(self, column: Column) -> bool:
        if self._all_but is None:
            return column.count(column[0]) < len(column)
        return type(column[0]) is int and column[0] > 1 and column[0] not in self._all_but

    def _symbol(self, is_number: bool, position: int, index: int, column: Column) -> Any:
        if not self._is_variable(column):
            return column[0]
        size = self._env.symbol(column)
        if len(self._env.inputs) > len(self._sources):
            self._sources.append((is_number, position, index))
        return size

    def _add_part(self, position: int, rows: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        """Gives the op's sizes, with symbols for those that vary."""
        op = self._samples[0].ops[position]
        columns = zip(*(sample.sizes[position] for sample in self._samples), strict=True)
        symbols = [self._symbol(False, position, *pair) for pair in enumerate(columns)]
        varies = any(type(x) is sizes.Size for x in symbols)
        try:
            guards = _NodeGuards(rows, self._env, functools.partial(self._symbol, True, position))
            part = self._lower(structure.with_sizes(op, symbols) if varies else op, guards)
        except DivergedError:
            raise
        except Exception:  # the rule needs plain integers, or fails on them too
            for symbol in symbols:
                sizes.pinned(symbol)
            part = self._lower(op, _NodeGuards(rows, self._env, None))
        self._parts.append(part)
        return tuple(symbols)

    def _lower(self, op: Op, guards: GuardSet) -> _Part:
        b = Context(self._target, any_size=True)
        if op.target == INPUT:
            operands = results = [b.fresh(op.results[0].type)]
        else:
            operands = [b.fresh(type_) for type_ in op.operands]
            results = lower_node(b, guards, Node(0, op, (), guards.numbers[0], None), operands)
        scalars = b.packer.scalars()
        arguments = ids([*operands, *(value for value, _ in scalars)])
        main = Block(arguments, b.instructions, ids(results + b.status))
        module = with_variables(Module(main, b.types), self._variable)
        numbers = [(value.dtype, evaluate) for value, evaluate in scalars]
        return _Part(module, numbers, b.checks, guards.assumptions)

    def _variable(self, size: Any) -> Any:
        """Its variable, or its value if it is fixed."""
        column = size.column if type(size) is sizes.Size else (size,)
        if not self._is_variable(column):
            return sizes.pinned(size)
        new = Variable(len(self._variables)), size
        variable, first = self._variables.setdefault((type(column[0]), column), new)
        sizes.pinned(first is size or sizes.lift(operator.eq, first, size))
        return variable

    def match(self, sample: Sample) -> Match | None:
        """For a step with the same structure, if it passes the guards."""
        nodes, numbers = self._nodes, sample.numbers
        inputs = [
            (numbers[nodes[position]] if is_number else sample.sizes[position])[index]
            for is_number, position, index in self._sources
        ]
        if (evaluated := self._evaluate(inputs)) is None:
            return None
        expected, constants, values = evaluated
        if [expected[group] for group in self._groups] != sample.sizes:
            return None
        assumptions = Assumptions(constants=dict(zip(self._slots, constants, strict=True)))
        for node, guard in self._guards:
            evaluate = functools.partial(self.evaluate, guard.evaluate, node, inputs)
            slots = frozenset([(node, index) for _, index in guard.slots])
            assumptions.guards.append(Guard(evaluate, guard.expected, slots))
        return Match(inputs, values, assumptions) if assumptions.hold(numbers) else None

    def evaluate(
        self, number: Evaluator, node: int, inputs: Sequence[Any], numbers: StepNumbers
    ) -> Any:
        """One of a part's numbers, into which a rule may have worked a size."""
        return self._env.call_with(inputs, number, {0: numbers[node]})

    def checks(self, match: Match) -> tuple[Check, ...]:
        """With this step's sizes in their messages."""
        return tuple(
            dataclasses.replace(x, node=node, message=self._env.completed(x.message, match.inputs))
            for node, x in self._checks
        )

    def module(self, position: int) -> Module:
        return self._parts[self._groups[position]].module

    def numbers(self, position: int) -> list[tuple[torch.dtype, Evaluator]]:
        return self._parts[self._groups[position]].numbers

    def result_dims(self, position: int) -> list[Dims]:
        module = self.module(position)
        return [module.types[id_].shape for id_ in module.main.results]

    def counted_modules(self) -> list[tuple[Module, int]]:
        return [(self._parts[group].module, n) for group, n in Counter(self._groups).items()]

    @functools.cached_property
    def factoring(self) -> Factoring:
        return Factoring(part.module for part in self._parts)

    @functools.cached_property
    def dimensions(self) -> list[Variable]:
        """The variables that need a bound. A product of others has theirs."""
        found = variables_in(*(x.shape for part in self._parts for x in part.module.types))
        return [x for x in dict.fromkeys(found) if not self.factoring.is_product(x)]
