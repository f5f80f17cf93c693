"""The few ops that aten lacks: they move values in and out of storages."""

import functools
from typing import Any

import torch

from lazytpu.ir.dtypes import FLOAT4_PAIR
from lazytpu.ir.op import NumberRef, Op, OperandRef, ResultRef
from lazytpu.ir.sharding import Sharding
from lazytpu.ir.types import Layout, TensorType

INPUT, CONSTANT, VIEW, WRITE, CAST, GROW, UNSET, SHARD = (
    "input",
    "constant",
    "view",
    "write",
    "cast",
    "grow",
    "unset",
    "shard",
)
FENCE, PUT, TAKE = "fence", "put", "take_rows"

_signature = functools.lru_cache(maxsize=4096)


def _primitive(name: str, operands: tuple[TensorType, ...], result: Layout, *args: Any) -> Op:
    refs = tuple(OperandRef(index) for index in range(len(operands)))
    return Op(name, name, operands, (result,), refs + args)


@_signature
def input_op(layout: Layout) -> Op:
    """A buffer that is on the device already."""
    return _primitive(INPUT, (), layout)


def constant_op(values: torch.Tensor, layout: Layout) -> Op:
    """A CPU tensor that is baked into the program."""
    return _primitive(CONSTANT, (), layout, values)


@_signature
def unset_op(layout: Layout) -> Op:
    """Memory that nothing has been written to."""
    return _primitive(UNSET, (), layout)


@_signature
def view_op(base: Layout, view: Layout) -> Op:
    """Reads a view from a storage's value. Its one number is the view's offset."""
    return _primitive(VIEW, (base.type,), view, base, view, NumberRef(0))


@_signature
def write_op(base: Layout, view: Layout) -> Op:
    """A storage's value after a write through a view. Its one number is the view's offset."""
    return _primitive(WRITE, (base.type, view.type), base, base, view, NumberRef(0))


@_signature
def cast_op(source: TensorType, result: Layout) -> Op:
    """Converts and broadcasts, as `copy_` does."""
    if (source.dtype == FLOAT4_PAIR) != (result.dtype == FLOAT4_PAIR):
        raise NotImplementedError(f"cannot convert {source.dtype} to {result.dtype}")
    return _primitive(CAST, (source,), result)


@_signature
def overwrite_op(layout: Layout) -> Op:
    """Its first operand. The second is the value that this replaces, which a failed step keeps."""
    return Op("overwrite", CAST, (layout.type,) * 2, (layout,), (OperandRef(0),))


@_signature
def grow_op(base: Layout, length: int) -> Op:
    """A storage's value, flat and made longer."""
    return _primitive(GROW, (base.type,), Layout.contiguous((length,), base.dtype), base)


@_signature
def put_op(buffer: Layout, parts: tuple[TensorType, ...], dim: int) -> Op:
    """The buffer with the parts joined along `dim`, and written at the offset that is its number.

    Parts that have a dimension less than the buffer are stacked.
    """
    refs = [OperandRef(index) for index in range(1, 1 + len(parts))]
    args = OperandRef(0), refs, dim, NumberRef(0)
    return Op(PUT, PUT, (buffer.type, *parts), (buffer,), args)


@_signature
def take_op(matrix: TensorType, index: TensorType) -> Op:
    """The rows at indices that need no check."""
    result = Layout.contiguous((*index.shape, *matrix.shape[1:]), matrix.dtype)
    return _primitive(TAKE, (matrix, index), result)


@_signature
def shard_op(layout: Layout, sharding: Sharding) -> Op:
    """The same value, spread over a mesh as `sharding` says."""
    return _primitive(SHARD, (layout.type,), layout, sharding)


@_signature
def fence_op(types: tuple[TensorType, ...]) -> Op:
    """The same values, which no op can use until all of them are there."""
    results = tuple(Layout.contiguous(*type_) for type_ in types)
    refs, returns = ([kind(i) for i in range(len(types))] for kind in (OperandRef, ResultRef))
    return Op(FENCE, FENCE, types, results, (refs,), returns=returns)
