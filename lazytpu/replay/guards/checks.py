"""Follows a survey's paths again from a new call's arguments, and compares what it finds.

Nothing is held by identity but classes and code, so a replaced batch, layer or optimizer state of
the same form passes. All paths of one length and kind are followed by one `map`.
"""

from __future__ import annotations

import enum
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazytpu.ir import Layout, locations
from lazytpu.replay.guards.places import MISSING

NO_KEY: Any = object()


class Check(enum.Enum):
    SAME = enum.auto()
    EQUAL = enum.auto()
    DISTINCT = enum.auto()
    """From the others that are so marked."""


class Node:
    """An object, and the step that leads to it from its parent."""

    __slots__ = ("check", "depth", "index", "key", "label", "parent", "reader", "value")

    def __init__(
        self,
        value: Any,
        label: str,
        parent: Node | None = None,
        reader: Any = None,
        key: Any = NO_KEY,
    ) -> None:
        self.value, self.label, self.parent = value, label, parent
        self.reader, self.key = reader, key
        self.depth: int = parent.depth + 1 if parent else 0
        #: Another node stands for "the same object as that".
        self.check: Check | Node | None = None
        self.index = -1

    @property
    def path(self) -> str:
        return (self.parent.path if self.parent else "") + self.label


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class Guards:
    """Making them numbers the nodes. The first `given` come with each call."""

    def __init__(self, nodes: Sequence[Node], given: int) -> None:
        groups: dict[Any, list[Node]] = defaultdict(list)
        for node in nodes:
            groups[node.depth, node.reader, node.key is NO_KEY].append(node)
        roots, *batches = sorted(groups.values(), key=lambda group: group[0].depth)
        ordered = [node for group in (roots, *batches) for node in group]
        for index, node in enumerate(ordered):
            node.index = index
        self.size = len(ordered)
        self._constants = [node.value for node in roots[given:]]
        self._parents = [node.parent.index if node.parent else -1 for node in ordered]
        self._labels = [node.label for node in ordered]
        self._batches = [
            (
                group[0].reader,
                picker([self._parents[node.index] for node in group]),
                () if group[0].key is NO_KEY else ([node.key for node in group],),
            )
            for group in batches
        ]
        checked = {kind: [node for node in ordered if node.check is kind] for kind in Check}
        self._same = {node.index: node.value for node in checked[Check.SAME]}
        self._equal = {node.index: node.value for node in checked[Check.EQUAL]}
        self._aliases = {x.index: x.check.index for x in ordered if isinstance(x.check, Node)}
        self._distinct = [node.index for node in checked[Check.DISTINCT]]
        lists = (self._same, self._equal, self._aliases, self._aliases.values(), self._distinct)
        self._pickers = [picker(list(each)) for each in lists]
        self._equal_values = tuple(self._equal.values())

    def read(self, given: Sequence[Any]) -> list[Any] | None:
        """The object at each node, if all is as it was."""
        found = [*given, *self._constants]
        same, equal, aliases, originals, distinct = self._pickers
        try:
            with torch._C.DisableTorchFunctionSubclass():  # or each getter would look for it
                for reader, parents, keys in self._batches:
                    found += map(reader, parents(found), *keys)
            holds = (
                all(map(operator.is_, same(found), self._same.values()))
                and tuple(equal(found)) == self._equal_values
                and all(map(operator.is_, aliases(found), originals(found)))
                and len({*map(id, distinct(found))}) == len(self._distinct)
            )
        except Exception:  # an object of another kind is on a path
            return None
        return found if holds else None

    def changes(self, given: Sequence[Any]) -> list[str]:
        """In words, what keeps `read` from succeeding. The nearest to the roots come first."""
        found = [*given, *self._constants]
        for reader, parents, keys in self._batches:
            found += map(_attempt, [reader] * self.size, parents(found), *keys)
        told: dict[int, str] = {}
        seen: dict[int, int] = {}
        for index, old in (self._same | self._equal).items():
            new = found[index]
            if new is not old and (index in self._same or type(new) is not type(old) or new != old):
                told[index] = _transition(old, new)
        for index, other in self._aliases.items():
            if found[index] is not found[other]:
                told[index] = f"is no longer {self.describe(other)}"
        for index in self._distinct:
            if (other := seen.setdefault(id(found[index]), index)) != index:
                told[index] = f"is now {self.describe(other)} too"
        reached = [i for i in sorted(told) if found[i] is not _UNREACHED] or sorted(told)
        return [f"{self.describe(index)} {told[index]}" for index in reached]

    def describe(self, index: int) -> str:
        labels = []
        while index >= 0:
            labels.append(self._labels[index])
            index = self._parents[index]
        return describe("".join(reversed(labels)))


_UNREACHED: Any = object()
#: In a path, what follows this starts from a variable. What precedes it only led to its function.
VARIABLE = "\0"


def describe(path: str) -> str:
    return f"`{locations.clipped(locations.printable(path.rpartition(VARIABLE)[2]), 120)}`"


def _attempt(reader: Callable[..., Any], parent: Any, *key: Any) -> Any:
    try:
        return _UNREACHED if parent is _UNREACHED else reader(parent, *key)
    except Exception:
        return _UNREACHED


def _transition(old: Any, new: Any) -> str:
    before, after = map(_shown, (old, new))
    return f"changed from {before} to {after}" if before and after else "changed"


def _shown(value: Any) -> str | None:
    if isinstance(value, type):
        return locations.printable(value.__name__)
    if type(value) is Layout:
        return str(value.type)
    is_plain = value is MISSING or type(value) in (type(None), bool, int, float, str)
    return locations.clipped(locations.printable(repr(value)), 40) if is_plain else None
