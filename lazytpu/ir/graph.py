"""A recording of ops in program order, and the graph that a set of its values depends on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lazytpu.ir.op import Op, PyNumber
from lazytpu.ir.primitives import INPUT
from lazytpu.ir.source import RawSource
from lazytpu.ir.types import TensorType

Updates = tuple[tuple[int, int], ...]
"""The old and the new value of each in-place update that a failed check must prevent."""


class Recording:
    """Ops in the order of their calls, in the form that is cheapest to append to.

    A value is an index into `entries`. An entry is `(op, *operand values)`, and an op with several
    results is followed by one `None` for each further result. So `tuple(entries)` says all there
    is to say about signatures and wiring, and serves as a cache key without a walk. Numbers and
    source lines are kept beside it, by value, because they are no part of that key.
    """

    __slots__ = ("entries", "numbers", "sources")

    def __init__(
        self,
        entries: list[tuple[Any, ...] | None],
        numbers: dict[int, Sequence[PyNumber]],
        sources: dict[int, RawSource | None],
    ) -> None:
        self.entries, self.numbers, self.sources = entries, numbers, sources

    def nodes(self) -> Iterator[Node]:
        for value, entry in enumerate(self.entries):
            if entry is not None:
                numbers = self.numbers.get(value, ())
                yield Node(value, entry[0], entry[1:], numbers, self.sources.get(value))

    def type_of(self, value: int) -> TensorType:
        first = value
        while (entry := self.entries[first]) is None:
            first -= 1
        return entry[0].results[value - first].type

    def dependents(self, values: Iterable[int]) -> set[int]:
        """All that cannot be computed without these, themselves included."""
        found = set(values)
        for node in self.nodes():
            if not found.isdisjoint(node.operands):
                found.update((node.value, *node.results))
        return found

    def graph(
        self, outputs: Iterable[int], checks: Iterable[int] = (), updates: Updates | None = None
    ) -> Graph:
        """The nodes that `outputs` depend on. The nodes at `checks` are kept for their errors."""
        outputs = tuple(outputs)
        needed, kept = {*outputs, *checks}, []
        for node in reversed(list(self.nodes())):
            if node.value in needed or not needed.isdisjoint(node.results):
                needed.update(node.operands)
                kept.append(node)
        return Graph(tuple(reversed(kept)), outputs, updates)


@dataclass(slots=True)
class Node:
    value: int
    """Its first result. Further results follow on from it."""
    op: Op
    operands: tuple[int, ...]
    numbers: Sequence[PyNumber]
    source: RawSource | None

    @property
    def results(self) -> range:
        return range(self.value, self.value + len(self.op.results))


@dataclass(frozen=True)
class Graph:
    """Nodes in program order, so that every operand comes before its users."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    updates: Updates | None = None
    """Unless it is `None`, the program is gated: see `lowering/gates.py`."""

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self.nodes if node.op.target == INPUT]

    def types(self) -> dict[int, TensorType]:
        return {
            value: layout.type
            for node in self.nodes
            for value, layout in zip(node.results, node.op.results, strict=True)
        }

    def largest(self) -> Node:
        def size(node: Node) -> tuple[bool, int]:
            return node.op.target != INPUT, sum(layout.type.nbytes for layout in node.op.results)

        return max(self.nodes, key=size)
