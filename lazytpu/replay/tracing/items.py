"""Reads and writes of a container's items. Only those that a run names are guarded."""

import collections
import operator
from typing import Any

import torch

from lazytpu.replay.guards import kinds, places
from lazytpu.replay.guards.places import ITEM, MISSING
from lazytpu.replay.observing.part import Part
from lazytpu.replay.observing.variables import Tracked, raw
from lazytpu.replay.tracing import purity


class Items(Part):
    """`is_native` is for the built-in class's own method, which asks no subclass."""

    def load(self, holder: Any, key: Any, is_native: bool = False) -> Any:
        holder = self.natives.resolve(holder)
        if not is_native and self._is_special("__getitem__", holder):
            return self._special("__getitem__", holder, key)
        if (key := self._key(holder, key)) is MISSING:
            return None
        value = self.state.read(ITEM, holder, key)
        if value is MISSING and isinstance(holder, collections.defaultdict):
            self.attributes.get(holder, "default_factory")
            self.natives.inspect(holder.default_factory)
            self.state.write(ITEM, holder, key, None)
        return value

    def store(self, holder: Any, key: Any, value: Any, is_native: bool = False) -> Any:
        """With `MISSING` for a deletion."""
        holder, values = self.natives.behind_proxy(holder), [value] * (value is not MISSING)
        name = "__setitem__" if values else "__delitem__"
        if not is_native and self._is_special(name, holder):
            return self._special(name, holder, key, *values)
        if (plain := self._key(holder, key)) is not MISSING:
            return self.state.write(ITEM, holder, plain, value)
        if not places.base_of(holder):
            return self.natives.inspect_call(values)
        return (self.natives.move if type(key) is slice else self.variables.release)(value)

    def contains(self, holder: Any, key: Any, is_native: bool = False) -> Any:
        holder = self.natives.behind_proxy(holder)
        if not is_native and self._is_special("__contains__", holder):
            return self._special("__contains__", holder, key)
        if type(key) is Tracked and type(key.value) is int and type(holder) in purity.SEQUENCES:
            return self.calls.arithmetic(operator.contains, [holder, key], {})
        if isinstance(holder, set | frozenset):
            return self.add(holder, key)
        if not isinstance(holder, dict):
            return self.natives.inspect_call([holder, key])
        if (key := self._key(holder, key)) is not MISSING:
            self.state.contains(holder, key)
        return None

    def length(self, holder: Any) -> Any:
        if kinds.python_hook(type(holder), "__len__"):
            return self._special("__len__", holder)
        return self.state.length(holder) if places.base_of(holder) else NotImplemented

    def add(self, holder: Any, key: Any) -> None:
        """To a set. A tensor's hash is its address."""
        self.natives.inspect([key, self.state.is_known(holder) and holder], reads_tensors=False)

    def get(self, holder: Any, key: Any, default: Any = None) -> Any:
        self.variables.release(default)
        return (key := self._key(holder, key)) is MISSING or self.state.read(ITEM, holder, key)

    def setdefault(self, holder: Any, key: Any, default: Any = None) -> Any:
        if (outcome := self.get(holder, key, default)) is MISSING:
            self.state.write(ITEM, holder, raw(key), raw(default))
        return outcome

    def pop(self, holder: Any, key: Any, default: Any = None) -> None:
        if self.get(holder, key, default) is not MISSING:
            self.state.guard_whole(holder)

    def extend(self, holder: Any, values: Any) -> Any:
        is_sequence = type(values) in (list, tuple)
        return (
            self.state.append(holder, *self.natives.move(values)) if is_sequence else NotImplemented
        )

    def _is_special(self, name: str, holder: Any) -> bool:
        return kinds.python_hook(type(holder), name) or isinstance(holder, torch.Tensor)

    def _special(self, name: str, holder: Any, *args: Any) -> Any:
        return self.calls.call(kinds.member_of(type(holder), name), [holder, *args], {})

    def _key(self, holder: Any, key: Any) -> Any:
        """The key by which the item is guarded, or `MISSING` if all of `holder` is."""
        key, is_mapping = self.variables.pin(key), isinstance(holder, dict)
        if type(key) not in kinds.PLAIN:
            self.natives.inspect(key, reads_tensors=not is_mapping)
        if is_mapping:
            return key if self.state.is_known(holder) else MISSING
        if type(holder) is list and type(key) is int and self.state.is_known(holder):
            if key < 0:
                self.variables.pin(self.state.length(holder))
            if -len(holder) <= key < len(holder):
                return key % len(holder)
        (self.natives.move if places.base_of(holder) else self.natives.inspect)(holder)
        return MISSING
