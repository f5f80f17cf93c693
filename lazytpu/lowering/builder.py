"""Writes StableHLO. With the `hlo` package it owns all MLIR text; rules see only typed values."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import torch

from lazytpu.ir.op import PyNumber
from lazytpu.ir.types import Shape, TensorType
from lazytpu.lowering import dtypes
from lazytpu.lowering.numbers import Number
from lazytpu.lowering.packing import Packer
from lazytpu.lowering.value import Operand, Value

mlir_type = functools.lru_cache(maxsize=4096)(dtypes.mlir_type)


def int_list(values: Iterable[int]) -> str:
    return f"[{', '.join(map(str, values))}]"


def int_array(values: Iterable[int]) -> str:
    text = ", ".join(map(str, values))
    return f"array<i64: {text}>" if text else "array<i64>"


def names(values: Iterable[Value]) -> str:
    return ", ".join(value.name for value in values)


def type_list(values: Iterable[Value]) -> str:
    return ", ".join(mlir_type(value.type) for value in values)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        distinct = set(sizes) - {1}
        if len(distinct) > 1:
            raise TypeError(f"shapes {shapes} do not broadcast")
        result.append(distinct.pop() if distinct else 1)
    return tuple(reversed(result))


class Builder:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.location = ""
        self.packer = Packer()
        self._ids = itertools.count()
        self._emitted: dict[str, list[Value]] = {}

    def fresh(self, type_: TensorType, prefix: str = "") -> Value:
        return Value(self, f"%{prefix}{next(self._ids)}", type_)

    def define(self, text: str, results: Sequence[TensorType]) -> list[Value]:
        """Adds the line `results = text`, unless the same one is in scope already."""
        values = self._emitted.get(text)
        if values is None:
            values = self._emitted[text] = [self.fresh(type_) for type_ in results]
            self.lines.append(f"{names(values)} = {text}{self.location}")
        return values

    def emit(self, head: str, operands: Sequence[Value], result: TensorType) -> Value:
        """An op in its short form, `head : (operand types) -> result type`."""
        return self.define(f"{head} : ({type_list(operands)}) -> {mlir_type(result)}", [result])[0]

    def generic(
        self,
        name: str,
        operands: Sequence[Value],
        results: Sequence[TensorType],
        regions: Sequence[str] = (),
        **attributes: str,
    ) -> list[Value]:
        """Any op, in MLIR's generic form."""
        text = f'"{name}"({names(operands)})'
        if regions:
            text += f" ({', '.join(regions)})"
        if attributes:
            text += f" {{{', '.join(f'{key} = {value}' for key, value in attributes.items())}}}"
        result_types = ", ".join(map(mlir_type, results))
        return self.define(f"{text} : ({type_list(operands)}) -> ({result_types})", results)

    def region(
        self,
        arguments: Sequence[TensorType],
        body: Callable[..., Value | Sequence[Value]],
        captures: bool = False,
    ) -> str:
        """The text of a region. Only control flow `captures` values from outside."""
        outer = self.lines, self._emitted, self.location
        self.lines, self._emitted, self.location = [], dict(self._emitted) if captures else {}, ""
        try:
            values = [self.fresh(type_) for type_ in arguments]
            returned = body(*values)
            results = [returned] if isinstance(returned, Value) else returned
            header = ", ".join(f"{value.name}: {mlir_type(value.type)}" for value in values)
            lines = [*self.lines, f"stablehlo.return {names(results)} : {type_list(results)}"]
        finally:
            self.lines, self._emitted, self.location = outer
        return f"{{\n  ^bb0({header}):\n" + "".join(f"    {line}\n" for line in lines) + "  }"

    def constant(self, value: PyNumber, dtype: torch.dtype) -> Value:
        return self._dense(_scalar_text(repr(value), value, dtype), TensorType((), dtype))

    def tensor(self, values: torch.Tensor) -> Value:
        """A constant that holds a small CPU tensor."""
        type_ = TensorType(tuple(values.shape), values.dtype)
        return self._dense(dtypes.mlir_elements(values), type_)

    def _dense(self, elements: str, type_: TensorType) -> Value:
        return self.define(f"stablehlo.constant dense<{elements}> : {mlir_type(type_)}", [type_])[0]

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
        type_ = TensorType(tuple(shape), dtype)
        return self.define(f"stablehlo.iota dim = {dim} : {mlir_type(type_)}", [type_])[0]

    def convert(self, x: Value, dtype: torch.dtype) -> Value:
        """Converts as PyTorch does."""
        if x.dtype == dtype:
            return x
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
        dims = tuple(range(len(shape) - x.rank, len(shape)) if dims is None else dims)
        if x.rank > len(shape) or any(
            size not in (1, shape[dim]) for size, dim in zip(x.shape, dims, strict=True)
        ):
            raise TypeError(f"cannot broadcast {x.type} to {shape}")
        if x.shape == shape and dims == tuple(range(x.rank)):
            return x
        head = f"stablehlo.broadcast_in_dim {x.name}, dims = {int_list(dims)}"
        result = self.emit(head, [x], TensorType(shape, x.dtype))
        result.made_by = ("broadcast", x, dims)
        return result

    def align(self, *operands: Operand) -> list[Value]:
        """The operands with one shape and one dtype. At least one must be a value."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        dtype = values[0].dtype
        if any(value.dtype != dtype for value in values):
            raise TypeError(f"operands of different dtypes: {values}")
        shape = values[0].shape
        if any(value.shape != shape for value in values):
            shape = broadcast_shapes(*(value.shape for value in values))
        return [self.full(shape, operand, dtype) for operand in operands]

    def elementwise(self, name: str, *operands: Operand, dtype: torch.dtype | None = None) -> Value:
        values = self.align(*operands)
        result = TensorType(values[0].shape, dtype or values[0].dtype)
        if name.startswith("chlo."):
            return self.generic(name, values, [result])[0]
        return self.emit(f"{name} {names(values)}", values, result)

    def compare(self, direction: str, a: Operand, b: Operand) -> Value:
        values = self.align(a, b)
        head = f"stablehlo.compare {direction}, {names(values)}"
        return self.emit(head, values, TensorType(values[0].shape, torch.bool))


@functools.lru_cache(maxsize=4096)
def _scalar_text(_exact: str, value: PyNumber, dtype: torch.dtype) -> str:
    """`_exact` is in the cache's key because 0.0 and -0.0 are equal."""
    return dtypes.mlir_scalar(value, dtype)
