"""A typed StableHLO value, with Python's operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from lazytpu.ir.instructions import Id
from lazytpu.ir.numbers import Number
from lazytpu.ir.op import PyNumber
from lazytpu.ir.types import Shape, TensorType

if TYPE_CHECKING:
    from lazytpu.hlo.builder import Builder

Scalar: TypeAlias = Number | PyNumber


def _arithmetic(name: str, reflected: bool = False) -> Callable[[Any, Any], Value]:
    name = f"stablehlo.{name}"

    def method(self: Value, other: Operand) -> Value:
        pair = (other, self) if reflected else (self, other)
        return self.builder.elementwise(name, *pair)

    return method


def _comparison(direction: str) -> Callable[[Any, Any], Any]:
    def method(self: Value, other: Operand) -> Value:
        return self.builder.compare(direction, self, other)

    return method


class Value:
    """The operators are StableHLO's: `/` truncates integers, and `%` takes the dividend's sign.

    They broadcast, and give a number the other side's dtype. They never promote: two values must
    have one dtype.
    """

    __slots__ = ("builder", "dtype", "id", "made_by", "shape", "type")

    def __init__(self, builder: Builder, id_: Id, type_: TensorType) -> None:
        self.builder, self.id, self.type = builder, id_, type_
        self.shape: Shape = type_.shape
        self.dtype: torch.dtype = type_.dtype
        #: For a reshape or transpose: (kind, operand, dims), so that chains can fold.
        self.made_by: tuple[str, Value, Shape] | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return self.type.numel

    def to(self, dtype: torch.dtype) -> Value:
        return self.builder.convert(self, dtype)

    def __neg__(self) -> Value:
        return self.builder.elementwise("stablehlo.negate", self)

    def __invert__(self) -> Value:
        return self.builder.elementwise("stablehlo.not", self)

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on a tensor's values; use hlo.where")

    def __repr__(self) -> str:
        return f"%{self.id}: {self.type}"

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", True)
    __sub__, __rsub__ = _arithmetic("subtract"), _arithmetic("subtract", True)
    __mul__, __rmul__ = _arithmetic("multiply"), _arithmetic("multiply", True)
    __truediv__, __rtruediv__ = _arithmetic("divide"), _arithmetic("divide", True)
    __mod__ = _arithmetic("remainder")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shift_left"), _arithmetic("shift_right_logical")
    __lt__, __le__ = _comparison("LT"), _comparison("LE")
    __gt__, __ge__ = _comparison("GT"), _comparison("GE")
    __eq__, __ne__ = _comparison("EQ"), _comparison("NE")


Operand: TypeAlias = Value | Scalar
