"""Python numbers that may change from step to step without a recompile.

A rule gets a `Number` wherever the call had a float or a `Scalar`. Arithmetic on numbers happens on
the host, in Python's precision, at every launch; only the results are uploaded. A rule that needs
to know a number's value asks with `bool()`, `float()` or `int()`. That leaves a guard, and the
program is used only for steps on which the answer is the same.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lazytpu.ir.op import PyNumber
from lazytpu.ir.sizes import lift

Slot = tuple[int, int]
"""Where a number came from: a node's value, and an index into that node's numbers."""
StepNumbers = Mapping[int, Sequence[PyNumber]]
Evaluator = Callable[[StepNumbers], Any]


def same_number(a: PyNumber, b: PyNumber) -> bool:
    """Equality that tells 0.0 from -0.0 and 1 from 1.0, and takes NaN for itself."""
    return repr(a) == repr(b)


def kind_of(number: PyNumber) -> type:
    return next(kind for kind in (bool, int, float, complex) if isinstance(number, kind))


@dataclass(frozen=True)
class Guard:
    """What a program assumes about its numbers."""

    evaluate: Evaluator
    expected: PyNumber
    slots: frozenset[Slot]

    def holds(self, numbers: StepNumbers) -> bool:
        return same_number(self.evaluate(numbers), self.expected)


@dataclass
class Assumptions:
    """All that a program takes for granted about its step's numbers."""

    dynamic: frozenset[Slot] = frozenset()
    """Those that had been seen to change when it was lowered, and so were not built in."""
    constants: dict[Slot, PyNumber] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)

    def moved(self, numbers: StepNumbers) -> list[Slot]:
        """The numbers that are built in, and have another value on this step."""
        return [
            slot
            for slot, expected in self.constants.items()
            if (now := numbers[slot[0]][slot[1]]) is not expected and not same_number(now, expected)
        ]

    def hold(self, numbers: StepNumbers) -> bool:
        return not self.moved(numbers) and all(guard.holds(numbers) for guard in self.guards)


@dataclass
class GuardSet:
    """One lowering's view of the numbers, and what it has assumed about them."""

    numbers: StepNumbers
    assumptions: Assumptions = field(default_factory=Assumptions)

    def slot(self, value: int, index: int) -> Number:
        slot = (value, index)
        return Number(lambda numbers: numbers[value][index], slot, frozenset([slot]), self)

    def value_of(self, number: Number) -> Any:
        return number.evaluate(self.numbers)

    def pin(self, number: Number) -> Any:
        value = self.value_of(number)
        self.assumptions.guards.append(Guard(number.evaluate, value, number.slots))
        return value

    def specialize(self, number: Number) -> Number:
        if not number.slots.isdisjoint(self.assumptions.dynamic):
            return number
        self.assumptions.constants.update({(v, i): self.numbers[v][i] for v, i in number.slots})
        return Number.of(number.evaluate(self.numbers))


def _divide(a: Any, b: Any) -> Any:
    """Division that gives infinity or NaN where Python's would raise."""
    if b != 0:
        return a / b
    return a * (math.inf if isinstance(b, complex) else math.copysign(math.inf, b))


def _method(fn: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        if not isinstance(other, Number | PyNumber):
            return NotImplemented
        return apply(fn, other, self) if reflected else apply(fn, self, other)

    return method


class Number:
    __slots__ = ("evaluate", "guards", "key", "slots")

    def __init__(
        self, evaluate: Evaluator, key: Hashable, slots: frozenset[Slot], guards: GuardSet | None
    ) -> None:
        self.evaluate, self.key, self.slots, self.guards = evaluate, key, slots, guards

    @classmethod
    def of(cls, value: Number | PyNumber) -> Number:
        if isinstance(value, Number):
            return value
        return cls(lambda _: value, repr(value), frozenset(), None)

    @property
    def is_constant(self) -> bool:
        return self.guards is None

    @property
    def kind(self) -> type:
        """`bool`, `int`, `float` or `complex`. It is in the signature, so it needs no guard."""
        return kind_of(self.peek())

    def peek(self) -> Any:
        """The value on this step. The emitted text must not depend on it."""
        return self.guards.value_of(self) if self.guards else self.evaluate({})

    def pin(self) -> Any:
        """The value, for good: any other costs a compile."""
        return self.guards.pin(self) if self.guards else self.peek()

    def specialize(self) -> Number:
        """A constant, unless it has been seen to change.

        For numbers that seldom move and give a better program when known, such as offsets and
        exponents. The first change costs one compile, and later ones none.
        """
        return self.guards.specialize(self) if self.guards else self

    def equals_constant(self, value: PyNumber) -> bool:
        """Whether it is known to be `value` on every step. It leaves no guard."""
        return self.is_constant and bool(self.peek() == value)

    def __bool__(self) -> bool:
        return bool(apply(bool, self).pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __int__(self) -> int:
        return int(self.pin())

    def __neg__(self) -> Number:
        return apply(operator.neg, self)

    def __abs__(self) -> Number:
        return apply(abs, self)

    def __repr__(self) -> str:
        return f"Number({self.peek()!r})"

    __add__, __radd__ = _method(operator.add), _method(operator.add, True)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, True)
    __mul__, __rmul__ = _method(operator.mul), _method(operator.mul, True)
    __truediv__, __rtruediv__ = _method(_divide), _method(_divide, True)
    __floordiv__, __mod__ = _method(operator.floordiv), _method(operator.mod)
    __and__, __or__, __xor__ = _method(operator.and_), _method(operator.or_), _method(operator.xor)
    __lt__, __le__ = _method(operator.lt), _method(operator.le)
    __gt__, __ge__ = _method(operator.gt), _method(operator.ge)
    __eq__, __ne__ = _method(operator.eq), _method(operator.ne)


def apply(fn: Callable[..., Any], *args: Number | PyNumber) -> Number:
    """`fn` of the numbers, computed on the host at each launch. It must not raise."""
    numbers = [Number.of(arg) for arg in args]
    guards = next((number.guards for number in numbers if number.guards is not None), None)
    if guards is None:
        return Number.of(lift(fn, *(number.peek() for number in numbers)))
    parts = [number.evaluate for number in numbers]
    return Number(
        lambda step: fn(*[part(step) for part in parts]),
        (fn, *(number.key for number in numbers)),
        frozenset().union(*(number.slots for number in numbers)),
        guards,
    )
