"""The IR's own ops."""

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import Layout, primitives
from lazytpu.ir.numbers import Number
from lazytpu.ir.sharding import Sharding
from lazytpu.lowering import strided
from lazytpu.lowering.context import Context
from lazytpu.lowering.registry import rule


@rule(primitives.CONSTANT)
def constant(b: Context, values: torch.Tensor) -> Value:
    return b.tensor(values)


@rule(primitives.UNSET)
def unset(b: Context) -> Value:
    return b.full(b.result.shape, 0, b.result.dtype)


@rule(primitives.VIEW)
def view(b: Context, value: Value, base: Layout, layout: Layout, offset: Number) -> Value:
    return strided.read(value, base, layout, offset)


@rule(primitives.WRITE)
def write(
    b: Context, value: Value, update: Value, base: Layout, layout: Layout, offset: Number
) -> Value:
    return strided.write(value, update, base, layout, offset)


@rule(primitives.CAST)
def cast(b: Context, value: Value) -> Value:
    return b.full(b.result.shape, value, b.result.dtype)


@rule(primitives.GROW)
def grow(b: Context, value: Value, base: Layout) -> Value:
    return hlo.pad_dim(strided.in_memory_order(value, base), 0, 0, b.result.numel - value.numel)


@rule(primitives.PUT)
def put(b: Context, buffer: Value, parts: list[Value], dim: int, offset: Number) -> Value:
    rows = [x if x.rank == buffer.rank else hlo.unsqueeze(x, dim) for x in parts]
    starts = [b.value(offset, torch.int32) if axis == dim else 0 for axis in range(buffer.rank)]
    return hlo.update_at(buffer, hlo.concatenate([x.to(buffer.dtype) for x in rows], dim), starts)


@rule(primitives.TAKE)
def take(b: Context, matrix: Value, index: Value) -> Value:
    return hlo.take(matrix, index, 0)


@rule(primitives.SHARD)
def shard(b: Context, value: Value, sharding: Sharding) -> Value:
    return hlo.constrain(value, sharding)


@rule(primitives.FENCE)
def fence(b: Context, values: list[Value]) -> list[Value]:
    return hlo.fence(values)
