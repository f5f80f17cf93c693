"""Chooses how far to pad: generously while that costs little, since each new bound is a compile."""

from collections.abc import Iterator, Mapping
from typing import Any

from lazytpu.lowering.templates import Template
from lazytpu.passes.padding.dims import Variable
from lazytpu.passes.padding.work import Work

Bounds = dict[Variable, int]

#: Padding may waste, on each step, this share of the time that a compile takes.
_WASTE_PER_COMPILE = 1 / 100
_FLOORS = (256, 128, 64, 32, 16, 8)
_HEADROOM = 1.25
#: Sizes that always differ by this much or less, as `T` and `T + 1` do, share a bound.
_NEAR = 8


def power_of_two(size: float) -> int:
    return 1 << (int(size) - 1).bit_length()


def tight(size: int) -> int:
    """The next of 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on. From 384 on, 128 divides them."""
    whole = power_of_two(size)
    return whole * 3 // 4 if whole >= 32 and size <= whole * 3 // 4 else whole


class Chooser:
    def __init__(self, template: Template, work: Work, multiple: int) -> None:
        """`multiple` must divide each bound, so that a mesh can split it."""
        self._work, self._multiple = work, multiple
        self._history: Mapping[Variable, Any] = {
            x: template.history[x] for x in template.dimensions
        }
        alike: dict[tuple[int, ...], list[Variable]] = {}
        for variable, sizes in self._history.items():
            alike.setdefault(tuple(size - sizes[0] for size in sizes), []).append(variable)
        self._neighbours = {
            x: [y for y in group if abs(self._history[x][0] - self._history[y][0]) <= _NEAR]
            for group in alike.values()
            for x in group
        }

    def _shared(self, bounds: Bounds) -> Bounds:
        """A cache that grows is then padded alike on its way in and out."""
        return self.divisible(
            {x: max(bounds[y] for y in near) for x, near in self._neighbours.items()}
        )

    def divisible(self, bounds: Bounds) -> Bounds:
        return {x: bound + -bound % self._multiple for x, bound in bounds.items()}

    def tight(self, sizes: Mapping[Variable, int]) -> Bounds:
        return self._shared({x: tight(sizes[x]) for x in self._history})

    def candidates(
        self, sizes: Mapping[Variable, int], seen: Mapping[Variable, int]
    ) -> Iterator[Bounds]:
        """From roomy to tight. The first that are worth their waste hold all sizes `seen`."""
        most = self._work.seconds(seen) + _WASTE_PER_COMPILE * self._work.compile_seconds
        roomy = [
            {x: max(floor, power_of_two(_HEADROOM * n)) for x, n in seen.items()}
            for floor in _FLOORS
        ]
        for bounds in map(self._shared, [*roomy, {x: power_of_two(n) for x, n in seen.items()}]):
            if self._work.seconds(bounds) <= most:
                yield bounds
        yield self.tight(seen)
        yield self.tight(sizes)
