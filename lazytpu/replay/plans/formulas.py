"""Works out, from several runs, which of the ops' numbers follow which variables.

Autograd saves copies of an op's numbers, and C++ derives others, so only equal values show where
those came from.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from lazytpu.ir.source import RawSource
from lazytpu.record.signatures.ranges import range_of
from lazytpu.replay.plans.code import Code, Register, Statement, call, same_value
from lazytpu.replay.plans.segments import Formula
from lazytpu.replay.plans.trace import Trace, Variable

Compute = Callable[[Any], Any]

#: A float as it is, and what PyTorch's C++ makes of it for dropout, smoothing and powers.
_OF_A_FLOAT: tuple[Compute, ...] = (
    float,
    lambda x: -float(x),
    lambda x: 1.0 - float(x),
    lambda x: float(x) - 1.0,
    lambda x: 1.0 / float(x) if x else None,
    lambda x: 1.0 / (1.0 - float(x)) if x != 1 else None,
)


class Sample(NamedTuple):
    """One run's numbers."""

    variables: dict[int, Any]
    numbers: list[Any]

    @classmethod
    def of(cls, trace: Trace) -> "Sample":
        variables = {register: each.value for register, each in trace.variables.items()}
        return cls(variables, [number for *_, number in trace.numbers()])


class UnexplainedError(Exception):
    """A number changed between runs, and follows no variable."""

    def __init__(self, site: RawSource | None) -> None:
        super().__init__()
        self.site = site


def solve(trace: Trace, samples: Sequence[Sample]) -> list[Statement]:
    """Gives the segments their formulas, and returns the checks that keep to what runs have shown.

    The last sample is the trace's own.
    """
    # The runtime copies ops, as for a checkpoint, so an equal number may be a variable's too.
    others = set(samples[-1].numbers)
    variables = {
        x: each._replace(is_exact=False) if each.value in others else each
        for x, each in trace.variables.items()
    }
    checks, followed = [], set[int]()
    series = {x: [sample.variables[x] for sample in samples] for x in variables}
    moving = {
        x: each for x, each in series.items() if not (variables[x].is_exact or _is_constant(each))
    }
    formulas = {id(segment): list(segment.exact) for segment in trace.segments}
    columns = zip(*(sample.numbers for sample in samples), strict=True)
    for (segment, value, position, _), column in zip(trace.numbers(), columns, strict=True):
        if _is_constant(column):
            continue
        if not (fits := _fits(column, moving, variables)):
            raise UnexplainedError(segment.source_near(value))
        formulas[id(segment)].append(Formula(value, position, Register(fits[0][0]), fits[0][1]))
        if not followed.issuperset(dict(fits)):
            first, *rivals = (call(compute, Register(x)) for x, compute in fits)
            subject = f"whether {variables[fits[0][0]].label} equals another number"
            checks += [_check(Code("{} == {}", first, other), subject) for other in rivals]
        followed.update(dict(fits))
    for x, variable in variables.items():
        if not variable.is_exact and x not in moving:
            checks.append(_check(call(same_value, Register(x), variable.value), variable.label))
        elif not (variable.is_offset or trace.variables[x].is_exact or x in followed):
            raise UnexplainedError(None)
        elif not variable.is_offset:  # PyTorch's own code branches on a sign, and on 0 and 1
            known = Code("{} in {}", call(range_of, Register(x)), set(map(range_of, series[x])))
            checks.append(
                _check(known, f"where {variable.label} lies among 0, 1 and dtypes' limits")
            )
    for segment in trace.segments:
        segment.formulas = formulas[id(segment)]
    return checks


def _check(condition: Code, subject: str) -> Statement:
    return Statement(Code("pass"), condition, subject=subject)


def _is_constant(values: Sequence[Any]) -> bool:
    return all(same_value(values[0], value) for value in values[1:])


def _fits(
    column: Sequence[Any], moving: dict[int, list[Any]], variables: dict[int, Variable]
) -> list[tuple[int, Compute]]:
    """The simplest formulas that give these numbers."""

    def fitting(form: Compute | None) -> Iterator[tuple[int, Compute]]:
        for x, values in moving.items():
            shift = column[0] - values[0] if variables[x].is_offset else 0
            compute = form or functools.partial(operator.add, shift)
            if all(map(same_value, map(compute, values), column)):
                yield x, compute

    forms = (None,) if type(column[0]) is int else _OF_A_FLOAT
    return next(filter(None, map(list, map(fitting, forms))), [])


def first_miss(plan: Trace, actual: Trace) -> tuple[RawSource | None] | None:
    """The place of a number that is not what the formulas of a run with the same events give."""
    known = {(id(s), x.value, x.position): x for s in plan.segments for x in s.formulas}
    for (segment, value, i, expected), (*_, number) in zip(
        plan.numbers(), actual.numbers(), strict=True
    ):
        if (formula := known.get((id(segment), value, i))) and formula.compute:
            expected = formula.compute(actual.variables[formula.register.index].value)
        if not same_value(expected, number):
            return (segment.source_near(value),)
    return None
