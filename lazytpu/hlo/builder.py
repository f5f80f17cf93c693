"""Makes typed instructions. Rules see only values, through this and the functions beside it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from lazytpu.hlo.packing import Packer
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import dtypes, sizes
from lazytpu.ir.instructions import CONSTANT, Block, Id, Instruction, Module
from lazytpu.ir.numbers import Number
from lazytpu.ir.op import PyNumber
from lazytpu.ir.types import Shape, TensorType

Body = Callable[..., Value | Sequence[Value]]
_make = tuple.__new__  # a named tuple's own constructor is a call into Python


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for size, *others in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        for other in others:
            if other is size or sizes.is_one(other):
                continue
            if sizes.is_one(size) or size == other or size == 1:
                size = other
            elif other != 1:
                raise TypeError(f"shapes {shapes} do not broadcast")
        result.append(size)
    return tuple(reversed(result))


def ids(values: Iterable[Value]) -> tuple[Id, ...]:
    return tuple([value.id for value in values])


class Builder:
    #: That of the target, if the program has one.
    platform = ""

    def __init__(self, any_size: bool = False) -> None:
        #: Whether sizes may be symbolic, so that the instructions must suit other sizes too.
        #: No instruction is then merged, and slices and pads that do nothing are kept.
        self.any_size = any_size
        #: Compares sizes or shapes, to decide on a short cut.
        self.same: Callable[[Any, Any], bool] = sizes.same if any_size else operator.eq
        self.instructions: list[Instruction] = []
        self.types: list[TensorType] = []
        self.labels: dict[Id, str] = {}
        self.location = ""
        self.packer = Packer()
        #: The instructions in scope, so that an equal one is not added again.
        self._known: dict[Hashable, Value] = {}

    def fresh(self, type_: TensorType, label: str = "") -> Value:
        """A value that the caller will define, as an argument or a result."""
        value = Value(self, len(self.types), type_)
        self.types.append(type_)
        if label:
            self.labels[value.id] = label
        return value

    def emit(
        self, name: str, operands: Sequence[Value], result: TensorType, **attributes: Hashable
    ) -> Value:
        """An instruction with one result, no region and no effect."""
        used = tuple([value.id for value in operands])
        key = len(self.types) if self.any_size else (name, used, result, *attributes.values())
        value = self._known.get(key)
        if value is None:
            value = self._known[key] = Value(self, len(self.types), result)
            self.types.append(result)
            fields = (name, used, (value.id,), attributes, (), self.location, False)
            self.instructions.append(_make(Instruction, fields))
        return value

    def add(
        self,
        name: str,
        operands: Sequence[Value],
        results: Sequence[TensorType],
        regions: Sequence[Block] = (),
        has_effect: bool = False,
        **attributes: Any,
    ) -> list[Value]:
        """Any instruction. It is never merged with another."""
        values = [self.fresh(type_) for type_ in results]
        parts = (ids(operands), ids(values), attributes, tuple(regions), self.location, has_effect)
        self.instructions.append(Instruction(name, *parts))
        return values

    def region(self, arguments: Sequence[TensorType], body: Body, captures: bool = False) -> Block:
        """Builds a block from `body`. Only control flow `captures` values from outside."""
        outer = self.instructions, self._known, self.location
        self.instructions, self._known, self.location = [], dict(outer[1]) if captures else {}, ""
        try:
            values = [self.fresh(type_) for type_ in arguments]
            returned = body(*values)
            results = [returned] if isinstance(returned, Value) else returned
            return Block(ids(values), self.instructions, ids(results))
        finally:
            self.instructions, self._known, self.location = outer

    def restart(self) -> list[Instruction]:
        """Hands over the instructions so far, to a caller that adds them again among new ones."""
        instructions, self.instructions, self._known = self.instructions, [], {}
        return instructions

    def module(self, arguments: Sequence[Value], results: Sequence[Value], **fields: Any) -> Module:
        """All that has been built. It takes `arguments`, and then one vector for each pack."""
        body, self.instructions, self.location = self.instructions, [], ""
        vectors = self.packer.unpack(self)
        main = Block(ids([*arguments, *vectors]), self.instructions + body, ids(results))
        return Module(main, self.types, self.labels, **fields)

    def constant(self, value: PyNumber, dtype: torch.dtype) -> Value:
        is_symbolic = type(value) is sizes.Size  # padding then makes it an input, or encodes it
        elements = value if is_symbolic else dtypes.scalar_bytes(repr(value), value, dtype)
        return self.emit(CONSTANT, (), TensorType((), dtype), elements=elements)

    def tensor(self, values: torch.Tensor) -> Value:
        """A constant that holds a small CPU tensor, which may be lifted from sizes."""
        like = sizes.example(values)
        shape = tuple([sizes.lift(torch.Tensor.size, values, dim) for dim in range(like.dim())])
        elements = sizes.lift(dtypes.tensor_bytes, values)
        return self.emit(CONSTANT, (), TensorType(shape, like.dtype), elements=elements)

    def value(self, operand: Operand, dtype: torch.dtype) -> Value:
        """A value, a number or a Python number, as a value of this dtype."""
        if isinstance(operand, Value):
            return self.convert(operand, dtype)
        if not isinstance(operand, Number):
            return self.constant(operand, dtype)
        if operand.is_constant:
            return self.constant(operand.peek(), dtype)
        return self.convert(self.packer.upload(self, operand, dtype), dtype)

    def full(self, shape: Sequence[int], fill: Operand, dtype: torch.dtype) -> Value:
        return self.broadcast(self.value(fill, dtype), shape)

    def iota(self, shape: Sequence[int], dim: int, dtype: torch.dtype = torch.int32) -> Value:
        return self.emit("stablehlo.iota", (), TensorType(tuple(shape), dtype), dim=dim)

    def convert(self, x: Value, dtype: torch.dtype) -> Value:
        """Converts as PyTorch does."""
        if x.dtype == dtype:
            return x
        if dtypes.EXPONENT in (x.dtype, dtype):
            return self._convert_exponent(x, dtype)
        if dtype == torch.bool:
            return self.compare("NE", x, 0)
        if x.dtype.is_complex and not dtype.is_complex:
            real = self.elementwise("stablehlo.real", x, dtype=x.dtype.to_real())
            return self.convert(real, dtype)
        if torch.complex128 in (dtype, x.dtype):
            return self._convert_by_parts(x, dtype)
        if dtype.is_complex and not x.dtype.is_complex:
            x = self.convert(x, dtype.to_real())
        elif x.dtype.is_floating_point and dtypes.is_integer(dtype) and dtype.itemsize < 4:
            x = self.convert(x, torch.int32)  # XLA saturates where PyTorch wraps
        return self.elementwise("stablehlo.convert", x, dtype=dtype)

    def _convert_exponent(self, x: Value, dtype: torch.dtype) -> Value:
        """To or from float32's exponent bits, where 0 stands for 2⁻¹²⁷ and 255 for NaN."""

        def bits_as(value: Value, dtype: torch.dtype) -> Value:
            return self.elementwise("stablehlo.bitcast_convert", value, dtype=dtype)

        if x.dtype == dtypes.EXPONENT:
            field = bits_as(x, torch.uint8).to(torch.uint32)
            is_special = ((field == 0) | (field == 255)).to(torch.uint32)
            return bits_as(field << 23 | is_special << 22, torch.float32).to(dtype)
        bits, half = bits_as(x.to(torch.float32), torch.uint32) & 0x7FFFFFFF, 1 << 22
        field = (bits + half - (bits == half).to(torch.uint32)) >> 23
        return bits_as(self.elementwise("stablehlo.minimum", field, 255).to(torch.uint8), dtype)

    def _convert_by_parts(self, x: Value, dtype: torch.dtype) -> Value:
        """The TPU compiler aborts the process on a `convert` to complex128."""
        part = dtype.to_real()
        imaginary = self.full(x.shape, 0, part)
        if x.dtype.is_complex:
            imaginary = self.elementwise("stablehlo.imag", x, dtype=x.dtype.to_real())
        halves = self.convert(x, part), self.convert(imaginary, part)
        return self.elementwise("stablehlo.complex", *halves, dtype=dtype)

    def broadcast(self, x: Value, shape: Sequence[int], dims: Iterable[int] | None = None) -> Value:
        """`dims` says where each of the dimensions of `x` goes; by default, to the last ones."""
        shape = tuple(shape)
        if dims is None and self.same(x.shape, shape):
            return x
        dims = tuple(range(len(shape) - x.rank, len(shape)) if dims is None else dims)
        if x.rank > len(shape) or any(
            not (self.same(size, shape[dim]) or size in (1, shape[dim]))
            for size, dim in zip(x.shape, dims, strict=True)
        ):
            raise TypeError(f"cannot broadcast {x.type} to {shape}")
        if self.same(x.shape, shape) and dims == tuple(range(x.rank)):
            return x
        return self.emit("stablehlo.broadcast_in_dim", [x], TensorType(shape, x.dtype), dims=dims)

    def align(self, *operands: Operand) -> list[Value]:
        """The operands with one shape and one dtype. At least one must be a value."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        shape, dtype = values[0].type
        is_aligned = len(values) == len(operands)
        for value in values[1:]:
            if value.dtype != dtype:
                raise TypeError(f"operands of different dtypes: {values}")
            if not self.same(value.shape, shape):
                shape, is_aligned = broadcast_shapes(shape, value.shape), False
        if is_aligned:
            return values
        return [self.full(shape, operand, dtype) for operand in operands]

    def elementwise(self, name: str, *operands: Operand, dtype: torch.dtype | None = None) -> Value:
        values = self.align(*operands)
        first = values[0]
        return self.emit(name, values, TensorType(first.shape, dtype) if dtype else first.type)

    def compare(self, direction: str, a: Operand, b: Operand) -> Value:
        values = self.align(a, b)
        result = TensorType(values[0].shape, torch.bool)
        return self.emit("stablehlo.compare", values, result, direction=direction)
