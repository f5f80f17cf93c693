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
_HEADROOM, _LEAST_GAIN = 1.25, 0.95
#: Sizes that always differ by this much or less, as `T` and `T + 1` do, share a bound.
_NEAR = 8


def power_of_two(size: float) -> int:
    return 1 << (int(size) - 1).bit_length()


def rounded(size: int, parts: int, lanes: int) -> int:
    """The next bound, if each doubling has this many: with two, 8, 16, 24, 32, 48, 64, 96."""
    whole = power_of_two(size)
    step = max(whole // (2 * parts), min(whole, 8), lanes * (whole > 2 * lanes))
    return size + -size % step


class Chooser:
    def __init__(self, template: Template, work: Work, multiple: int) -> None:
        """`multiple` must divide each bound, so that a mesh can split it."""
        self._work, self._multiple, self._lanes = work, multiple, work.speeds.lanes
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

    def _following(self, bounds: Bounds, sizes: Bounds, given: Bounds) -> Bounds:
        """No larger than the bounds that the inputs come with, where those have room."""
        followed = {}
        for x, near in self._neighbours.items():
            offered = [given[y] for y in (x, *near) if y in given]
            has_room = bool(offered) and offered[0] >= max(sizes[y] for y in near)
            followed[x] = min(offered[0], bounds[x]) if has_room else bounds[x]
        return self.divisible(followed)

    def _rounded(self, sizes: Bounds, parts: int = 2) -> Bounds:
        return self._shared({x: rounded(sizes[x], parts, self._lanes) for x in self._history})

    def tighter(self, bounds: Bounds, sizes: Bounds, given: Bounds) -> Bounds:
        """The coarsest rounding that improves on `bounds`, so that it serves many sizes."""
        most = self._work.seconds(bounds) * _LEAST_GAIN
        for parts in (2, 4, 8):
            found = self._following(self._rounded(sizes, parts), sizes, given)
            if self._work.seconds(found) < most:
                return found
        return self._following(bounds, sizes, given)

    def candidates(self, sizes: Bounds, seen: Bounds, given: Bounds) -> Iterator[Bounds]:
        """From roomy to tight. The first that are worth their waste hold all sizes `seen`."""
        roomy = [
            {x: max(floor, power_of_two(_HEADROOM * n)) for x, n in seen.items()}
            for floor in _FLOORS
        ]
        most = self._work.seconds(seen) + _WASTE_PER_COMPILE * self._work.compile_seconds
        for bounds in map(self._shared, [*roomy, {x: power_of_two(n) for x, n in seen.items()}]):
            bounds = self._following(bounds, sizes, given)
            if self._work.seconds(bounds) <= most:
                yield bounds
        yield self._following(self._rounded(seen), sizes, given)
        yield self._rounded(sizes)
