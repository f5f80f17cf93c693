"""The primitives on storages with room to spare."""

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import growing
from lazytpu.ir.numbers import Number
from lazytpu.lowering.context import Context
from lazytpu.lowering.registry import rule


@rule(growing.WINDOW)
def window(b: Context, flat: Value, offset: Number, *strides: Number) -> Value:
    addresses = b.full(b.result.shape, offset, torch.int32)
    for dim, stride in enumerate(strides):
        addresses = addresses + b.iota(addresses.shape, dim) * stride
    return hlo.take(flat, addresses, 0)


@rule(growing.EXTEND)
def extend(b: Context, rows: Value, tails: Value, old: Number, new: Number) -> Value:
    position = b.iota((b.result.numel,), 0)
    row, column = position / new, position % new
    kept = hlo.take(hlo.reshape(rows, (rows.numel,)), row * old + column, 0)
    added = hlo.take(hlo.reshape(tails, (tails.numel,)), row, 0)
    packed = hlo.where(row < tails.numel, hlo.where(column < old, kept, added), 0)
    return hlo.reshape(packed, b.result.shape)
