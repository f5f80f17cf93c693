"""Dimensions whose size is a variable, and how their elements lie in a padded value.

Most have their elements first and their padding after. One that a reshape makes from several, as
`batch * time`, keeps the padding of each of its *factors* in place, so that the reshape is free.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lazytpu.ir.instructions import Module


@dataclass(frozen=True, slots=True)
class Variable:
    """A size that is an input of the program."""

    index: int


Dim = int | Variable
Dims = Sequence[Dim]


class NeedsExactError(Exception):
    """An instruction cannot take these sizes as variables."""

    def __init__(self, name: str, variables: Sequence[Variable]) -> None:
        super().__init__(name)
        self.variables = variables


def variables_in(*groups: Iterable[Any]) -> list[Variable]:
    return [item for group in groups for item in group if type(item) is Variable]


class Factoring:
    """The factors of each variable that has any."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self._parts: dict[Variable, Dims] = {}
        for module in modules:
            for x in module.walk():
                if x.name == "stablehlo.reshape" and 0 not in module.types[x.results[0]].shape:
                    sides = (module.types[id_].shape for id_ in (*x.operands, *x.results))
                    _, before, after, _ = self.differing(*sides)
                    for one, many in ((before, after), (after, before)):
                        whole = one[0] if len(one) == 1 < len(many) else None
                        if type(whole) is Variable and whole not in many and variables_in(many):
                            self._parts[whole] = many

    def is_product(self, variable: Variable) -> bool:
        return variable in self._parts

    def factors(self, *dims: Dim) -> list[Dim]:
        """Of these dimensions taken as one, outermost first. Fixed neighbours are multiplied."""
        found: list[Dim] = []
        for is_fixed, run in itertools.groupby(self._expanded(dims), lambda dim: type(dim) is int):
            parts: list[Any] = list(run)
            found += [math.prod(parts)] if is_fixed else parts
        return found

    def _expanded(self, dims: Dims) -> Iterable[Dim]:
        for dim in dims:
            if type(dim) is Variable and dim in self._parts:
                yield from self._expanded(self._parts[dim])
            elif dim != 1:
                yield dim

    def differing(self, before: Dims, after: Dims) -> tuple[Dims, Dims, Dims, Dims]:
        """A reshape's factors: those shared at the start, each side's own, those shared last."""
        left, right = self.factors(*before), self.factors(*after)
        return _common(left, right, 0), left, right, _common(left, right, -1)[::-1]

    def extent(self, dims: Dims, bounds: Mapping[Variable, int]) -> int:
        """How long these dimensions are together, padding included."""
        return math.prod(f if isinstance(f, int) else bounds[f] for f in self._expanded(dims))


def _common(left: list[Dim], right: list[Dim], end: int) -> list[Dim]:
    """Takes from one end of both lists what they have in common there."""
    taken: list[Dim] = []
    while left and right:
        a, b = left[end], right[end]
        if a == b:
            taken.append(left.pop(end))
            right.pop(end)
            continue
        if isinstance(a, int) and isinstance(b, int) and a and b and (shared := math.gcd(a, b)) > 1:
            taken.append(shared)
            for side, size in ((left, a // shared), (right, b // shared)):
                side[end] = size
                if size == 1:
                    side.pop(end)
        break
    return taken
