"""Ops in the form that is cheapest to append to and to compare: the tape's, and a step's key."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from lazytpu.ir.function import Function, Node, Updates
from lazytpu.ir.op import Op, PyNumber
from lazytpu.ir.source import RawSource
from lazytpu.ir.types import TensorType


class Recording:
    """Ops in the order of their calls.

    A value is an index into `entries`. An entry is `(op, *operand values)`, and an op with several
    results is followed by one `None` for each further result. So `tuple(entries)` says all there
    is to say about signatures and wiring, and serves as a cache key without a walk. Numbers and
    source lines are kept beside it, by value, because they are no part of that key.
    """

    __slots__ = ("entries", "numbers", "sources")

    def __init__(
        self,
        entries: list[Any],
        numbers: dict[int, Sequence[PyNumber]],
        sources: dict[int, RawSource | None],
    ) -> None:
        self.entries, self.numbers, self.sources = entries, numbers, sources

    def append(self, op: Op, operands: Sequence[int], numbers: Sequence[PyNumber] = ()) -> int:
        """Gives the op's first value."""
        value = len(self.entries)
        if numbers:
            self.numbers[value] = tuple(numbers)
        self.entries += [(op, *operands), *[None] * (len(op.results) - 1)]
        return value

    def inline(self, function: Function, arguments: Mapping[int, int]) -> dict[int, int]:
        """Appends the function's nodes, and gives the value here of each of its values.

        `arguments` has a value here for inputs of the function. Other inputs are appended too.
        """
        values = dict(arguments)
        for node in function.nodes:
            if node.value not in arguments:
                operands = [*map(values.__getitem__, node.operands)]
                first = values[node.value] = self.append(node.op, operands, node.numbers)
                self.sources[first] = node.source
                for index in range(1, len(node.op.results)):
                    values[node.value + index] = first + index
        return values

    def nodes(self, start: int = 0) -> Iterator[Node]:
        for value, entry in enumerate(self.entries[start:], start):
            if entry is not None:
                numbers = self.numbers.get(value, ())
                yield Node(value, entry[0], entry[1:], numbers, self.sources.get(value))

    def function(
        self, outputs: Iterable[int], effects: Iterable[int] = (), updates: Updates | None = None
    ) -> Function:
        """The nodes that the outputs and effects depend on."""
        return Function.of(self.nodes(), outputs, effects, (), updates)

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
