"""An op's signature: everything about one call except its operands' and numbers' values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from lazytpu.ir.types import Layout, TensorType

if TYPE_CHECKING:
    from lazytpu.ir.function import Function

PyNumber = bool | int | float | complex


@dataclass(frozen=True, slots=True)
class OperandRef:
    """Stands for one of the node's tensor operands."""

    index: int


@dataclass(frozen=True, slots=True)
class NumberRef:
    """Stands for one of the node's numbers, which may change without a recompile."""

    index: int


@dataclass(frozen=True, slots=True)
class ResultRef:
    """Stands for one of the node's results."""

    index: int


@dataclass(frozen=True, slots=True)
class Literal:
    """A fixed number, in a place where another call might pass a changing one."""

    value: PyNumber


class PassedNumber:
    """A number that is given from outside: in a body, one of those of the node around it."""

    slot: Any
    """Its index among those. In an edited step it is a `Slot` of the step."""
    later: int = 0
    """In an edited step, for a word of a random key: how many draws it comes after that slot's."""


class PassedInt(PassedNumber, int):
    pass


class PassedFloat(PassedNumber, float):
    pass


class PassedComplex(PassedNumber, complex):
    pass


def passed_number(value: PyNumber, slot: Any) -> Any:
    kinds: dict[type, Any] = {int: PassedInt, float: PassedFloat, complex: PassedComplex}
    number = next(cls for kind, cls in kinds.items() if isinstance(value, kind))(value)
    number.slot = slot
    return number


def substitute(template: Any, fill: Callable[[Any], Any]) -> Any:
    """The nested lists and tuples of `template`, with `fill` applied to each leaf."""
    if type(template) in (list, tuple):
        return type(template)(substitute(item, fill) for item in template)
    return fill(template)


@dataclass(eq=False, slots=True)
class Op:
    """One signature of one op. It is made once and cached, so it compares by identity.

    The last `len(writes)` results are the new values of the operands that the call overwrites.
    """

    name: str
    target: Any
    """What the lowering rule is registered under: an `OpOverload`, or a primitive's name."""
    operands: tuple[TensorType, ...]
    results: tuple[Layout, ...]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    returns: Any = ResultRef(0)
    """What the caller gets back, in terms of `ResultRef` and `OperandRef`."""
    writes: tuple[int, ...] = ()
    body: Function | None = None
    """A decomposition, which lowering splices in. Its first inputs are the operands."""
    specializes: bool = False
    """Whether the body's numbers are built into a program until they are seen to change."""
    precision: str = "highest"
    """Of float32 matmuls and convolutions, named as in `torch.set_float32_matmul_precision`."""
    default_dtype: torch.dtype = torch.float32
    random: bool = False
    """Whether it draws random bits. The node's last two numbers are then its key."""
    can_fail: bool = False
    """Whether bad values can make it fail. Such a node runs even when nobody holds its result."""
    validators: tuple[Callable[[Sequence[PyNumber]], None], ...] = ()
    """Each raises if a call's numbers are out of range."""
    split: Any = field(default=None, init=False)
    """Its structure and its sizes, once `structure.split` has found them."""

    @property
    def types(self) -> tuple[TensorType, ...]:
        """Of its operands, and then of its results."""
        return (*self.operands, *(layout.type for layout in self.results))

    def __repr__(self) -> str:
        operands = ", ".join(map(str, self.operands))
        results = ", ".join(str(layout.type) for layout in self.results)
        return f"{self.name}({operands}) -> {results}"
