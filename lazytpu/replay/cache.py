"""One function's plans: which of them to trust, and when to observe the function again."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from time import perf_counter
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
#: A trace costs as much as eight replays save, so all but the first few shapes must first recur.
_FIRST_SHAPES, _REPEATS, _MOST_SHAPES = 3, 8, 4096
#: Observing makes a run many times slower, so it is paid for in credit that replays earn.
_MOST_CREDIT, _OBSERVATION, _REFUSAL, _REPLAY = 1024, 32, 128, 8
#: Without credit, a function rests for this many times as long as its last observation took.
_REST = 200

_ADVICE = (
    "If that changes on every call, make it a number or a tensor, or keep it out of the function."
)


class Candidate(NamedTuple):
    """A plan whose guards hold for this call."""

    plan: Plan
    values: dict[int, Any]
    """What the guards found for each variable."""
    is_prepared: bool
    """Whether it would have been replayed as it is, if it were trusted."""

    def difference_to(self, trace: Trace) -> Difference | None:
        """The run must read what the guards read before it, or something unseen wrote there."""
        found = (same_value(x, trace.given.get(index, x)) for index, x in self.values.items())
        difference = self.plan.trace.first_difference(trace)
        return difference or (None if all(found) else Difference(Kind.STATE))


class PlanCache:
    def __init__(self) -> None:
        #: The classes whose live methods are traced instead, as the function reads what they set.
        self.opened: set[Any] = set()
        self.last_obstacle = NotReplayableError(replays.WARM_UP)
        #: The last used comes first.
        self._plans: list[Plan] = []
        #: Whether two runs have agreed. From then on one trace is enough for a plan.
        self._is_steady = False
        self._credit, self._rest_until = _MOST_CREDIT, 0.0
        self._repeats: dict[Hashable, int] = {}
        self._registered: Hashable = None
        self._last_key: Any = None

    def is_idle(self) -> bool:
        """Whether a call has nothing to do but run the function."""
        return not self._plans and perf_counter() < self._rest_until

    def plans_for(self, key: Hashable) -> list[Plan]:
        return [plan for plan in self._plans if plan.key == key]

    def has_seen_all_hooks(self) -> bool:
        return self._registered == modes.registrations()

    def has_recurred(self, shapes: Hashable) -> bool:
        """Counts a run with these shapes, and says whether they are worth a trace."""
        if len(self._repeats) >= _MOST_SHAPES:
            del self._repeats[next(iter(self._repeats))]
        first = _REPEATS if len(self._repeats) < _FIRST_SHAPES else 0
        self._repeats[shapes] = self._repeats.pop(shapes, first) + 1
        return self._repeats[shapes] >= _REPEATS

    def may_observe(self) -> bool:
        if self._credit <= 0 and perf_counter() >= self._rest_until:
            self._credit = 2 * _OBSERVATION
        return self._credit > 0

    def pay(self, seconds: float) -> None:
        """For an observation. Guards that never hold would slow each call, so their plans go."""
        self._credit -= _OBSERVATION
        if self._credit <= 0:
            self._rest_until = perf_counter() + _REST * seconds
            keys = {plan.key for plan in self._plans if plan.is_variant}
            self._forget(*(x for x in self._plans if x.key in keys and not x.replays))

    @contextlib.contextmanager
    def replaying(self, plan: Plan) -> Iterator[None]:
        try:
            yield
        except NotReplayableError:
            plan.failures += 1
            if plan.failures > 2 + plan.replays:
                self._forget(plan)
            raise
        plan.replays += 1
        self._credit = min(self._credit + _REPLAY, _MOST_CREDIT)
        self._plans.sort(key=lambda other: other is not plan)

    def why_not(
        self, given: list[Any], key: Any, candidates: Sequence[Candidate]
    ) -> NotReplayableError:
        """Why this call runs, as far as that shows beforehand."""
        plans, last = self.plans_for(key), self._last_key
        if candidates or not (plans or (last and last != key)):
            is_audit = any(candidate.plan.is_due for candidate in candidates)
            return NotReplayableError(replays.AUDIT if is_audit else replays.WARM_UP)
        if not plans:
            mode, shape = "one of PyTorch's modes, such as autocast,", "an argument's shape or type"
            self._note_obstacle(f"{mode if key[0] != last[0] else shape} changed")
        elif self.may_observe():  # of the latest plans, the one whose guards get furthest
            self._note_obstacle(max(plan.trace.guards.failure(given) for plan in plans[:2])[1])
        return self.last_obstacle

    def _note_obstacle(self, reason: str, site: Any = None) -> NotReplayableError:
        self.last_obstacle = NotReplayableError(reason, _ADVICE, site)
        return self.last_obstacle

    def learn(
        self, key: Hashable, seen: Trace | NotReplayableError, candidates: Sequence[Candidate]
    ) -> NotReplayableError | None:
        """Takes an observation, and gives what keeps such a call from replaying, if anything."""
        audited = next((x for x in candidates if x.is_prepared and x.plan.is_due), None)
        if not self.has_seen_all_hooks():
            self._plans, self._is_steady, audited = [], False, None
        self._registered, self._last_key = modes.registrations(), key
        if isinstance(seen, NotReplayableError):
            self._credit -= _REFUSAL
            self._forget(audited and audited.plan)
            self.last_obstacle = seen
            return seen
        if audited and self._passes(audited, seen):
            self._credit += _OBSERVATION
            return None
        return self._learn_trace(key, seen, candidates)

    def _learn_trace(
        self, key: Hashable, trace: Trace, candidates: Sequence[Candidate]
    ) -> NotReplayableError | None:
        obstacle = None
        for candidate in candidates:
            try:
                if (difference := candidate.difference_to(trace)) is None:
                    plan, self._is_steady = Plan(key, trace, candidate.plan.samples), True
                    self._forget(candidate.plan)
                    for other in self._plans:
                        other.is_confirmed = True
                    self._remember(plan, is_variant=False)
                    return None
            except formulas.UnexplainedError as error:
                difference = Difference(Kind.NUMBER, *error.args)
            kind, site = difference
            if kind is Kind.NUMBER or candidate.is_prepared:
                obstacle = self._note_obstacle(f"from one run to the next, {kind.value}", site)
                if kind is not Kind.VALUE:
                    self._is_steady = False
                    self._forget(candidate.plan)
        self._remember(Plan(key, trace, ()), is_variant=bool(self.plans_for(key)))
        return obstacle

    def _passes(self, audited: Candidate, trace: Trace) -> bool:
        """It raises if the plan's replays may have been wrong, and is false if it cannot tell."""
        plan = audited.plan
        difference = audited.difference_to(trace) or formulas.first_miss(plan.trace, trace)
        if difference is None or difference.kind is Kind.VALUE:
            interval = 1 if difference else min(4 * plan.audit_at, LONGEST_AUDIT)
            plan.audit_at = plan.replays + interval
            return difference is None
        self._forget(plan)
        self._is_steady = False
        raise LazyTPUError(
            f"lazytpu.jit ran the function to check its replays, and {difference.kind.value}, at "
            f"{source.describe(difference.site or source.here())}. It depends on state that no "
            "guard can see, so replays since the last check may have been wrong. Pass that state "
            "as an argument."
        )

    def _remember(self, plan: Plan, is_variant: bool) -> None:
        plan.is_confirmed, plan.is_variant, plan.audit_at = self._is_steady, is_variant, FIRST_AUDIT
        self._forget(*self.plans_for(plan.key)[MOST_PLANS_FOR_A_KEY - 1 :])
        self._plans = [plan, *self._plans[: MOST_PLANS - 1]]

    def _forget(self, *plans: Plan | None) -> None:
        self._plans = [plan for plan in self._plans if plan not in plans]
