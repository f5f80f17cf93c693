"""Chooses how far to pad: generously while that costs little, since each new bound is a compile."""

import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from lazytpu.padding.dims import Variable
from lazytpu.padding.policy import POLICY
from lazytpu.padding.symbolic import SymbolicStep
from lazytpu.padding.work import Work

Bounds = dict[Variable, int]
Fits = Callable[[Bounds], bool]
"""Whether padding to these bounds keeps within the memory that it may take."""

_BISECTIONS = 12


def power_of_two(size: float) -> int:
    return 1 << (int(size) - 1).bit_length()


def _generous(size: int, floor: int) -> int:
    return max(floor, power_of_two(POLICY.headroom * size))


def rounded(size: int, parts: int, lanes: int) -> int:
    """The next bound, if each doubling has this many: with two, 8, 16, 24, 32, 48, 64, 96."""
    whole = power_of_two(size)
    step = max(whole // (2 * parts), min(whole, 8), lanes * (whole > 2 * lanes))
    return size + -size % step


class Chooser:
    def __init__(self, symbolic: SymbolicStep, work: Work, multiple: int) -> None:
        """`multiple` must divide each bound, so that a mesh can split it."""
        self._work, self._multiple, self._lanes = work, multiple, work.speeds.lanes
        self._history: Mapping[Variable, Any] = {
            x: symbolic.history[x] for x in symbolic.dimensions
        }
        alike: dict[tuple[int, ...], list[Variable]] = {}
        for variable, sizes in self._history.items():
            alike.setdefault(tuple(size - sizes[0] for size in sizes), []).append(variable)
        self._neighbours = {
            x: [y for y in group if abs(self._history[x][0] - self._history[y][0]) <= POLICY.near]
            for group in alike.values()
            for x in group
        }

    def _shared(self, bounds: Bounds) -> Bounds:
        """Gives neighbouring sizes one bound, so a growing cache is padded alike in and out."""
        return self.divisible(
            {x: max(bounds[y] for y in near) for x, near in self._neighbours.items()}
        )

    def divisible(self, bounds: Bounds) -> Bounds:
        return {x: bound + -bound % self._multiple for x, bound in bounds.items()}

    def _following(self, bounds: Bounds, sizes: Bounds, given: Bounds) -> Bounds:
        """Lowers bounds to those that the inputs come with, where those hold the sizes."""
        followed = {}
        for x, near in self._neighbours.items():
            offered = [given[y] for y in (x, *near) if y in given]
            has_room = bool(offered) and offered[0] >= max(sizes[y] for y in near)
            followed[x] = min(offered[0], bounds[x]) if has_room else bounds[x]
        return self.divisible(followed)

    def _rounded(self, sizes: Bounds, parts: int = 2) -> Bounds:
        return self._shared({x: rounded(sizes[x], parts, self._lanes) for x in self._history})

    def tighter(self, bounds: Bounds, sizes: Bounds, given: Bounds, fits: Fits) -> Bounds:
        """The coarsest rounding that improves on `bounds`, so that it serves many sizes."""
        most = self._work.seconds(bounds) * POLICY.least_gain
        for parts in (2, 4, 8):
            found = self._following(self._rounded(sizes, parts), sizes, given)
            if self._work.seconds(found) < most and fits(found):
                return found
        return self._following(bounds, sizes, given)

    def candidates(
        self, sizes: Bounds, seen: Bounds, given: Bounds, fits: Fits
    ) -> Iterator[Bounds]:
        """Bounds to try, from roomy to tight. The roomy ones hold all the sizes `seen`."""
        roomy = [{x: _generous(n, floor) for x, n in seen.items()} for floor in POLICY.floors]
        most = self._work.seconds(seen) + POLICY.waste_per_compile * self._work.compile_seconds
        for bounds in map(self._shared, [*roomy, {x: power_of_two(n) for x, n in seen.items()}]):
            bounds = self._following(bounds, sizes, given)
            if self._work.seconds(bounds) <= most and fits(bounds):
                yield self.loosened(bounds, sizes, given, fits)
        widest = self._following(self._rounded(seen), sizes, given)
        # The longest batch and the widest may be far apart, as under a budget of tokens.
        least = self._following(self._shared(seen), sizes, given)
        least = least if fits(least) else self._shared(sizes)
        if fits(least):
            least = self.loosened(least, sizes, given, fits)
            rising = {x for x, (now, *old) in self._history.items() if _is_rising([*old[-2:], now])}
            yield self._grown(self._grown(least, widest, rising, fits), widest, widest, fits)
        if fits(tight := self._rounded(sizes)):
            yield tight

    def loosened(self, bounds: Bounds, sizes: Bounds, given: Bounds, fits: Fits) -> Bounds:
        """Raises each bound that costs next to nothing, as a small size's beside a large one."""
        most = self._work.seconds(bounds) * (1 + POLICY.negligible_share)
        for floor, x in itertools.product(reversed(POLICY.floors), bounds):
            if (wanted := _generous(sizes[x], floor)) > bounds[x]:
                raised = self._following(self._shared(bounds | {x: wanted}), sizes, given)
                if self._work.seconds(raised) <= most and fits(raised):
                    bounds = raised
        return bounds

    def _grown(self, least: Bounds, most: Bounds, which: Container[Variable], fits: Fits) -> Bounds:
        """Scales `which` of the bounds towards `most`, by the largest factor that fits."""

        def scaled(factor: float) -> Bounds:
            return self._shared(
                {
                    x: max(n, self._aligned(min(int(n * factor), most[x]), n)) if x in which else n
                    for x, n in least.items()
                }
            )

        low, high = 1.0, 1.0 + max((most[x] / max(n, 1) for x, n in least.items()), default=0)
        if fits(scaled(high)):
            return scaled(high)
        for _ in range(_BISECTIONS):
            middle = (low * high) ** 0.5
            low, high = (middle, high) if fits(scaled(middle)) else (low, middle)
        return scaled(low)

    def _aligned(self, bound: int, size: int) -> int:
        """Rounds a large bound down to suit the hardware, if it then still holds the size."""
        steps = (self._lanes, 8) if bound > 2 * self._lanes else (8,)
        rounder = (bound - bound % step for step in steps if bound > POLICY.least_aligned)
        return next((x for x in rounder if x >= size), bound)


def _is_rising(sizes: list[int]) -> bool:
    return len(sizes) > 2 and sizes == sorted(sizes)
