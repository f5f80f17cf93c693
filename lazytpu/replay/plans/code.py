"""The Python that a replay runs, as templates.

A replay keeps its objects in registers. Any other operand is a constant, which the text only
names.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lazytpu.ir.source import REPLAY_FILE, RawSource
from lazytpu.replay import kinds

Registers = dict[int, Any]


class Register(int):
    """It is negative if the replay fills it, and not the guards."""


class Code:
    """An expression, or lines. `source` has a pair of braces for each operand."""

    def __init__(self, source: str, *operands: Any) -> None:
        self.source, self.operands = source, operands


def as_tuple(items: Iterable[Any]) -> Code:
    listed = list(items)
    return Code(f"({'{}, ' * len(listed)})", *listed)


def call(function: Any, *args: Any) -> Code:
    return Code("{}{}", function, as_tuple(args))


def lines(parts: list[Code]) -> Code:
    return Code("\n ".join(["{}"] * len(parts)), *parts)


def kept_in(register: Register, value: Any) -> Code:
    """An assignment that is also an expression."""
    return Code("(r.__setitem__({}, {}) or {})", int(register), value, register)


def _registers_in(operand: Any) -> Iterator[Register]:
    if type(operand) is Register:
        yield operand
    for each in operand.operands if type(operand) is Code else ():
        yield from _registers_in(each)


def same_value(a: Any, b: Any) -> bool:
    """It tells 1 from 1.0 and 0.0 from -0.0, and takes NaN for itself."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is Code:
        return a.source == b.source and same_value(a.operands, b.operands)
    if type(a) is functools.partial:
        return (a.func, a.args) == (b.func, b.args)
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same_value, a, b))
    if isinstance(a, torch.Tensor | np.ndarray):
        return kinds.form_of(a) == kinds.form_of(b) and kinds.packed(a) == kinds.packed(b)
    return repr(a) == repr(b) if kinds.is_zero_or_nan(a) else bool(a == b)


def define(parameters: str, body: Code, **names: Any) -> Callable[..., Any]:
    """A function whose constants are its globals, and whose registers are in `r`."""

    def spell(operand: Any) -> str:
        if type(operand) is Code:
            return operand.source.format(*map(spell, operand.operands))
        if type(operand) is Register:
            return f"r[{operand}]"
        names[name := f"c{id(operand)}"] = operand
        return name

    exec(compile(f"def f({parameters}):\n {spell(body)}", REPLAY_FILE, "exec"), names)
    return names.pop("f")


@dataclass(eq=False)
class Statement:
    """What a call does besides recording ops: a live call, arithmetic, a check or writes."""

    code: Code | None = None
    check: Any = True
    """What must be true afterwards, for the rest of the function to be what it was."""
    subject: str = "a result on the CPU"
    """What `check` is about."""
    may_differ: bool = False
    """Whether `check` is likely to fail. All that comes before it can be undone."""
    undo: Code | None = None
    """It runs before `code`, and gives the functions that undo that."""
    site: RawSource | None = None
    is_output: bool = False
    needs_tape: bool = False
    alive: frozenset[int] | None = None
    """If it launches the pending work, the registers of the storages that are alive then."""
    place: int = 0
    """For one in the prologue, how many other events come before it in the function."""

    @functools.cached_property
    def perform(self) -> Callable[[Registers], bool]:
        return define("r", Code("{}\n return {}", self.code, self.check), site=self.site)

    @functools.cached_property
    def undoing(self) -> Callable[[Registers], Iterable[Callable[[], Any]]]:
        return define("r", Code("return {}", self.undo or ()))

    def registers(self) -> Iterator[Register]:
        return _registers_in(Code("", self.code, self.check, self.undo))

    def is_like(self, other: Any) -> bool:
        own = self.code, self.check
        return type(other) is Statement and same_value(own, (other.code, other.check))
