"""Finds the stretches of a sequence that are one block repeated back to back."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple


class Repeat(NamedTuple):
    """From `start` up to `stop`, each item equals the one that is `period` before it."""

    start: int
    stop: int
    period: int

    @property
    def count(self) -> int:  # type: ignore[override]
        """The number of whole blocks."""
        return (self.stop - self.start) // self.period

    def within(self, start: int, stop: int) -> "Repeat":
        return Repeat(max(self.start, start), min(self.stop, stop), self.period)


def find(items: Sequence[Hashable]) -> Iterator[Repeat]:
    """Each is as long as it can be, and has two blocks or more.

    The periods tried are the distances between neighbouring occurrences of three items in a row.
    That finds a block with repeats of its own too, as long as some part of it is unique.
    """
    last: dict[Hashable, int] = {}
    searched_to: dict[int, int] = {}
    for position, context in enumerate(zip(items, items[1:], items[2:], strict=False)):
        period, last[context] = position - last.get(context, position), position
        if period and searched_to.get(period, 0) <= position:
            start, stop = position - period, position
            while start and items[start - 1] == items[start - 1 + period]:
                start -= 1
            while stop < len(items) and items[stop] == items[stop - period]:
                stop += 1
            searched_to[period] = stop
            if stop - start >= 2 * period:
                yield Repeat(start, stop, period)
