"""Keeps a number that changes in a decomposed op from costing a compile for each value.

A decomposition may branch on its numbers, so it is traced for each value. Where two traces differ
only in the numbers that their nodes hold, those become numbers of the op around them.
"""

import dataclasses
from collections.abc import Hashable, Sequence

from lazytpu.frontend.tracing import Trace
from lazytpu.ir import Graph, Op
from lazytpu.ir.numbers import Slot, same_number
from lazytpu.ir.op import PyNumber, passed_number


def outline(traced: Trace) -> Hashable:
    """All of a trace but its numbers."""
    nodes = tuple((node.value, node.op, node.operands) for node in traced.body.nodes)
    return nodes, traced.body.outputs, traced.results, traced.writes, repr(traced.returns)


def _numbers(body: Graph) -> dict[Slot, PyNumber]:
    return {
        (node.value, index): number
        for node in body.nodes
        for index, number in enumerate(node.numbers)
    }


class Family:
    """The traces with one outline."""

    def __init__(self, first: Trace) -> None:
        self._first = _numbers(first.body)
        #: The numbers of the body that have been seen to change.
        self.moving: list[Slot] = []
        #: The signature that serves while no further number changes.
        self.op: Op | None = None

    def admit(self, traced: Trace) -> list[PyNumber]:
        """Takes note of a trace, and gives its values of the moving numbers."""
        now = _numbers(traced.body)
        changed = {slot for slot in now if not same_number(now[slot], self._first[slot])}
        if not changed.issubset(self.moving):
            self.moving, self.op = sorted(changed.union(self.moving)), None
        return [now[slot] for slot in self.moving]

    def lifted(self, traced: Trace, first: int) -> Trace:
        """The trace with its moving numbers passed in, as the op's numbers from `first` on."""
        positions = {slot: position for position, slot in enumerate(self.moving, first)}

        def passed(value: int, numbers: Sequence[PyNumber]) -> list:
            return [
                passed_number(number, positions[value, i]) if (value, i) in positions else number
                for i, number in enumerate(numbers)
            ]

        nodes = tuple(
            dataclasses.replace(node, numbers=passed(node.value, node.numbers))
            for node in traced.body.nodes
        )
        return dataclasses.replace(traced, body=Graph(nodes, traced.body.outputs))
