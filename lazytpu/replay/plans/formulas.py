"""Works out, from several runs, which of the ops' numbers follow which variables.

Autograd saves copies of an op's numbers, and C++ derives others, so only equal values show where
those came from.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from lazytpu.record.signatures.ranges import range_of
from lazytpu.replay.plans.code import Code, Register, Statement, call, same_value
from lazytpu.replay.plans.segments import Formula
from lazytpu.replay.plans.trace import Difference, Kind, Trace

Compute = Callable[[Any], Any]
Sample = tuple[dict[Register, Any], list[Any]]
"""One run's variables, and its numbers."""

#: A float as it is, and what PyTorch's C++ makes of it for dropout, smoothing and powers.
_OF_A_FLOAT: tuple[Compute, ...] = (
    float,
    lambda x: -float(x),
    lambda x: 1.0 - float(x),
    lambda x: float(x) - 1.0,
    lambda x: 1.0 / float(x) if x else None,
    lambda x: 1.0 / (1.0 - float(x)) if x != 1 else None,
)


class UnexplainedError(Exception):
    """A number changed between runs, and follows no variable. Its argument is the op's line."""


def sample_of(trace: Trace) -> Sample:
    variables = {register: each.value for register, each in trace.variables.items()}
    return variables, [node.numbers[i] for _, node, i in trace.numbers()]


def solve(trace: Trace, samples: Sequence[Sample]) -> list[Statement]:
    """Gives the segments their formulas, and returns the checks that keep to what runs have shown.

    The last sample is the trace's own.
    """
    variables, others = trace.variables, set(samples[-1][1])
    # The runtime copies ops, as for a checkpoint, so an equal number may be a variable's too.
    inexact = [x for x, each in variables.items() if not each.is_exact or each.value in others]
    series = {x: [sample[x] for sample, _ in samples] for x in inexact}
    moving = {x: values for x, values in series.items() if not _is_constant(values)}
    checks, followed = [], set[Register]()
    for segment in trace.segments:
        segment.formulas = list(segment.exact)
    columns = zip(*(numbers for _, numbers in samples), strict=True)
    for (segment, node, position), column in zip(trace.numbers(), columns, strict=True):
        if _is_constant(column):
            continue
        if not (fits := _fits(column, moving, trace)):
            raise UnexplainedError(node.source)
        segment.formulas.append(Formula(node.value, position, *fits[0]))
        if not followed.issuperset(dict(fits)):
            first, *rivals = (call(compute, x) for x, compute in fits)
            subject = f"whether {variables[fits[0][0]].label} equals another number"
            checks += [Statement(None, Code("{} == {}", first, x), subject) for x in rivals]
        followed.update(dict(fits))
    for x, (value, label, is_exact, is_offset) in variables.items():
        if x in series and x not in moving:
            checks.append(Statement(None, call(same_value, x, value), label))
        elif not (is_offset or is_exact or x in followed):
            raise UnexplainedError(None)
        elif not is_offset:  # PyTorch's own code branches on a sign, and on 0 and 1
            seen = Code("{} in {}", call(range_of, x), {range_of(each[x]) for each, _ in samples})
            checks.append(
                Statement(None, seen, f"where {label} lies among 0, 1 and dtypes' limits")
            )
    return checks


def _is_constant(values: Sequence[Any]) -> bool:
    return all(same_value(values[0], value) for value in values[1:])


def _fits(column: Any, moving: dict[Register, Any], trace: Trace) -> list[tuple[Register, Compute]]:
    """The variables that give these numbers, by the simplest formula by which any does."""
    for form in (None,) if type(column[0]) is int else _OF_A_FLOAT:
        fits: list[tuple[Register, Compute]] = []
        for x, values in moving.items():
            shift = column[0] - values[0] if trace.variables[x].is_offset else 0
            compute = form or functools.partial(operator.add, shift)
            if all(map(same_value, map(compute, values), column)):
                fits.append((x, compute))
        if fits:
            break
    return fits


def first_miss(plan: Trace, actual: Trace) -> Difference | None:
    """The first number that is not what the formulas of a run with the same events give."""
    known = {(s, x.value, x.position): x for s in plan.segments for x in s.formulas}
    for (segment, node, i), number in zip(plan.numbers(), sample_of(actual)[1], strict=True):
        expected = node.numbers[i]
        if (formula := known.get((segment, node.value, i))) and formula.compute:
            expected = formula.compute(actual.variables[formula.register].value)
        if not same_value(expected, number):
            return Difference(Kind.NUMBER, node.source)
    return None
