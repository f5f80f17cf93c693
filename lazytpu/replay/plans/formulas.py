"""Works out, from several runs, which of the ops' numbers follow which variables.

PyTorch hands an op a plain copy of its number, so only equal values show where it came from.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazytpu.ir.source import RawSource
from lazytpu.record.ranges import range_of
from lazytpu.replay.plans.events import same_value
from lazytpu.replay.plans.templates import Registers
from lazytpu.replay.plans.transcript import Transcript, Variable

Compute = Callable[[Any], Any]

#: A float as it is, and what PyTorch's C++ makes of it for dropout, smoothing and powers.
_OF_A_FLOAT: tuple[Compute, ...] = (
    float,
    operator.neg,
    lambda x: 1.0 - x,
    lambda x: x - 1.0,
    lambda x: 1.0 / x if x else None,
    lambda x: 1.0 / (1.0 - x) if x != 1 else None,
)


class Sample(NamedTuple):
    """One run's numbers."""

    variables: dict[Hashable, Any]
    numbers: list[Any]

    @classmethod
    def of(cls, transcript: Transcript) -> "Sample":
        variables = {name: each.value for name, each in transcript.variables.items()}
        return cls(variables, [site.number for site in transcript.number_sites()])


class Condition(NamedTuple):
    holds: Callable[[Registers], bool]
    otherwise: str


class UnexplainedError(Exception):
    """A number changed between runs, and follows no variable."""

    def __init__(self, site: RawSource | None) -> None:
        super().__init__()
        self.site = site


@dataclass
class Solution:
    #: By the position of a number among all, its variable and how it is computed from that.
    formulas: dict[int, tuple[Hashable, Compute]] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)
    """No run has shown what happens where these do not hold."""

    def first_miss(self, known: Sample, actual: Sample) -> int | None:
        """The position of a number that is not what the formulas make of these variables."""
        for i, (expected, number) in enumerate(zip(known.numbers, actual.numbers, strict=True)):
            if i in self.formulas:
                name, compute = self.formulas[i]
                expected = compute(actual.variables[name])
            if not same_value(expected, number):
                return i
        return None


def solve(transcript: Transcript, samples: Sequence[Sample]) -> Solution:
    """The last sample is the transcript's own."""
    variables, solution = transcript.variables, Solution()
    series = {name: [sample.variables[name] for sample in samples] for name in variables}
    moving = {name: values for name, values in series.items() if not _is_constant(values)}
    columns = zip(*(sample.numbers for sample in samples), strict=True)
    followed: dict[Hashable, list[Any]] = {}
    for position, (site, column) in enumerate(zip(transcript.number_sites(), columns, strict=True)):
        if _is_constant(column):
            continue
        fits = _fits(column, moving, variables)
        if not fits:
            raise UnexplainedError(site.source)
        solution.formulas[position] = fits[0]
        if any(name not in followed for name, _ in fits):
            solution.conditions += [_agree(fits[0], other, variables) for other in fits[1:]]
        followed |= {name: moving[name] for name, _ in fits}
    for name, variable in variables.items():
        if name not in moving and (variable.is_given or variable.is_passed):
            solution.conditions.append(_pinned(variable))
        elif variable.is_passed and name not in followed:
            raise UnexplainedError(None)
        elif name in followed and not variable.is_offset:
            solution.conditions.append(_in_known_range(variable, moving[name]))
    return solution


def _is_constant(values: Sequence[Any]) -> bool:
    return all(same_value(values[0], value) for value in values[1:])


def _fits(
    column: Sequence[Any], moving: dict[Hashable, list[Any]], variables: dict[Hashable, Variable]
) -> list[tuple[Hashable, Compute]]:
    """The simplest formulas that give these numbers."""

    def fitting(name: Hashable, compute: Compute) -> Iterator[tuple[Hashable, Compute]]:
        if all(map(same_value, map(compute, moving[name]), column)):
            yield name, compute

    if type(column[0]) is int:
        offsets = [name for name in moving if variables[name].is_offset]
        shifts = {
            name: functools.partial(operator.add, column[0] - moving[name][0]) for name in offsets
        }
        return [fit for name in offsets for fit in fitting(name, shifts[name])]
    passed = [name for name in moving if variables[name].is_passed]
    fits = ([fit for name in passed for fit in fitting(name, form)] for form in _as_floats())
    return next(filter(None, fits), [])


@functools.cache
def _as_floats() -> list[Compute]:
    return [lambda x, form=form: form(float(x)) for form in _OF_A_FLOAT]  # type: ignore[misc]


def _agree(
    first: tuple[Hashable, Compute],
    second: tuple[Hashable, Compute],
    variables: dict[Hashable, Variable],
) -> Condition:
    (a, of_a), (b, of_b) = ((variables[name], compute) for name, compute in (first, second))
    return Condition(
        lambda registers: of_a(registers[a.register]) == of_b(registers[b.register]),
        f"{a.label} and {b.label} moved apart for the first time",
    )


def _pinned(variable: Variable) -> Condition:
    return Condition(
        lambda registers: same_value(registers[variable.register], variable.value),
        f"{variable.label} changed",
    )


def _in_known_range(variable: Variable, values: Sequence[Any]) -> Condition:
    """PyTorch's own code branches on a number's sign, and on 0 and 1."""
    ranges = set(map(range_of, values))
    return Condition(
        lambda registers: range_of(registers[variable.register]) in ranges,
        f"{variable.label} reached or passed 0, 1 or a dtype's limit",
    )
