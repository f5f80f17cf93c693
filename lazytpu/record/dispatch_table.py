"""What is worked out once per overload, and the table of ops that the recording handles itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

from lazytpu.lowering.registry import Rule, Selector, import_all, listeners, register_once, rules

F = TypeVar("F", bound=Callable[..., Any])
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Runner = Callable[["DispatchEntry", Args, Kwargs], Any]

_SIGNATURES_PER_OP = 4096

handlers: dict[OpOverload | str, Callable[..., Any]] = {}
#: The overloads that have been called, by id, because an overload hashes in Python.
known: dict[int, DispatchEntry] = {}


def _forget_if_known(target: OpOverload | str) -> None:
    """All entries go, since an in-place form or a decomposition may be built on this op."""
    if id(target) in known:
        known.clear()


listeners.append(_forget_if_known)


def handler(*targets: Selector) -> Callable[[F], F]:
    """Registers a function that runs at the user's call, on tensors, in place of recording.

    It gets the op's own arguments. If it returns `NotImplemented`, the op is recorded as usual.
    """

    def register(fn: F) -> F:
        register_once(handlers, targets, fn)
        return fn

    return register


@functools.cache
def load_handlers() -> None:
    import_all("lazytpu.record.handlers")


class DispatchEntry:
    __slots__ = (
        "cache",
        "func",
        "functional",
        "is_view",
        "name",
        "numeric",
        "numeric_by_name",
        "older",
        "outs",
        "record",
        "rule",
        "run",
        "schema",
        "shortcuts",
    )
    #: Handles a call.
    run: Runner
    #: The same, but for the op's handler.
    record: Runner
    #: For an in-place or `out=` op, the entry of the op that returns the result instead.
    functional: DispatchEntry

    def __init__(self, func: OpOverload) -> None:
        self.func, self.schema, self.name = func, func._schema, str(func)
        self.rule: Rule | None = rules().get(func)
        self.is_view = False
        self.outs = [argument.name for argument in self.schema.arguments if argument.is_out]
        #: What has been used since the cache last filled up, and what was used before that. An
        #: entry is forgotten after a whole turn without use, and a hit has nothing to update.
        self.cache: dict[Hashable, Any] = {}
        self.older: dict[Hashable, Any] = {}
        #: By the types of a call's arguments.
        self.shortcuts: dict[Args, Runner] = {}
        moving = self.rule.moving if self.rule else ()
        #: For each argument, whether an int there is a number and not part of the signature.
        self.numeric_by_name = {
            argument.name: argument.name in moving or takes_scalars(argument)
            for argument in self.schema.arguments
        }
        self.numeric = tuple(self.numeric_by_name.values())

    def find(self, key: Hashable) -> Any:
        """The entry, or None. Hot paths try `cache.get` first, to save this call."""
        value = self.cache.get(key)
        if value is None and (value := self.older.pop(key, None)) is not None:
            self.remember(key, value)
        return value

    def remember(self, key: Hashable, value: Any) -> Any:
        if len(self.cache) >= _SIGNATURES_PER_OP:
            self.older, self.cache = self.cache, {}
        self.cache[key] = value
        return value

    def placed(self, positional: int, device: str) -> Kwargs:
        """The keywords that send a factory's result to `device`, after this many arguments."""
        given = {"device": torch.device(device), "pin_memory": None}
        return {
            name: given[name] for name in list(self.numeric_by_name)[positional:] if name in given
        }

    def has_kernel(self, key: str) -> bool:
        name = self.func.name()
        return torch._C._dispatch_has_kernel(name) and (
            torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
        )


def takes_scalars(argument: torch.Argument) -> bool:
    return any(kind in str(argument.type) for kind in ("Tensor", "number", "Scalar"))
