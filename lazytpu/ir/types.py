"""Tensor types, and how a tensor's elements lie in its storage."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch

Shape = tuple[int, ...]

DTYPE_NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "f8e4m3fn",
    torch.float8_e5m2: "f8e5m2",
    torch.float8_e4m3fnuz: "f8e4m3fnuz",
    torch.float8_e5m2fnuz: "f8e5m2fnuz",
    torch.float8_e8m0fnu: "f8e8m0fnu",
    torch.float4_e2m1fn_x2: "f4e2m1fn_x2",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "c64",
    torch.complex128: "c128",
}


class TensorType(NamedTuple):
    shape: Shape
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{DTYPE_NAMES[self.dtype]}[{', '.join(map(str, self.shape))}]"


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(strides[::-1])


def strides_in_order(shape: Sequence[int], outermost_first: Sequence[int]) -> Shape:
    """The strides that pack the dimensions without gaps, in the given order."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(outermost_first):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


class Layout:
    """All of a tensor's metadata but its storage offset.

    Layouts are interned, so equal layouts are one object and compare by identity. Make them with
    `Layout.get`, `Layout.of` or `Layout.contiguous`.
    """

    __slots__ = (
        "__weakref__",
        "conj",
        "dense",
        "dtype",
        "expanded",
        "extent",
        "neg",
        "order",
        "row_major",
        "shape",
        "strides",
        "type",
    )
    _interned: ClassVar[weakref.WeakValueDictionary[tuple, Layout]] = weakref.WeakValueDictionary()

    def __init__(
        self, shape: Shape, strides: Shape, dtype: torch.dtype, conj: bool, neg: bool
    ) -> None:
        if dtype not in DTYPE_NAMES:
            raise NotImplementedError(f"lazytpu does not support tensors of dtype {dtype}")
        self.shape, self.strides, self.dtype, self.conj, self.neg = shape, strides, dtype, conj, neg
        self.type = TensorType(shape, dtype)
        self.row_major = strides == contiguous_strides(shape)
        #: The dimensions from outermost to innermost.
        self.order = tuple(range(len(shape)))
        #: No gaps and no overlap: the elements are a permutation of one block of memory.
        self.dense = True
        #: Several elements share one place through a stride of zero.
        self.expanded = False
        #: The number of storage elements from the first element to the last.
        self.extent = math.prod(shape)
        if not self.row_major:
            self.order = tuple(sorted(self.order, key=strides.__getitem__, reverse=True))
        if self.extent and not self.row_major:
            self.extent = packed = 1
            for dim in reversed(self.order):
                if shape[dim] > 1:
                    self.dense &= strides[dim] == packed
                    self.expanded |= strides[dim] == 0
                    self.extent += (shape[dim] - 1) * strides[dim]
                    packed *= shape[dim]

    @classmethod
    def get(
        cls,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        conj: bool = False,
        neg: bool = False,
    ) -> Layout:
        key = (tuple(shape), tuple(strides), dtype, conj, neg)
        layout = cls._interned.get(key)
        return layout or cls._interned.setdefault(key, cls(*key))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls.get(
            tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
        )

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: torch.dtype) -> Layout:
        return cls.get(shape, contiguous_strides(shape), dtype)

    def resized(self, shape: Shape, strides: Shape = ()) -> Layout:
        """One with the same order of dimensions, whose sizes may be symbolic.

        It is not interned, and has only the attributes that a rule needs.
        """
        other = object.__new__(Layout)
        other.shape, other.strides, other.type = shape, strides, TensorType(shape, self.dtype)
        other.order, other.dtype, other.conj, other.neg = (
            self.order,
            self.dtype,
            self.conj,
            self.neg,
        )
        return other

    @property
    def plain(self) -> bool:
        """Whether a storage can hold its value in this layout."""
        return self.dense and not self.conj and not self.neg

    def packed(self, dtype: torch.dtype | None = None) -> Layout:
        """The plain layout that keeps this one's order of dimensions."""
        if self.dense:
            strides = self.strides
        elif self.expanded:
            strides = contiguous_strides(self.shape)
        else:
            strides = strides_in_order(self.shape, self.order)
        return Layout.get(self.shape, strides, dtype or self.dtype)

    def __repr__(self) -> str:
        flags = " conj" * self.conj + " neg" * self.neg
        return f"{self.type} strides={self.strides}{flags}"
