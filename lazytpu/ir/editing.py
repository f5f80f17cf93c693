"""Makes a new function of a step's. Its new nodes take their numbers and lines from the step's."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

from lazytpu.ir.function import Function, Node
from lazytpu.ir.numbers import StepNumbers
from lazytpu.ir.op import Op, PassedNumber, PyNumber, passed_number
from lazytpu.ir.random_keys import later_word


class Editor:
    """In one pass, `keep` or replace each of `nodes()`, and then `finish`.

    The step's nodes keep their values. A new node's numbers are constants, or else passed numbers
    whose slot is one of the step's, so that the result serves each run of the step.
    """

    def __init__(self, function: Function) -> None:
        self.function = function
        #: For each new node, the step's node that it stands for.
        self.origins: dict[int, Node] = {}
        self._next = 1 + max((x.value + len(x.op.results) for x in function.nodes), default=0)
        self._begin()

    def _begin(self) -> None:
        #: For each value that has been replaced in this pass, the one that takes its place.
        self.moved: dict[int, int] = {}
        self.effects = dict.fromkeys(self.function.effects)
        self.made: list[Node] = []

    def fork(self) -> Self:
        """Between passes, one that goes its own way."""
        other = copy.copy(self)
        other.origins = dict(self.origins)
        other._begin()
        return other

    def nodes(self) -> Iterator[Node]:
        """With the operands that have taken the place of their own by then."""
        for node in self.function.nodes:
            yield self.rewired(node, self.now(node.operands)) if self.moved else node

    def now(self, values: Sequence[int]) -> tuple[int, ...]:
        return (*map(self.moved.get, values, values),)

    @staticmethod
    def rewired(node: Node, operands: Sequence[int]) -> Node:
        return Node(node.value, node.op, tuple(operands), node.numbers, node.source)

    def keep(self, node: Node) -> None:
        self.made.append(node)

    def new(
        self, origin: Node, op: Op, operands: Sequence[int], numbers: Sequence[PyNumber] = ()
    ) -> Node:
        """A node that is not yet part of the function."""
        node = Node(self._next, op, tuple(operands), numbers, origin.source)
        self._next += max(len(op.results), 1)
        self.origins[node.value] = self.origin_of(origin)
        return node

    def add(
        self, origin: Node, op: Op, operands: Sequence[int], numbers: Sequence[PyNumber] = ()
    ) -> Node:
        self.made.append(node := self.new(origin, op, operands, numbers))
        if op.can_fail:
            self.effects[node.value] = None
        return node

    def origin_of(self, node: Node) -> Node:
        return self.origins.get(node.value, node)

    def numbers_of(self, node: Node) -> Sequence[Any]:
        """For a new node that is to have this one's numbers in each run."""
        if node.value in self.origins:
            return node.numbers
        return [passed_number(x, (node.value, i)) for i, x in enumerate(node.numbers)]

    def splice(self, node: Node) -> None:
        """Replaces a node by its body, if `can_splice`."""
        body, outer = node.op.body, self.numbers_of(node)
        assert body is not None
        values = dict(zip(body.inputs, node.operands, strict=True))
        self.effects.pop(node.value, None)
        for inner in body.nodes:
            if inner.value not in values:
                numbers = [
                    outer[x.slot] if isinstance(x, PassedNumber) else x for x in inner.numbers
                ]
                if inner.op.random:
                    numbers[-2:] = _later(outer[-2:], numbers[-1] - 1)
                new = self.add(node, inner.op, [values[x] for x in inner.operands], numbers)
                values.update(zip(inner.results, new.results, strict=True))
        self.moved.update(zip(node.results, map(values.__getitem__, body.outputs), strict=True))

    def finish(self, outputs: Sequence[int] | None = None) -> None:
        """`function` becomes what has been kept and added."""
        old = self.function
        updates: Any = old.updates and tuple(map(self.now, old.updates))
        outputs = self.now(old.outputs) if outputs is None else outputs
        self.function = Function.of(self.made, outputs, self.effects, (), updates)
        self._begin()


def can_splice(op: Op) -> bool:
    """Random ops without labels count their draws through the body, which must then stay whole."""
    if op.body is None:
        return False
    return not op.random or all(any(x.numbers[-2:]) for x in op.body.nodes if x.op.random)


def _later(key: Sequence[Any], draws: Any) -> Iterator[Any]:
    """The words of the random key that comes `draws` after this one."""
    for which, word in enumerate(key):
        later = passed_number(later_word(key[0], key[1], draws, which), word.slot)
        later.later = word.later + draws
        yield later


def numbers_in_run(node: Node, step: StepNumbers) -> list[PyNumber]:
    """Those of a new node, in a run of the step with these."""
    numbers: list[Any] = list(node.numbers)
    for index, number in enumerate(numbers):
        if isinstance(number, PassedNumber):
            own, slot = step[number.slot[0]], number.slot[1]
            numbers[index] = own[slot]
            if number.later:
                numbers[index] = later_word(own[-2], own[-1], number.later, slot - len(own))
    return numbers
