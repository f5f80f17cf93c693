"""What ranks tell each other of their pending work, and what they all conclude from it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lazytpu.errors import LazyTPUError
from lazytpu.execute.ranks.pieces import Remainder
from lazytpu.ir.collectives import Call, Groups
from lazytpu.runtime.meetings import Meetings, Ranks

Texts = Mapping[int, str]
"""Each rank's offer, as it was sent."""


class RanksDisagreeError(LazyTPUError):
    """Ranks called different collectives. Every one of them raises it."""


class Offer(NamedTuple):
    calls: Sequence[Call]
    digests: Sequence[str] = ()
    wave: int = 0
    note: Any = None
    """For a meeting that is held on the host alone."""

    @classmethod
    def parse(cls, text: str) -> "Offer":
        calls, *rest = json.loads(text)
        return cls(
            [Call(what, group, tuple(ranks), *more) for what, group, ranks, *more in calls], *rest
        )


class Terms(NamedTuple):
    """Each of these ranks comes to the same."""

    ranks: Ranks
    groups: tuple[Groups, ...]
    """For each of the next collectives that these ranks can run together."""
    is_all_alike: bool
    alike: int
    """How many of those depend on the same ops in every rank."""
    wave: int


def members(call: Call) -> Ranks:
    return tuple(sorted(call.ranks))


def on_host(meetings: Meetings, call: Call, note: Any = None) -> list[Any]:
    """Checks that the group's ranks have all come to this call, and gives the note of each."""
    texts = _first_round(meetings, call, json.dumps(Offer([call], note=note)))
    offers = {rank: Offer.parse(text) for rank, text in texts.items()}
    _check_first_calls(meetings, offers)
    return [offers[rank].note for rank in call.ranks]


def negotiate(meetings: Meetings, rest: Remainder) -> Terms:
    text = rest.memory.get("offer")
    if text is None:
        rest.memory.put("offer", text := json.dumps(Offer(rest.calls, rest.digests(), rest.wave())))
    texts = _first_round(meetings, rest.calls[0], text)
    rows = _rows(rest.calls)
    if not {rank for row in rows for rank in row} <= texts.keys():
        texts = _across_mesh(meetings, rows, texts, rest.calls[0].timeout) or texts
    key = tuple(sorted(texts.items()))
    terms = rest.memory.get(key)
    if terms is None:
        offers = {rank: Offer.parse(text) for rank, text in key}
        _check_first_calls(meetings, {rank: offers[rank] for rank in rows[0]})
        rest.memory.put(key, terms := _terms(offers))
    return terms


def _first_round(meetings: Meetings, call: Call, text: str) -> Texts:
    """With the group of the first call. Those who came on a later round turn back, and return."""
    while not (texts := _round(meetings, members(call), 0, {meetings.rank: text}, call.timeout)):
        pass
    return texts


def _round(meetings: Meetings, ranks: Ranks, number: int, known: Texts, timeout: float) -> Texts:
    """All that these ranks know, or nothing if they did not all come for this round."""
    heard = [json.loads(x) for x in meetings.meet(ranks, json.dumps([number, known]), timeout)]
    if any(theirs != number for theirs, _ in heard):
        return {}
    return {int(rank): text for _, texts in heard for rank, text in texts.items()}


def _rows(calls: Sequence[Call]) -> list[Ranks]:
    return list(dict.fromkeys(map(members, calls)))


def _across_mesh(meetings: Meetings, rows: list[Ranks], known: Texts, timeout: float) -> Texts:
    """Passes the offers along each axis of a `DeviceMesh`, so that its ranks can share a program.

    Only while all make the same calls, since each must then wait for the others anyway.
    """
    offers: dict[int, Offer] = {}
    for number, row in enumerate([*rows[1:], None], 1):
        offers = {rank: offers.get(rank) or Offer.parse(text) for rank, text in known.items()}
        patterns = {_pattern(offer.calls) for offer in offers.values()}
        if len(patterns) != 1 or None in patterns:
            return {}
        if row is not None:
            known = _round(meetings, row, number, known, timeout)
    return known if _all_have_heard(offers) else {}


def _pattern(calls: Sequence[Call]) -> tuple[Any, ...] | None:
    rows = _rows(calls)
    if not all(call.is_axis for call in calls):
        return None
    return tuple((call.what, len(call.ranks), rows.index(members(call))) for call in calls)


def _all_have_heard(offers: Mapping[int, Offer]) -> bool:
    """Whether those rounds have told every one of these ranks of just these ranks."""
    heard = {rank: {rank} for rank in offers}
    for rows in zip(*(_rows(offer.calls) for offer in offers.values()), strict=True):
        row_of = dict(zip(offers, rows, strict=True))
        if any(row_of.get(other) != row for row in rows for other in row):
            return False
        heard = {rank: set().union(*map(heard.__getitem__, row)) for rank, row in row_of.items()}
    return all(ranks == offers.keys() for ranks in heard.values())


def _check_first_calls(meetings: Meetings, offers: Mapping[int, Offer]) -> None:
    (first, expected), *others = [(rank, offer.calls[0]) for rank, offer in offers.items()]
    for rank, call in others:
        if call[:3] != expected[:3]:
            error = RanksDisagreeError(
                f"ranks called different collectives: rank {first} called {_described(expected)}, "
                f"and rank {rank} called {_described(call)}"
            )
            meetings.fail(str(error))
            raise error


def _described(call: Call) -> str:
    return f"{call.what} in group {call.group}"


def _terms(offers: Mapping[int, Offer]) -> Terms:
    ranks, groups = tuple(offers), []
    for calls in zip(*(offer.calls for offer in offers.values()), strict=False):
        made = {rank: call[:3] for rank, call in zip(ranks, calls, strict=True)}
        if len({(call.what, len(call.ranks)) for call in calls}) > 1 or any(
            made.get(other) != call[:3] for call in calls for other in call.ranks
        ):
            break  # it is looked at again when it comes first
        groups.append(tuple(sorted({tuple(map(ranks.index, call.ranks)) for call in calls})))

    def agree(position: int) -> bool:
        digests = {offer.digests[position] for offer in offers.values()}
        return len(digests) == 1 and "" not in digests

    is_all = all(len(offer.calls) == len(groups) for offer in offers.values()) and agree(-1)
    alike = next((i for i in range(len(groups)) if not agree(i)), len(groups))
    wave = min(len(groups), *(offer.wave for offer in offers.values()))
    return Terms(ranks, tuple(groups), is_all, alike, wave)
