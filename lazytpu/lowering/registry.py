"""Which ops have a lowering rule, and which a decomposition of ours."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket

aten: Any = torch.ops.aten
F = TypeVar("F", bound=Callable[..., Any])
Selector = OpOverload | OpOverloadPacket | str


class Unsupported(Exception):  # noqa: N818
    """A rule declines a signature, which then takes a decomposition or the CPU fallback.

    Decline on types and static arguments only, never on a number's value.
    """


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    keywords: frozenset[str]
    """The keyword-only arguments that it takes. It is not passed the others."""
    moving: tuple[str, ...]
    """Arguments of type `int` or `int[]` that it takes as numbers."""
    precision: str | None
    """`"matmul"` or `"conv"`, if it follows that float32 precision setting."""
    example: Callable[[], tuple[Any, ...]] | None
    name: str | None = None
    """The op's name in the IR, where aten's speaks of a kernel that does not run here."""
    by_platform: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """What takes the place of `lower` on some platforms."""


_rules: dict[OpOverload | str, Rule] = {}
_decompositions: dict[OpOverload | str, Callable[..., Any]] = {}
#: Each is told of an op whose rule, decomposition or handler has just been registered.
listeners: list[Callable[[OpOverload | str], None]] = []


def overloads(targets: tuple[Selector, ...]) -> Iterator[OpOverload | str]:
    """A packet stands for its overloads that the dispatcher knows, but for the `out=` ones."""
    for target in targets:
        if not isinstance(target, OpOverloadPacket):
            yield target
            continue
        for overload in (getattr(target, name) for name in target.overloads()):
            has_out = any(argument.is_out for argument in overload._schema.arguments)
            if not has_out and torch._C._dispatch_has_kernel(overload.name()):
                yield overload


def register_once(table: dict[Any, Any], targets: tuple[Selector, ...], entry: Any) -> None:
    for target in overloads(targets):
        if target in table:
            raise ValueError(f"{target} is registered twice")
        table[target] = entry
        _announce(target)


def _announce(target: OpOverload | str) -> None:
    for listener in listeners:
        listener(target)


def rule(
    *targets: Selector,
    moving: tuple[str, ...] = (),
    precision: str | None = None,
    example: Callable[[], tuple[Any, ...]] | None = None,
    name: str | None = None,
) -> Callable[[F], F]:
    """Registers `fn(b, *args, **keywords)` as the lowering of these ops.

    `example` gives CPU arguments for the first target, and the test suite compares that call with
    eager PyTorch.
    """

    def register(fn: F) -> F:
        parameters = inspect.signature(fn).parameters.values()
        keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            schemas = [op._schema for op in overloads(targets) if isinstance(op, OpOverload)]
            keywords |= {x.name for schema in schemas for x in schema.arguments if x.kwarg_only}
        register_once(_rules, targets, Rule(fn, keywords, moving, precision, example, name))
        return fn

    return register


def override(platform: str, *targets: Selector) -> Callable[[F], F]:
    """Registers another lowering of ops that have a rule, for one platform.

    It takes the rule's arguments, and must write, draw and check as the rule does. If it returns
    `NotImplemented`, the rule is used.
    """

    def register(fn: F) -> F:
        for target in overloads(targets):
            rule = _rules.get(target) or rules()[target]  # its file may not be imported yet
            rule.by_platform[platform] = fn
            _announce(target)
        return fn

    return register


def decomposition(*targets: Selector) -> Callable[[F], F]:
    """Registers a function of torch ops, used in place of PyTorch's own decomposition.

    It is traced once per signature, with its numbers fixed. It may return `NotImplemented`.
    """

    def register(fn: F) -> F:
        register_once(_decompositions, targets, fn)
        return fn

    return register


def import_all(package: str) -> None:
    """Imports each module of a package, so that a new file there needs no other mention."""
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


@functools.cache
def _load() -> None:
    import_all("lazytpu.lowering.ops")
    import_all("lazytpu.lowering.decompositions")


def rules() -> dict[OpOverload | str, Rule]:
    _load()
    return _rules


def own_decompositions() -> dict[OpOverload | str, Callable[..., Any]]:
    _load()
    return _decompositions
