"""The one graph type. A step, a decomposition, a loop's body and a piece are each a `Function`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from lazytpu.ir.op import Op, PassedNumber, PyNumber, passed_number
from lazytpu.ir.primitives import INPUT, input_op
from lazytpu.ir.source import FORWARD, RawSource
from lazytpu.ir.types import Layout, TensorType

Updates = tuple[tuple[int, int], ...]
"""The old and the new value of each in-place update that a failed check must prevent."""


@dataclass(slots=True)
class Node:
    value: int
    """Its first result. Further results follow on from it."""
    op: Op
    operands: tuple[int, ...]
    numbers: Sequence[PyNumber]
    source: RawSource | None

    @classmethod
    def input(cls, value: int, type_: TensorType, source: RawSource | None = None) -> Node:
        return cls(value, input_op(Layout.contiguous(*type_)), (), (), source)

    @property
    def results(self) -> range:
        return range(self.value, self.value + len(self.op.results))

    @property
    def phase(self) -> str:
        return self.source[-1] if self.source else FORWARD


@dataclass(frozen=True, eq=False)
class Function:
    """Nodes in an order in which every operand comes before its users.

    Each value is made by a node, and an input by an `input` node. A slice keeps the values of what
    it was cut from; `Recording.inline` renumbers. Functions are equal if their ops, wiring and
    built-in numbers are, whatever their values are called and whichever lines they came from.
    """

    inputs: tuple[int, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    effects: tuple[int, ...] = ()
    """The nodes that run even if nothing reads them: checks of values, and collectives."""
    updates: Updates | None = None
    """Unless it is `None`, the program is gated: see `lowering/gates.py`."""

    @classmethod
    def of(
        cls,
        nodes: Iterable[Node],
        outputs: Iterable[int],
        effects: Iterable[int] = (),
        inputs: Iterable[int] = (),
        updates: Updates | None = None,
    ) -> Function:
        """Those of `nodes` that the outputs and effects depend on.

        A value that they read and do not make becomes an input, just before its first use.
        `inputs` names input nodes that come first among the inputs, even if nothing reads them.
        """
        outputs, effects, inputs = tuple(outputs), tuple(effects), tuple(inputs)
        needed, kept = {*outputs, *effects, *inputs}, []
        for node in reversed(list(nodes)):
            if node.value in needed or not needed.isdisjoint(node.results):
                needed.update(node.operands)
                kept.append(node)
        closed = tuple(_with_inputs(reversed(kept)))
        found = (node.value for node in closed if node.op.target == INPUT)
        return cls((*dict.fromkeys((*inputs, *found)),), closed, outputs, effects, updates)

    def slice(
        self, outputs: Iterable[int], effects: Iterable[int] = (), inputs: Iterable[int] = ()
    ) -> Function:
        """The part that these outputs and effects depend on. `inputs` is as for `of`."""
        return Function.of(self.nodes, outputs, effects, inputs)

    def renumbered(self) -> Function:
        """With values that count from 0, so that equal functions have equal nodes."""
        made = (x for node in self.nodes for x in (node.value, *node.results))
        own = {value: i for i, value in enumerate(dict.fromkeys(made))}.__getitem__
        nodes = (
            Node(own(x.value), x.op, (*map(own, x.operands),), x.numbers, x.source)
            for x in self.nodes
        )
        inputs, outputs, effects = (
            (*map(own, x),) for x in (self.inputs, self.outputs, self.effects)
        )
        return Function(inputs, (*nodes,), outputs, effects)

    def with_numbers_passed(self, first_slot: int = 0) -> tuple[Function, list[PyNumber]]:
        """The function with its numbers taken from the node that holds it, and those numbers.

        A random node's key stays built in, as a label for its draws.
        """
        numbers: list[PyNumber] = []
        nodes = []
        for node in self.nodes:
            if count := len(node.numbers) - 2 * node.op.random:
                slots = enumerate(node.numbers[:count], first_slot + len(numbers))
                numbers += node.numbers[:count]
                passed = [*(passed_number(x, slot) for slot, x in slots), *node.numbers[count:]]
                node = Node(node.value, node.op, node.operands, passed, node.source)
            nodes.append(node)
        return dataclasses.replace(self, nodes=tuple(nodes)), numbers

    @functools.cached_property
    def types(self) -> dict[int, TensorType]:
        return {
            value: layout.type
            for node in self.nodes
            for value, layout in enumerate(node.op.results, node.value)
        }

    @property
    def draws(self) -> bool:
        return any(node.op.random for node in self.nodes)

    @property
    def can_fail(self) -> bool:
        return any(node.op.can_fail for node in self.nodes)

    def largest(self) -> Node:
        def size(node: Node) -> tuple[bool, int]:
            return node.op.target != INPUT, sum(layout.type.nbytes for layout in node.op.results)

        return max(self.nodes, key=size)

    @functools.cached_property
    def _structure(self) -> Hashable:
        made = (x for node in self.nodes for x in (node.value, *node.results))
        index = {value: i for i, value in enumerate(dict.fromkeys((*self.inputs, *made)))}.get
        nodes = [
            (node.op, index(node.value), *map(index, node.operands), *map(_built_in, node.numbers))
            for node in self.nodes
        ]
        updates = None if self.updates is None else tuple((*map(index, x),) for x in self.updates)
        return (*nodes,), (*map(index, self.outputs),), (*map(index, self.effects),), updates

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self._structure == other._structure

    def __hash__(self) -> int:
        return hash(self._structure)

    def __repr__(self) -> str:
        return f"<{len(self.nodes) - len(self.inputs)} ops>"


def _with_inputs(nodes: Iterable[Node]) -> Iterator[Node]:
    made: set[int] = set()
    for node in nodes:
        if not made.issuperset(node.operands):
            for value, type_ in zip(node.operands, node.op.operands, strict=True):
                if value not in made:
                    made.add(value)
                    yield Node.input(value, type_, node.source)
        made.update(node.results)
        yield node


def _built_in(number: PyNumber) -> object:
    """As text, since `0.0 == -0.0` and `1 == 1.0`. A passed number has only a slot and a type."""
    return (number.slot, type(number)) if isinstance(number, PassedNumber) else repr(number)
