"""One function's plans: whether to trust them, and when to observe the function again."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from lazytpu.diagnostics import replays
from lazytpu.errors import LazyTPUError
from lazytpu.ir import source
from lazytpu.lru import LRU
from lazytpu.replay import NotReplayableError, modes
from lazytpu.replay.plans.plan import NUMBER, VALUE, Plan, solve

MOST_PLANS, MOST_PLANS_FOR_A_KEY = 64, 16
#: A plan is checked against a real run after this many replays, and then ever less often.
FIRST_AUDIT, LONGEST_AUDIT = 64, 16_384
#: A trace costs as much as eight replays save, so all but the first few shapes must first recur.
_FIRST_SHAPES, _REPEATS = 3, 8
#: Observing makes a run many times slower, so it is paid for in credit that replays earn.
_MOST_CREDIT, _OBSERVATION, _REFUSAL, _REPLAY = 1024, 32, 128, 8
#: Without credit, a function rests for this many calls, or three times as many as it has had.
_REST = 2048
_ADVICE = "If that changes on every call, make it a number or a tensor, or do without it."
_STALE = (
    "lazytpu.jit ran the function to check its replays, and {}, at {}. It depends on state that no "
    "guard can see, so replays since the last check may have been wrong. Pass it as an argument."
)
Candidate = tuple[Plan, dict[Any, Any], bool]
"""A plan whose guards hold, the variables that they found, and whether it could have replayed."""


class PlanCache:
    def __init__(self) -> None:
        #: The classes whose live methods are traced instead, as the function reads what they set.
        self.opened: set[type] = set()
        self.last_obstacle = NotReplayableError(replays.WARM_UP)
        #: The last used comes first.
        self._plans: list[Plan] = []
        #: Whether the last two runs that should agree did. One trace is then enough for a plan.
        self._is_steady = False
        self._credit, self._calls, self._rest_until = _MOST_CREDIT, 0, 0
        self._repeats: LRU[int] = LRU(capacity=4096)
        self._registered = self._last_key = ()  # type: Any

    def is_idle(self) -> bool:
        """Counts a call, and says whether it has nothing to do but run the function."""
        self._calls += 1
        return not self._plans and self._calls < self._rest_until

    def is_trusted(self) -> bool:
        return self._is_steady and self._registered == modes.registrations()

    def plans_for(self, key: Hashable) -> list[Plan]:
        return [plan for plan in self._plans if plan.key == key]

    def has_recurred(self, shapes: Hashable) -> bool:
        """Counts a run with these shapes, and says whether they are worth a trace."""
        first = _REPEATS if len(self._repeats.entries) < _FIRST_SHAPES else 0
        self._repeats.put(shapes, count := (self._repeats.get(shapes) or first) + 1)
        return count >= _REPEATS

    def may_observe(self) -> bool:
        if self._credit <= 0 and self._calls >= self._rest_until:
            self._credit = 2 * _OBSERVATION
        return self._credit > 0

    def pay(self) -> None:
        """For an observation. Rival plans whose guards never hold would slow each call, and go."""
        self._credit -= _OBSERVATION
        if self._credit <= 0:
            self._rest_until = self._calls + max(_REST, 3 * self._calls)
            rivals = Counter(plan.key for plan in self._plans)
            self._forget(*(x for x in self._plans if rivals[x.key] > 1 and not x.replays))

    @contextlib.contextmanager
    def replaying(self, plan: Plan) -> Iterator[None]:
        try:
            yield
        except NotReplayableError:
            plan.failures += 1
            self._forget(plan if plan.failures > 2 + plan.replays else None)
            raise
        plan.replays += 1
        self._credit = min(self._credit + _REPLAY, _MOST_CREDIT)
        self._plans.sort(key=lambda other: other is not plan)

    def why_not(self, given: list[Any], key: Any, found: list[Candidate]) -> NotReplayableError:
        """Why this call runs, as far as that shows beforehand."""
        plans, last = self.plans_for(key), self._last_key
        if found or not (plans or (last and last != key)):
            is_audit = any(plan.replays >= plan.audit_at for plan, _, _ in found)
            return NotReplayableError(replays.AUDIT if is_audit else replays.WARM_UP)
        if not plans:
            mode, shape = "one of PyTorch's modes, such as autocast,", "an argument's shape or type"
            self._note_obstacle(f"{mode if key[0] != last[0] else shape} changed")
        elif self.may_observe():  # of the latest plans, the one whose guards get furthest
            self._note_obstacle(max(plan.guards.failure(given) for plan in plans[:2])[1])
        return self.last_obstacle

    def _note_obstacle(self, reason: str, site: Any = None) -> NotReplayableError:
        self.last_obstacle = NotReplayableError(reason, _ADVICE, site)
        return self.last_obstacle

    def learn(self, new: Any, key: Hashable, found: list[Candidate]) -> NotReplayableError | None:
        """Takes a run's plan or refusal, and gives what keeps such a call from replaying."""
        if has_new_hooks := self._registered != modes.registrations():
            self._plans, self._is_steady = [], False
        self._registered, self._last_key, obstacle = modes.registrations(), key, None
        if isinstance(new, NotReplayableError):
            self._credit, self.last_obstacle = self._credit - _REFUSAL, new
            self._forget(*(x for x, _, is_ready in found if is_ready and x.replays >= x.audit_at))
            return new
        new.key, new.audit_at = key, FIRST_AUDIT
        for plan, values, is_ready in found:
            is_audit = is_ready and plan.replays >= plan.audit_at and not has_new_hooks
            difference = plan.difference(new, values) or solve(new, plan.samples)
            if difference is None:
                self._is_steady, self._credit = True, self._credit + _OBSERVATION * is_audit
                interval = min(4 * plan.audit_at, LONGEST_AUDIT) if is_audit else FIRST_AUDIT
                new.replays, new.audit_at, obstacle = plan.replays, plan.replays + interval, None
                self._forget(plan)
                break
            kind, site = difference
            if kind is NUMBER or is_ready:
                obstacle = self._note_obstacle(f"from one run to the next, {kind}", site)
            if kind is VALUE:
                plan.audit_at += is_audit  # the check has shown nothing
            elif kind is NUMBER or is_ready:
                self._is_steady = False
                self._forget(plan)
                if is_audit:
                    raise LazyTPUError(_STALE.format(kind, source.describe(site or source.here())))
        else:
            solve(new, [])
        self._forget(*self.plans_for(key)[MOST_PLANS_FOR_A_KEY - 1 :])
        self._plans = [new, *self._plans[: MOST_PLANS - 1]]
        return obstacle

    def _forget(self, *plans: Plan | None) -> None:
        self._plans = [plan for plan in self._plans if plan not in plans]
