"""Finds what a run has written to the Python objects that were there before it."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.replay.guards import places
from lazytpu.replay.guards.bytecode import ATTRIBUTE, CELL, GLOBAL, ITEM, End
from lazytpu.replay.guards.checks import VARIABLE, describe
from lazytpu.replay.guards.mentions import WHOLE, Mentions, Use
from lazytpu.replay.guards.places import MISSING, Place
from lazytpu.replay.guards.survey import Survey
from lazytpu.replay.observing import floats
from lazytpu.replay.observing.registry import Registry
from lazytpu.replay.plans.events import Writes
from lazytpu.replay.plans.templates import Constant, Frozen, Register, Template
from lazytpu.replay.refusal import NotReplayableError

_GRAD = vars(torch._C.TensorBase)["grad"]


@dataclass(slots=True)
class _Watch:
    holder: Any
    register: Register
    place: Place
    key: Any
    use: Use = WHOLE
    path: str = ""
    """Only that of a counter or a log."""
    may_skip: bool = False
    last: Any = None

    def read(self) -> Any:
        if self.place is places.DATA:
            return places.window_of(self.holder)
        if self.key is _GRAD and not self.holder.is_leaf:
            raise NotReplayableError("it gives a history to a tensor that it did not make")
        return self.place.read(self.holder, self.key)

    def is_as_it_was(self, now: Any) -> bool:
        if self.place is places.CONTENTS or (self.place is places.DATA and now is not None):
            last = self.last
            same = operator.is_ if self.place is places.CONTENTS else operator.eq
            return len(now) == len(last) and all(map(same, now, last))
        return now == self.last if self.place is places.TAIL else now is self.last


class Changes:
    def __init__(self, survey: Survey, mentions: Mentions, registry: Registry) -> None:
        self._registry = registry
        self._watches: dict[Any, _Watch] = {}
        self._written: list[_Watch] = []
        #: The counters and logs that have changed, and that a replay leaves alone.
        self.skipped: dict[str, None] = {}
        for holder, place, key, node, use in survey.slots.values():
            watch = self._watch(holder.value, Register(holder.index), place, key, use)
            if place is places.TAIL or (node and use.is_only(End.ADD, End.COUNT)):
                watch.path = (node or holder).path
                watch.may_skip = _may_skip(node or holder, use, mentions)
        for node in survey.objects.values():
            if isinstance(node.value, LazyTPUTensor) and node.value.is_leaf:
                self._watch(node.value, Register(node.index), places.FIELD, _GRAD)
        self._keys = [
            (x.value, Register(x.index), set(dict.keys(x.value))) for x in survey.namespaces
        ]

    def _watch(
        self, holder: Any, register: Register, place: Place, key: Any, use: Use = WHOLE
    ) -> _Watch:
        if (watch := self._watches.get(name := (id(holder), place, key))) is None:
            watch = self._watches[name] = _Watch(holder, register, place, key, use)
            watch.last = watch.read()
        return watch

    def pass_over(self) -> None:
        """For what a live call has changed, since it will do so again."""
        for watch in self._watches.values():
            watch.last = watch.read()
        for namespace, _, keys in self._keys:
            keys.update(dict.keys(namespace))

    def collect(self) -> Writes | None:
        """Those since the last time."""
        for namespace, register, keys in self._keys:
            for key in [key for key in dict.keys(namespace) if key not in keys]:
                keys.add(key)
                if (id(namespace), places.ITEM, key) not in self._watches:
                    self._watch(namespace, register, places.ITEM, key).last = MISSING
        known = len(self._registry.containers)
        changes = tuple(self._changes())
        for container in self._registry.containers[known:]:
            if home := self._registry.find(container):
                self._watch(container, home, places.CONTENTS, None)
        return Writes(changes) if changes else None

    def _changes(self) -> Iterator[tuple[Place, Register, Any, Template]]:
        for watch in list(self._watches.values()):
            now, last, place = watch.read(), watch.last, watch.place
            if watch.is_as_it_was(now):
                continue
            watch.last = now
            self._written.append(watch)
            if place is places.DATA:
                value = self._registry.template(watch.holder.detach())
            elif place is places.CONTENTS or place is places.TAIL:
                items = now if place is places.CONTENTS else watch.holder[last:]
                value = Frozen(tuple, tuple(map(self._registry.template, items)))
            elif watch.path and type(last) is int:
                if type(now) is not int:
                    raise NotReplayableError(f"{describe(watch.path)} is no longer an int")
                place, value = places.sum_in(place), Constant(now - last)
            else:
                value = self._registry.template(now)
            if (
                watch.may_skip
                and _is_constant(value)
                and (place is not watch.place or not watch.key)
            ):
                self.skipped[describe(watch.path)] = None
            else:
                yield place, watch.register, watch.key, value

    def untrack(self) -> None:
        """Leaves plain floats wherever the run has stored tracked ones."""
        for watch in self._written:
            if watch.place is places.CONTENTS or watch.place is places.TAIL:
                places.fill(watch.holder, floats.untracked(places.contents_of(watch.holder)))
            elif watch.place is not places.DATA:
                now = watch.place.read(watch.holder, watch.key)
                if (plain := floats.untracked(now)) is not now:
                    watch.place.write(watch.holder, watch.key, plain)


def _may_skip(node: Any, use: Use, mentions: Mentions) -> bool:
    """Whether it only counts or logs the function's runs. A module's attributes are its state."""
    holder = node.parent
    if End.ADD in use.ends or (holder.parent and isinstance(holder.parent.value, torch.nn.Module)):
        return False
    name = node.label.lstrip(f".{VARIABLE}")
    scopes = (GLOBAL, CELL) if node.label.startswith(VARIABLE) else (ATTRIBUTE,)
    names = [(ITEM, node.key)] if node.label.startswith("[") else [(s, name) for s in scopes]
    return node.label.startswith("[") or mentions.readable.isdisjoint(names)


def _is_constant(value: Template) -> bool:
    return type(value) is Constant or (
        type(value) is Frozen and all(map(_is_constant, value.items))
    )
