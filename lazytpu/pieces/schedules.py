"""Remembers, for steps with the same ops and wiring, where they are cut and how often they ran."""

from dataclasses import dataclass
from typing import Any

from lazytpu.ir import Function, source
from lazytpu.lru import LRU
from lazytpu.pieces import cutting
from lazytpu.pieces.cutting import Cuts
from lazytpu.pieces.expanding import Expansion
from lazytpu.pieces.history import History, Site, site_of
from lazytpu.pieces.plans import Plan
from lazytpu.tape.step import Step


@dataclass(eq=False)
class Schedule:
    """Its steps may differ in their sizes, and in which results they keep."""

    history: History
    cuts: Cuts
    variadic: frozenset[Site]
    """The sites whose number of operands had been seen to change when it was cut."""
    knew_of_differences: bool
    """Whether the barrier's steps had been seen to keep differing by then."""
    runs: int = 0
    """For one of several steps that take turns at a barrier, only those in a row."""
    may_promote: bool = True

    def count_run(self) -> None:
        history = self.history
        is_rare = history.keeps_differing and history.latest is not self and not self.cuts.is_long
        self.runs, history.latest = 1 if is_rare else self.runs + 1, self

    def plan(self, step: Step, entry: Any, is_promoted: bool) -> Plan:
        """`entry` stands for the step's entries."""
        if (plan := _plans.get(key := (entry, step.out_spec, is_promoted))) is None:
            expansion, cuts = Expansion(step.function(), self.variadic), self.cuts
            if len(expansion.ops) != cuts.nodes:
                cuts = cutting.choose(expansion.function, expansion.ops, self.history)
            plan = Plan(expansion, cuts.promoted if is_promoted else cuts.at_first, step.out_spec)
            _plans.put(key, plan)
        return plan


_plans: LRU[Plan] = LRU(capacity=32)
_schedules: LRU[Schedule] = LRU(capacity=1024)
#: By the line of the barrier: that line, its history, and the schedule that was added last.
_barriers: LRU[list[Any]] = LRU(capacity=64)


def schedule_of(step: Step) -> Schedule:
    """Call it at the barrier."""
    key = tuple([entry and (entry[0].name, entry[1:]) for entry in step.recording.entries])
    schedule = _schedules.get(key)
    if schedule is None and step.whole is not None:  # the parts of one step are bound to differ
        schedule = _cut(step.function(), History())
    elif schedule is None:
        if (barrier := _barriers.get(id(line := source.here()))) is None:
            _barriers.put(id(line), barrier := [line, History(), None])
        _, history, previous = barrier
        function = step.function()
        history.add(function, step.owners.values(), previous.runs if previous else 0)
        schedule = barrier[2] = _cut(function, history)
    elif schedule.history.keeps_differing and not (
        schedule.knew_of_differences or schedule.cuts.is_long
    ):
        schedule = _cut(step.function(), schedule.history)
    _schedules.put(key, schedule)
    return schedule


def _cut(function: Function, history: History) -> Schedule:
    variadic = frozenset(history.variadic.intersection(map(site_of, function.nodes)))
    expansion = Expansion(function, variadic)
    cuts = cutting.choose(expansion.function, expansion.ops, history)
    return Schedule(history, cuts, variadic, history.keeps_differing)


def forget() -> None:
    for cache in (_plans, _schedules, _barriers):
        cache.entries.clear()
