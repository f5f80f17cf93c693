"""What one run did, ready to be compared with another run and to be done again.

Autograd saves copies of an op's numbers, and C++ derives others. So only equal values in several
runs show which variable such a number follows.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from lazytpu.errors import LazyTPUError
from lazytpu.execute import in_flight
from lazytpu.ir import source
from lazytpu.record import rng
from lazytpu.record.signatures.ranges import range_of
from lazytpu.replay import NotReplayableError, refuse
from lazytpu.replay.guards import GuardSet
from lazytpu.replay.plans.code import Code, Register, Registers, Statement, call, same_value
from lazytpu.replay.plans.segments import Segment

#: The ways in which two runs differ.
VALUE, OPS = "a value that it reads is another", "it records other ops"
NUMBER, STATE = "it gives an op another number", "it makes another call, or leaves other state"
Difference = tuple[str, source.RawSource | None]
Undoings = list[tuple[int, Callable[[], Any]]]
"""Each with the number of events after which the function would have done what it undoes."""
Replayed = tuple[Any, Sequence[Any]]
"""A result, and storages to hold until the barrier, so that the step has the outputs it had."""
_SAMPLES_KEPT = 16
#: A float as it is, and what PyTorch's C++ makes of it for dropout, smoothing and powers.
_OF_A_FLOAT: tuple[Callable[[Any], Any], ...] = (
    float,
    lambda x: -float(x),
    lambda x: 1.0 - float(x),
    lambda x: float(x) - 1.0,
    lambda x: 1.0 / float(x) if x else None,
    lambda x: 1.0 / (1.0 - float(x)) if x != 1 else None,
)


@dataclass(eq=False)
class Plan:
    """Runs that read alike number their registers alike."""

    guards: GuardSet
    prologue: list[Statement]
    """What needs nothing from the device, and so is done first. It can be undone."""
    events: list[Any]
    """Segments and statements."""
    result: Register
    passed: dict[Register, Any]
    """The `Tracked` of each variable that an op on the device was given."""
    given: dict[Register, Any]
    """The value of each variable that the guards find."""
    generators: list[Register]
    survivors: list[Register]
    """The storages that the run made, and that outlive it."""
    #: `solve` gives it the numbers of the runs that agree, and checks that keep to them.
    samples = checks = key = ()  # type: Any
    replays = failures = audit_at = 0

    def __post_init__(self) -> None:
        events = self.events
        self.segments = [event for event in events if isinstance(event, Segment)]
        phases = (x.source and x.source[-1] for each in self.segments for x in each.ops)
        self.has_backward = source.BACKWARD in phases
        self.updates = sum(len(each.transactions) for each in self.segments)
        # Output waits for the last event at which a replay may have to be abandoned.
        end = max((i + 1 for i, x in enumerate(events) if x.may_differ), default=0)
        self._ordered = sorted(events[:end], key=lambda x: x.is_output) + events[end:]
        self._tentative = sum(not x.is_output for x in events[:end])
        last_write = max((x.place for x in self.prologue if x.undo), default=0)
        self._waits_early = any(x.alive is not None for x in events[:last_write])
        #: The last event that needs the tape. If it is a segment, that can stay off the tape.
        self._last = next((x for x in reversed(events[end:]) if x.needs_tape), None)
        last_use = {x: i for i, event in enumerate(self._ordered) for x in event.registers()}
        used = {*last_use, *self.passed, *(x for each in self.prologue for x in each.registers())}
        self.guards.wanted = [x for x in {*used, *self.generators} if x >= 0]
        self.given = {x: value for x, value in self.given.items() if x in used}
        #: The registers to clear before each launch, where the function had let go of them.
        self._releases: dict[int, Registers] = {}
        held = {x: last for x, last in last_use.items() if x < 0 and x not in self.passed}
        for i, alive in ((i, x.alive) for i, x in enumerate(self._ordered) if x.alive is not None):
            self._releases[i] = {x: None for x, last in held.items() if last < i and x not in alive}
            held = {x: last for x, last in held.items() if x not in self._releases[i]}

    def difference(self, new: "Plan", found: dict[Register, Any]) -> Difference | None:
        """`found` has the variables that this plan's guards found before the new run."""
        branches = ([x for x in plan.events if x.may_differ] for plan in (self, new))
        for a, b in zip(*branches, strict=False):
            if not a.is_like(b):  # the device has given a branch another value
                return VALUE, b.site
        old, now = ([x for each in plan.segments for x in each.outline[0]] for plan in (self, new))
        nodes = (node for segment in new.segments for node in segment.ops)
        for a, b, node in zip_longest(old, now, nodes):
            if a != b and not (a and b and _facts(*a) == _facts(*b)):
                return OPS, node.source if node else None
        if self.guards.paths != new.guards.paths or self.passed.keys() != new.passed.keys():
            return VALUE, None  # as when a cache has been filled
        for a, b in zip_longest(self.prologue + self.events, new.prologue + new.events):
            if not (a and a.is_like(b)):
                return STATE, (b or a).site
        # The run must read what the guards read before it, or something unseen wrote there.
        is_same = all(same_value(x, new.given.get(register, x)) for register, x in found.items())
        return None if is_same else (STATE, None)

    def prepare(self, registers: Registers) -> Undoings:
        """Does the prologue, and gives what undoes it. It raises if that leads elsewhere."""
        undoings: Undoings = []
        if self._waits_early:  # an earlier step's failure sets counts back, and must come first
            in_flight.wait()
            in_flight.look()
        for event in (*self.prologue, *self.checks):
            try:
                if event.undo:
                    undoings += [(event.place, each) for each in event.undoing(registers)]
                is_as_before = event.perform(registers)
            except Exception:  # the function then runs, and raises what it would at its own line
                is_as_before = False
            if not is_as_before:
                undo(undoings)
                refuse(f"it depends on {event.subject}, which changed", "", event.site)
        return undoings

    def replay(self, registers: Registers, undoings: Undoings, given: Any) -> Replayed:
        """Call it with the tape's lock held. If it raises `NotReplayableError`, nothing is done.

        If a barrier follows, `given` is the list that holds the arguments, and is emptied.
        """
        bound, stream = None, rng.stream
        if self._tentative:
            generators = map(registers.__getitem__, self.generators)
            undoings += [(-1, functools.partial(x.set_state, x.get_state())) for x in generators]
            undoings.append((-1, functools.partial(setattr, stream, "draws", stream.draws)))
        try:
            for i, event in enumerate(self._ordered):
                registers.update(self._releases.get(i, ()))
                if i < self._tentative:
                    undoings += [(-1, each) for each in event.undoing(registers)]
                if given and event is self._last and isinstance(event, Segment):
                    bound = event.bind(registers)
                elif not event.perform(registers):
                    if i < self._tentative:
                        refuse(VALUE, "", event.site)
                    call = f"the call at {source.describe(event.site)} gave another kind of result"
                    raise LazyTPUError(f"lazytpu.jit cannot finish a replay: {call} than before.")
        except BaseException as error:
            if bound:
                bound.append()
            # After any other error, the function would have done some of its prologue.
            done = -2 if type(error) is NotReplayableError else i - isinstance(event, Segment)
            undo([x for x in undoings if x[0] > done])
            raise
        replayed = registers[self.result], [registers[x] for x in self.survivors]
        if bound:
            for holder in given, registers, undoings:
                holder.clear()
            bound.finish()
        return replayed


def undo(undoings: Undoings) -> None:
    while undoings:
        undoings.pop()[1]()


def _facts(op: Any, *operands: Any) -> tuple[Any, ...]:
    """An op that went unused is forgotten, and then made again as another object."""
    return operands, op.target, op.operands, op.results, repr((op.args, op.kwargs)), op.precision


def solve(plan: Plan, earlier: list[Any]) -> Difference | None:
    """Gives the plan its formulas and checks, unless a number changed and follows no variable.

    `earlier` has the variables and the numbers of runs that differed in nothing else.
    """
    places = [(segment, *x) for segment in plan.segments for x in segment.open_numbers()]
    variables, numbers = plan.passed, [node.numbers[i] for _, node, i in places]
    sample = {x: each.value for x, each in variables.items()}, numbers
    plan.samples, plan.checks = [*earlier[-_SAMPLES_KEPT:], sample], []
    series = {x: [values[x] for values, _ in plan.samples] for x in variables}
    # The runtime copies ops, as for a checkpoint, so an equal number may be a variable's too.
    others, followed = set(numbers), set[Register]()
    inexact = {
        x: None for x, each in variables.items() if not each.is_exact or each.value in others
    }
    dynamic = {x: series[x] for x in inexact if not _is_constant(series[x])}
    for segment in plan.segments:
        segment.formulas = list(segment.exact)
    columns = zip(*(each for _, each in plan.samples), strict=True)
    for (segment, node, position), column in zip(places, columns, strict=True):
        if _is_constant(column):
            continue
        if not (fits := _fits(column, dynamic, plan)):
            return NUMBER, node.source
        segment.formulas.append((node.value, position, *fits[0]))
        if not followed.issuperset(dict(fits)):
            first, *rivals = (call(compute, x) for x, compute in fits)
            subject = f"whether {variables[fits[0][0]].label} equals another number"
            plan.checks += [Statement(None, Code("{} == {}", first, x), subject) for x in rivals]
        followed.update(dict(fits))
    for x, each in variables.items():
        if x in inexact and x not in dynamic:
            plan.checks.append(Statement(None, call(same_value, x, each.value), each.label))
        elif not (each.is_offset or each.is_exact or x in followed):
            return NUMBER, None
        elif not each.is_offset:  # PyTorch's own code branches on a sign, and on 0 and 1
            is_known = Code("{} in {}", call(range_of, x), set(map(range_of, series[x])))
            plan.checks.append(Statement(None, is_known, f"the sign or range of {each.label}"))
    return None


def _is_constant(values: Sequence[Any]) -> bool:
    return all(same_value(values[0], value) for value in values[1:])


def _fits(column: Sequence[Any], dynamic: dict[Register, Any], plan: Plan) -> list[Any]:
    """The variables that give these numbers, each with the simplest formula by which any does."""
    fits: list[Any] = []
    for form in (None,) if type(column[0]) is int else _OF_A_FLOAT:
        for x, values in () if fits else dynamic.items():
            shift = column[0] - values[0] if plan.passed[x].is_offset else 0
            compute = form or functools.partial(operator.add, shift)
            if all(map(same_value, map(compute, values), column)):
                fits.append((x, compute))
    return fits
