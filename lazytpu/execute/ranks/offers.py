"""What ranks tell each other of their pending work, and the terms that all derive from it."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lazytpu.errors import LazyTPUError
from lazytpu.execute.ranks.pending import Pending
from lazytpu.ir.collectives import Call, Groups
from lazytpu.runtime.rendezvous import Ranks, Rendezvous
from lazytpu.tape import listener


class RanksDisagreeError(LazyTPUError):
    """Ranks called different collectives. Every one of them raises it."""


class Offer(NamedTuple):
    """The fields are those of `Pending`."""

    calls: Sequence[Call]
    digests: Sequence[str] = ()
    independent: int = 0
    leading: int = 0

    @classmethod
    def parse(cls, text: str) -> "Offer":
        calls, *rest = json.loads(text)
        calls = [Call(what, group, tuple(ranks), *more) for what, group, ranks, *more in calls]
        return cls(calls, *rest)


class Terms(NamedTuple):
    ranks: Ranks
    groups: tuple[Groups, ...]
    """For each of the next collectives that these ranks can run together."""
    is_all_alike: bool
    alike: int
    """How many of those depend on the same ops in every rank."""
    independent: int
    """How many of those wait for no other's result."""
    are_ready: bool
    """Whether no rank has another op to run before the independent ones."""


def on_host(rendezvous: Rendezvous, call: Call, note: Any = None) -> list[Any]:
    """Checks that the group's ranks have all come to this call, and gives the note of each."""
    listener.tell(listener.Event.UNREPEATABLE, "it waits for other ranks")
    messages = rendezvous.exchange(call.members, [json.dumps(Offer([call])), note], call.timeout)
    heard = dict(zip(call.members, messages, strict=True))
    _check_first_calls(rendezvous, {rank: Offer.parse(text) for rank, (text, _) in heard.items()})
    return [heard[rank][1] for rank in call.ranks]


def negotiate(rendezvous: Rendezvous, pending: Pending, note: Any) -> tuple[Terms, list[Any]]:
    """The terms, and each rank's note. It takes one round, unless a mesh's rows differ."""
    first = pending.calls[0]
    text, mesh = pending.cache.memoized(_offer, pending, rendezvous.rank)
    if mesh and (heard := rendezvous.try_exchange("mesh", mesh, [text, note], first.timeout)):
        terms = pending.cache.memoized(_terms, mesh, *[text for text, _ in heard])
        if terms.groups:
            return terms, [note for _, note in heard]
    texts, notes = zip(
        *rendezvous.exchange(first.members, [text, note], first.timeout), strict=True
    )
    terms = pending.cache.memoized(_terms, first.members, *texts)
    if not terms.groups:
        _check_first_calls(rendezvous, dict(zip(terms.ranks, map(Offer.parse, texts), strict=True)))
    return terms, [*notes]


def _offer(pending: Pending, rank: int) -> tuple[str, Ranks | None]:
    """Its text, and the ranks of the `DeviceMesh` whose axes its calls cross, if several."""
    calls = pending.calls
    text = json.dumps(Offer(calls, pending.digests(), pending.independent(), pending.leading()))
    if not all(call.is_axis for call in calls):
        return text, None
    rows = {frozenset(call.ranks) for call in calls}
    axes = [row for row in rows if not any(row < other for other in rows)]
    # Rows of a mesh are translates of each other. A wrong guess finds a rank absent, and no more.
    mesh = sorted(rank + sum(x - rank for x in corner) for corner in itertools.product(*axes))
    is_grid = mesh[0] >= 0 and len(set(mesh)) == len(mesh) > len(calls[0].ranks)
    return text, tuple(mesh) if is_grid else None


def _check_first_calls(rendezvous: Rendezvous, offers: Mapping[int, Offer]) -> None:
    (first, expected), *others = [(rank, offer.calls[0]) for rank, offer in offers.items()]
    for rank, call in others:
        if call[:3] != expected[:3]:
            rendezvous.fail(
                f"ranks called different collectives: rank {first} called {expected.what} in "
                f"group {expected.group}, and rank {rank} called {call.what} in group {call.group}"
            )
            raise RanksDisagreeError(rendezvous.failure)


def _terms(ranks: Ranks, *texts: str) -> Terms:
    offers, groups = [*map(Offer.parse, texts)], []
    for calls in zip(*(offer.calls for offer in offers), strict=False):
        made = {rank: call[:3] for rank, call in zip(ranks, calls, strict=True)}
        if len({(call.what, len(call.ranks)) for call in calls}) > 1 or any(
            made.get(other) != call[:3] for call in calls for other in call.ranks
        ):
            break  # this call is checked again when it comes first
        groups.append(tuple(sorted({tuple(map(ranks.index, call.ranks)) for call in calls})))

    def agree(position: int) -> bool:
        digests = {offer.digests[position] for offer in offers}
        return len(digests) == 1 and "" not in digests

    is_all = all(len(offer.calls) == len(groups) for offer in offers) and agree(-1)
    alike = next((i for i in range(len(groups)) if not agree(i)), len(groups))
    independent = min(len(groups), *(offer.independent for offer in offers))
    are_ready = all(offer.leading >= independent for offer in offers)
    return Terms(ranks, tuple(groups), is_all, alike, independent, are_ready)
