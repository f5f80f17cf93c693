"""Reads and writes of a container's items. Only those that a run names are guarded."""

from __future__ import annotations

import collections
import operator
import types
from typing import TYPE_CHECKING, Any

import torch

from lazytpu.replay.guards import kinds, places
from lazytpu.replay.guards.places import ITEM, MISSING
from lazytpu.replay.observing.variables import Tracked, raw
from lazytpu.replay.tracing import purity

if TYPE_CHECKING:
    from lazytpu.replay.observing.recorder import Recorder


class Items:
    """`is_native` is for the built-in class's own method, which asks no subclass."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._natives = recorder, recorder.natives
        self._state, self._variables = recorder.state, recorder.variables

    def load(self, holder: Any, key: Any, is_native: bool = False) -> Any:
        holder = self._natives.behind_proxy(self._variables.pin(holder))
        if not is_native and self._is_special("__getitem__", holder):
            return self._special("__getitem__", holder, key)
        if (key := self._key(holder, key)) is MISSING:
            return None
        value = self._state.read(ITEM, holder, key)
        if value is MISSING and isinstance(holder, collections.defaultdict):
            self._recorder.attributes.get(holder, "default_factory")
            self._natives.inspect(holder.default_factory)
            self._state.write(ITEM, holder, key, None)
        return value

    def store(self, holder: Any, key: Any, value: Any, is_native: bool = False) -> Any:
        """With `MISSING` for a deletion."""
        holder, values = self._natives.behind_proxy(holder), [value] * (value is not MISSING)
        name = "__setitem__" if values else "__delitem__"
        if not is_native and self._is_special(name, holder):
            return self._special(name, holder, key, *values)
        if (plain := self._key(holder, key)) is not MISSING:
            return self._state.write(ITEM, holder, plain, value)
        if not places.base_of(holder):
            return self._natives.inspect_call(values, {})
        return (self._natives.move if type(key) is slice else self._variables.release)(value)

    def contains(self, holder: Any, key: Any, is_native: bool = False) -> Any:
        holder = self._natives.behind_proxy(holder)
        if not is_native and self._is_special("__contains__", holder):
            return self._special("__contains__", holder, key)
        if type(key) is Tracked and type(key.value) is int and type(holder) in purity.SEQUENCES:
            return self._recorder.calls.arithmetic(operator.contains, [holder, key], {})
        if isinstance(holder, set | frozenset):
            return self.add(holder, key)
        if not isinstance(holder, dict):
            return self._natives.inspect_call([holder, key], {})
        if (key := self._key(holder, key)) is not MISSING:
            self._state.contains(holder, key)
        return None

    def length(self, holder: Any) -> Any:
        if type(kinds.member_of(type(holder), "__len__")) is types.FunctionType:
            return self._special("__len__", holder)
        return self._state.length(holder) if places.base_of(holder) else NotImplemented

    def add(self, holder: Any, key: Any) -> None:
        """To a set. A tensor's hash is its address."""
        self._natives.inspect([key, self._state.is_known(holder) and holder], reads_tensors=False)

    def get(self, holder: Any, key: Any, default: Any = None) -> Any:
        self._variables.release(default)
        return (key := self._key(holder, key)) is MISSING or self._state.read(ITEM, holder, key)

    def setdefault(self, holder: Any, key: Any, default: Any = None) -> Any:
        if (outcome := self.get(holder, key, default)) is MISSING:
            self._state.write(ITEM, holder, raw(key), raw(default))
        return outcome

    def pop(self, holder: Any, key: Any, default: Any = None) -> None:
        if self.get(holder, key, default) is not MISSING:
            self._state.guard_whole(holder)

    def extend(self, holder: Any, values: Any) -> Any:
        if type(values) not in (list, tuple):
            return NotImplemented
        return self._state.append(holder, list(self._natives.move(values)))

    def _is_special(self, name: str, holder: Any) -> bool:
        is_python = type(kinds.member_of(type(holder), name)) is types.FunctionType
        return is_python or isinstance(holder, torch.Tensor)

    def _special(self, name: str, holder: Any, *args: Any) -> Any:
        return self._recorder.calls.call(kinds.member_of(type(holder), name), [holder, *args], {})

    def _key(self, holder: Any, key: Any) -> Any:
        """The key by which the item is guarded, or `MISSING` if all of `holder` is."""
        key, is_mapping = self._variables.pin(key), isinstance(holder, dict)
        if type(key) not in kinds.PLAIN:
            self._natives.inspect(key, reads_tensors=not is_mapping)
        if is_mapping:
            return key if self._state.is_known(holder) else MISSING
        if type(holder) is list and type(key) is int and self._state.is_known(holder):
            if key < 0:
                self._variables.pin(self._state.length(holder))
            if -len(holder) <= key < len(holder):
                return key % len(holder)
        (self._natives.move if places.base_of(holder) else self._natives.inspect)(holder)
        return MISSING
