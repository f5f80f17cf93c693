"""Follows changing floats through the function's own arithmetic, while it is observed."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from lazytpu.replay.guards import places
from lazytpu.replay.guards.checks import Node
from lazytpu.replay.guards.places import Place
from lazytpu.replay.plans.templates import Register


class Follower(Protocol):
    is_open: bool

    def computed(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> Any: ...

    def pin(self, number: Tracked) -> None:
        """What follows may depend on its exact value."""

    def passed(self, number: Tracked) -> None: ...


class Tracked(float):
    """It tells its follower all that is done with it. After the run it is an ordinary float."""

    __slots__ = ("follower", "is_late", "raw", "register")
    follower: Follower
    #: Whether it depends on something that is read during the call.
    is_late: bool
    raw: Any
    register: Register

    @classmethod
    def of(cls, raw: float, register: Register, is_late: bool, follower: Follower) -> Tracked:
        made = cls(raw)
        made.raw, made.register, made.is_late, made.follower = raw, register, is_late, follower
        return made

    @property
    def is_open(self) -> bool:
        return self.follower.is_open

    def pinned(self) -> Any:
        self.follower.pin(self)
        return self.raw

    def __float__(self) -> float:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            return float(self.pinned())
        self.follower.passed(self)  # as gradient clipping does, on its way to an op
        return float(self.raw)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.raw, name):
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(self.pinned(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return float, (float(self.pinned()),)

    def __deepcopy__(self, memo: Any = None) -> Tracked:
        return self

    __copy__ = __deepcopy__

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return compute(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        return compute(function, *args, **kwargs)


def compute(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not all(isinstance(arg, int | float | str | None) for arg in args):
        return function(*replaced(args, Tracked.pinned), **replaced(kwargs, Tracked.pinned))
    tracked = [arg for arg in args if type(arg) is Tracked and arg.is_open]
    try:
        result = function(*replaced(args, _raw))
    except Exception:
        replaced(args, Tracked.pinned)
        raise
    return tracked[0].follower.computed(function, args, result) if tracked else result


def _operator(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Tracked, *others: Any) -> Any:
        if others and isinstance(others[0], torch.Tensor):
            return NotImplemented
        return (
            compute(function, *others, self) if is_reflected else compute(function, self, *others)
        )

    return method


for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "divmod"]:
    _function = getattr(operator, _name, divmod)
    setattr(Tracked, f"__{_name}__", _operator(_function))
    setattr(Tracked, f"__r{_name}__", _operator(_function, is_reflected=True))
for _name in ["lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs"]:
    setattr(Tracked, f"__{_name}__", _operator(getattr(operator, _name)))
for _function in (bool, int, round, hash, repr, str, format):
    setattr(Tracked, f"__{_function.__name__}__", _operator(_function))
for _name in ("__floor__", "__ceil__", "__trunc__", "is_integer", "hex", "as_integer_ratio"):
    setattr(Tracked, _name, _operator(getattr(float, _name)))
Tracked.real = property(lambda self: self)  # type: ignore[assignment, method-assign]

_raw = operator.attrgetter("raw")


def replaced(value: Any, replace: Callable[[Tracked], Any]) -> Any:
    """Nested tuples, lists and dictionaries. Those with no tracked float stay the same objects."""
    kind = type(value)
    if kind is Tracked:
        return replace(value)
    if kind not in (tuple, list, dict):
        return value
    old = list(value.values() if kind is dict else value)
    new = [replaced(item, replace) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    return dict(zip(value, new, strict=True)) if kind is dict else kind(new)


def untracked(value: Any) -> Any:
    """With plain floats. A list or dictionary is changed in place."""
    plain = replaced(value, _raw)
    if plain is not value and type(value) in (list, dict):
        places.fill(value, places.contents_of(plain))
        return value
    return plain


def following(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function in C, which would take a tracked float's value unseen."""
    return functools.wraps(function)(functools.partial(compute, function))


class Substitutions:
    """Puts other objects in the places that a survey found, for the length of one run."""

    def __init__(self) -> None:
        self._current: dict[int, Any] = {}
        self._made: dict[int, tuple[Place, Node, Any]] = {}

    def put(self, node: Node, value: Any) -> bool:
        """Says whether it could."""
        parent = node.parent
        if parent is None:
            return False
        if type(parent.value) is tuple and node.reader is tuple.__getitem__:
            items = list(self._current.get(id(parent), parent.value))
            items[node.key] = value
            if not self.put(parent, tuple(items)):
                return False
        elif node.reader is places.FIELD.read:
            self._write(places.FIELD, parent.value, node, value)
        elif node.reader in (dict.__getitem__, list.__getitem__) and not _is_copy(parent):
            self._write(places.ITEM, parent.value, node, value)
        elif type(parent.value) is type(vars(type)) and parent.parent is not None:
            self._write(places.IN_CLASS, parent.parent.value, node, value)
        else:
            return False
        self._current[id(node)] = value
        return True

    def _write(self, place: Place, holder: Any, node: Node, value: Any) -> None:
        self._made[id(node)] = place, node, holder
        place.write(holder, node.key, value)

    def undo(self) -> None:
        for name, (place, node, holder) in self._made.items():
            if place.read(holder, node.key) is self._current.get(name):
                place.write(holder, node.key, node.value)
        self._made.clear()


def _is_copy(node: Node) -> bool:
    """Whether it only lists what another object holds."""
    return node.reader is places.contents_of
