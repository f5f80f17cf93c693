"""What is known of one function: its plans, which of them to trust, and when to look again."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazytpu.diagnostics import replays
from lazytpu.errors import LazyTPUError
from lazytpu.ir import source
from lazytpu.replay.guards.checks import Guards
from lazytpu.replay.guards.mentions import Mentions
from lazytpu.replay.guards.survey import Movement
from lazytpu.replay.observing.cutting import DisturbedError
from lazytpu.replay.observing.run import Observation
from lazytpu.replay.plans.formulas import UnexplainedError
from lazytpu.replay.plans.plan import Plan
from lazytpu.replay.plans.transcript import Comparison, Difference, Kind
from lazytpu.replay.refusal import NotReplayableError

MOST_PLANS, MOST_PLANS_FOR_A_KEY = 64, 8
#: A plan is checked against a real run after this many replays, and then half as often each time.
FIRST_AUDIT, LONGEST_AUDIT = 64, 1024
#: Observing makes a run several times slower, so it is paid for in credit that other calls earn.
_MOST_CREDIT, _OBSERVATION, _REFUSAL, _REPLAY, _PLAIN_RUN = 1024, 32, 96, 8, 1

_MOVING_ADVICE = (
    "If that changes on every call, make it a float or a tensor, or keep it out of the function."
)


@dataclass(eq=False)
class Known:
    plan: Plan
    key: Hashable
    moving: frozenset[str]
    version: int
    """That of the mentions from which its guards were made."""
    is_confirmed: bool
    path: Hashable = None
    """If it is confirmed once any plan is that took the same lines."""
    replays: int = 0
    failures: int = 0
    audit_at: int = field(default_factory=lambda: FIRST_AUDIT)

    @property
    def is_due(self) -> bool:
        return self.replays >= self.audit_at


class Candidate(NamedTuple):
    """A plan whose guards hold for this call."""

    known: Known
    ids: Sequence[int]
    is_prepared: bool
    """Whether it would have been replayed as it is, if it were trusted."""


class Memory:
    def __init__(self) -> None:
        self.mentions = Mentions()
        self._movement = Movement()
        #: The last used comes first in each list.
        self._plans: dict[Hashable, list[Known]] = {}
        #: The ways through the code that have given the same transcript twice.
        self._steady_paths: set[Hashable] = set()
        self._latest: tuple[Hashable, Guards] | None = None
        self._credit = _MOST_CREDIT
        self.last_obstacle = NotReplayableError("its calls keep differing")

    def plans_for(self, key: Hashable) -> list[Known]:
        return list(self._plans.get(key, ()))

    def movement_for(self, audited: Candidate | None) -> Movement:
        return Movement(set(audited.known.moving), None) if audited else self._movement

    def may_observe(self) -> bool:
        has_credit = self._credit > 0
        self._earn(-_OBSERVATION if has_credit else _PLAIN_RUN)
        return has_credit

    def _earn(self, amount: int) -> None:
        self._credit = min(self._credit + amount, _MOST_CREDIT)

    def note_replay(self, known: Known) -> None:
        known.replays += 1
        self._earn(_REPLAY)
        self._put_first(known)
        for name in known.plan.transcript.skipped:
            if name not in replays.skipped:
                replays.skipped[name] = source.here()

    def note_failure(self, known: Known) -> None:
        known.failures += 1
        if known.failures > 2 + known.replays:
            self._forget(known)

    def note_refusal(self, refusal: NotReplayableError) -> None:
        self._earn(-_REFUSAL)
        self.last_obstacle = refusal

    def why_not(
        self, given: list[Any], key: Any, candidates: Sequence[Candidate]
    ) -> NotReplayableError:
        """Why this call runs, as far as that shows beforehand."""
        if any(candidate.known.is_due for candidate in candidates):
            return NotReplayableError(replays.AUDIT)
        if candidates or self._latest is None:
            return NotReplayableError(replays.WARM_UP)
        rivals = [known.plan.guards for known in self.plans_for(key)] or [self._latest[1]]
        changes = min((guards.changes(given) for guards in rivals), key=len)
        if not changes and key[0] == self._latest[0][0]:  # type: ignore[index]
            return NotReplayableError(replays.WARM_UP)
        reason = changes[0] if changes else "one of PyTorch's modes, such as autocast, changed"
        self.last_obstacle = NotReplayableError(reason, _MOVING_ADVICE)
        return self.last_obstacle

    def learn(
        self,
        key: Hashable,
        seen: Observation,
        candidates: Sequence[Candidate],
        audited: Candidate | None,
    ) -> NotReplayableError | None:
        """It gives what keeps such a call from being replayed, if anything does."""
        if audited and self._passes(audited, seen):
            return None
        if not seen.is_guarded:
            return None
        if seen.refusal:
            self.note_refusal(seen.refusal)
            return seen.refusal
        self._latest, obstacle = (key, seen.guards), None
        for candidate in candidates:
            difference = self._merge(candidate, key, seen)
            if difference is None:
                return None
            if candidate.is_prepared or difference.kind is Kind.NUMBER:
                reason = f"from one run to the next, {difference.kind.value}"
                self.last_obstacle = obstacle = NotReplayableError(
                    reason, _MOVING_ADVICE, difference.site
                )
                if not candidate.known.is_confirmed and difference.kind is not Kind.VALUE:
                    self._forget(candidate.known)
        path = None if candidates else seen.path
        self._remember(
            Plan(seen.transcript, seen.guards, ()), key, path in self._steady_paths, path
        )
        return obstacle

    def _merge(self, candidate: Candidate, key: Hashable, seen: Observation) -> Difference | None:
        old = candidate.known.plan
        difference = _difference(candidate, seen)
        if difference or old.transcript.variables.keys() != seen.transcript.variables.keys():
            return difference or Difference(Kind.VALUE, None)
        try:
            plan = Plan(seen.transcript, seen.guards, old.samples)
        except UnexplainedError as error:
            return Difference(Kind.NUMBER, error.site)
        self._forget(candidate.known)
        self._steady_paths.add(seen.path)
        for known in (known for plans in self._plans.values() for known in plans):
            known.is_confirmed |= known.path == seen.path
        self._remember(plan, key, is_confirmed=True)
        return None

    def _passes(self, audited: Candidate, seen: Observation) -> bool:
        """It raises if the plan's replays may have been wrong, and is false if it cannot tell."""
        known, plan = audited.known, audited.known.plan
        difference = _difference(audited, seen)
        if difference is None and seen.refusal is None:
            difference = plan.wrong_number(seen.transcript)
        kind = difference and difference.kind
        if kind is Kind.VALUE or isinstance(seen.refusal, DisturbedError):
            known.audit_at += 1
            return False
        fault = seen.refusal or difference
        if fault is None:
            known.audit_at = known.replays + min(2 * known.audit_at, LONGEST_AUDIT)
            return True
        self._forget(known)
        if kind is Kind.STATE and known.version != self.mentions.version:
            return False  # the survey has grown, and sees the same writes in another way
        self._steady_paths.clear()
        what = fault.kind.value if isinstance(fault, Difference) else fault.reason
        site = fault.site or source.here()
        raise LazyTPUError(
            f"lazytpu.jit ran the function to check its replays, and {what}, at "
            f"{source.describe(site)}. It depends on state that no guard can see, so replays since "
            "the last check may have been wrong. Pass that state as an argument."
        )

    def _remember(
        self, plan: Plan, key: Hashable, is_confirmed: bool, path: Hashable = None
    ) -> None:
        moving = frozenset(self._movement.paths)
        self._put_first(Known(plan, key, moving, self.mentions.version, is_confirmed, path))
        del self._plans[key][MOST_PLANS_FOR_A_KEY:]
        while sum(map(len, self._plans.values())) > MOST_PLANS:
            self._forget(next(iter(self._plans.values()))[-1])

    def _put_first(self, known: Known) -> None:
        others = self._plans.pop(known.key, ())
        self._plans[known.key] = [known, *(other for other in others if other is not known)]

    def _forget(self, known: Known) -> None:
        if others := [other for other in self._plans.get(known.key, ()) if other is not known]:
            self._plans[known.key] = others
        else:
            self._plans.pop(known.key, None)


def _difference(candidate: Candidate, seen: Observation) -> Difference | None:
    comparison = Comparison(candidate.ids, seen.ids)
    return comparison.first_difference(candidate.known.plan.transcript, seen.transcript)
