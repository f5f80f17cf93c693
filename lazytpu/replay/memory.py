"""What is known of one function: its plans, which of them to trust, and when to look again."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from types import CodeType
from typing import Any, NamedTuple

from lazytpu.diagnostics import replays
from lazytpu.errors import LazyTPUError
from lazytpu.ir import source
from lazytpu.replay import modes
from lazytpu.replay.plans import formulas
from lazytpu.replay.plans.code import same_value
from lazytpu.replay.plans.plan import Plan
from lazytpu.replay.plans.trace import Difference, Kind, Trace
from lazytpu.replay.refusal import NotReplayableError

MOST_PLANS, MOST_PLANS_FOR_A_KEY = 64, 16
#: A plan is checked against a real run after this many replays, and then ever less often.
FIRST_AUDIT, LONGEST_AUDIT = 64, 16_384
#: Observing makes a run many times slower, so it is paid for in credit that replays earn.
_MOST_CREDIT, _OBSERVATION, _REFUSAL, _REPLAY = 1024, 32, 128, 8
#: Without credit, a function rests for this many times as long as its last observation took.
_REST = 100

_MOVING_ADVICE = (
    "If that changes on every call, make it a number or a tensor, or keep it out of the function."
)


@dataclass(eq=False)
class Known:
    plan: Plan
    key: Hashable
    is_confirmed: bool
    is_variant: bool
    """Whether it was made because the guards of another plan for its key failed."""
    replays: int = 0
    failures: int = 0
    audit_at: int = field(default_factory=lambda: FIRST_AUDIT)

    @property
    def is_due(self) -> bool:
        return self.replays >= self.audit_at


class Candidate(NamedTuple):
    """A plan whose guards hold for this call."""

    known: Known
    values: dict[int, Any]
    """What they found for each variable."""
    is_prepared: bool
    """Whether it would have been replayed as it is, if it were trusted."""

    @classmethod
    def of(cls, known: Known, registers: list[Any], is_prepared: bool) -> "Candidate":
        wanted = known.plan.trace.given.keys() & known.plan.wanted
        return cls(known, {index: registers[index] for index in wanted}, is_prepared)

    def difference_to(self, trace: Trace) -> Difference | None:
        """What the run read must be what a guard reads before it, or something unseen wrote it."""
        found = (same_value(x, trace.given.get(index, x)) for index, x in self.values.items())
        difference = self.known.plan.trace.first_difference(trace)
        return difference or (None if all(found) else Difference(Kind.STATE))


class Memory:
    def __init__(self) -> None:
        #: The live methods that are followed instead, since the function reads what they set.
        self.opened: set[CodeType] = set()
        #: The last used comes first in each list.
        self._plans: dict[Hashable, list[Known]] = {}
        #: Whether two runs have agreed. From then on one trace is enough for a plan.
        self._is_steady = False
        self._credit, self._rest_until = _MOST_CREDIT, 0.0
        self._registered: Hashable = None
        self.last_obstacle = NotReplayableError(replays.WARM_UP)

    @property
    def is_idle(self) -> bool:
        """Whether a call has nothing to do but run the function."""
        return not self._plans and perf_counter() < self._rest_until

    def plans_for(self, key: Hashable) -> list[Known]:
        return list(self._plans.get(key, ()))

    def has_seen_all_hooks(self) -> bool:
        return self._registered == modes.registrations()

    def may_observe(self) -> bool:
        if self._credit <= 0 and perf_counter() >= self._rest_until:
            self._credit = 2 * _OBSERVATION
        return self._credit > 0

    def pay(self, seconds: float) -> None:
        """For an observation. Guards that never hold would cost each call, so their plans go."""
        self._credit -= _OBSERVATION
        if self._credit <= 0:
            self._rest_until = perf_counter() + _REST * seconds
            keys = {known.key for known in self._all() if known.is_variant}
            for known in [x for x in self._all() if x.key in keys and not x.replays]:
                self._forget(known)

    def note_replay(self, known: Known) -> None:
        known.replays += 1
        self._credit = min(self._credit + _REPLAY, _MOST_CREDIT)
        self._put_first(known)

    def note_failure(self, known: Known) -> None:
        known.failures += 1
        if known.failures > 2 + known.replays:
            self._forget(known)

    def note_change(self, reason: str) -> NotReplayableError:
        self.last_obstacle = NotReplayableError(reason, _MOVING_ADVICE)
        return self.last_obstacle

    def learn(
        self, key: Hashable, seen: Trace | NotReplayableError, candidates: Sequence[Candidate]
    ) -> NotReplayableError | None:
        """It gives what keeps such a call from being replayed, if anything does."""
        has_new_hooks, self._registered = not self.has_seen_all_hooks(), modes.registrations()
        audited = next((x for x in candidates if x.is_prepared and x.known.is_due), None)
        for known in self._all() if has_new_hooks else ():
            self._forget(known)
            self._is_steady, audited = False, None
        obstacle = None
        if isinstance(seen, NotReplayableError):
            self._credit -= _REFUSAL
            self.last_obstacle = obstacle = seen
            if audited:
                self._forget(audited.known)
        elif audited and self._passes(audited, seen):
            self._credit += _OBSERVATION
        else:
            obstacle = self._learn_trace(key, seen, candidates)
        return obstacle

    def _learn_trace(
        self, key: Hashable, trace: Trace, candidates: Sequence[Candidate]
    ) -> NotReplayableError | None:
        obstacle = None
        for candidate in candidates:
            try:
                if (difference := candidate.difference_to(trace)) is None:
                    plan, self._is_steady = Plan(trace, candidate.known.plan.samples), True
                    self._forget(candidate.known)
                    for known in self._all():
                        known.is_confirmed = True
                    self._remember(plan, key)
                    return None
            except formulas.UnexplainedError as error:
                difference = Difference(Kind.NUMBER, error.site)
            if difference.kind is Kind.NUMBER or candidate.is_prepared:
                reason = f"from one run to the next, {difference.kind.value}"
                self.last_obstacle = obstacle = NotReplayableError(
                    reason, _MOVING_ADVICE, difference.site
                )
                if difference.kind is not Kind.VALUE:
                    self._is_steady = False
                    self._forget(candidate.known)
        self._remember(Plan(trace, ()), key, is_variant=key in self._plans)
        return obstacle

    def _passes(self, audited: Candidate, trace: Trace) -> bool:
        """It raises if the plan's replays may have been wrong, and is false if it cannot tell."""
        known, difference = audited.known, audited.difference_to(trace)
        if difference is None and (miss := formulas.first_miss(known.plan.trace, trace)):
            difference = Difference(Kind.NUMBER, *miss)
        if difference is None or difference.kind is Kind.VALUE:
            interval = 1 if difference else min(4 * known.audit_at, LONGEST_AUDIT)
            known.audit_at = known.replays + interval
            return difference is None
        self._forget(known)
        self._is_steady = False
        raise LazyTPUError(
            f"lazytpu.jit ran the function to check its replays, and {difference.kind.value}, at "
            f"{source.describe(difference.site or source.here())}. It depends on state that no "
            "guard can see, so replays since the last check may have been wrong. Pass that state "
            "as an argument."
        )

    def _all(self) -> list[Known]:
        return [known for plans in self._plans.values() for known in plans]

    def _remember(self, plan: Plan, key: Hashable, is_variant: bool = False) -> None:
        self._put_first(Known(plan, key, self._is_steady, is_variant))
        del self._plans[key][MOST_PLANS_FOR_A_KEY:]
        while len(self._all()) > MOST_PLANS:
            self._forget(next(iter(self._plans.values()))[-1])

    def _put_first(self, known: Known) -> None:
        others = self._plans.pop(known.key, ())
        self._plans[known.key] = [known, *(other for other in others if other is not known)]

    def _forget(self, known: Known) -> None:
        if others := [other for other in self._plans.get(known.key, ()) if other is not known]:
            self._plans[known.key] = others
        else:
            self._plans.pop(known.key, None)
