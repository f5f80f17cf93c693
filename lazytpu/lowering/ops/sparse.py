"""What sparse matrices need of the device: their product, and their compressed indices."""

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.ir.sizes import lift
from lazytpu.lowering import private_ops
from lazytpu.lowering.arguments import checked_index
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import Unsupported, aten, rule

#: The most terms that are held at once. A large graph has far more than nodes times features.
_MOST_TERMS = 2**24


@rule(private_ops.sparse_product)
def sparse_product(
    b: Context, rows: Value, columns: Value, values: Value, dense: Value, height: int
) -> Value:
    def checked(index: Value, size: int, name: str) -> Value:
        message = f"sparse matrix product: {name} index {{}} is out of bounds for size {size}"
        return checked_index(b, index, size, RuntimeError, message)

    def add(total: Value, rows: Value, columns: Value, values: Value) -> Value:
        terms = wide(hlo.take(dense, columns, 0)) * hlo.unsqueeze(values, 1)
        return hlo.scatter(total, [rows], [0], terms, Value.__add__)

    parts = checked(rows, height, "row"), checked(columns, dense.shape[0], "column"), wide(values)
    total, count = b.full(b.result.shape, 0, dtypes.widened(dense.dtype)), values.numel
    if count * dense.shape[1] <= _MOST_TERMS:
        return add(total, *parts)
    length = lift(max, _MOST_TERMS // dense.shape[1], 1)
    turns = (count - 1) // length + 1
    # The scatter drops a row of -1.
    padded = [hlo.pad_dim(part, 0, 0, turns * length - count, fill=-1) for part in parts]

    def add_some(turn: Value, total: Value) -> list[Value]:
        return [add(total, *(hlo.slice_along(x, 0, turn * length, length) for x in padded))]

    return hlo.for_loop(turns, add_some, [total])[0]


@rule(
    aten._convert_indices_from_csr_to_coo.default,
    example=lambda: (torch.tensor([0, 0, 2, 2, 3]), torch.tensor([1, 4, 0])),
)
def uncompressed(b: Context, starts: Value, inner: Value, *, transpose: bool) -> Value:
    if starts.rank != 1 or inner.rank != 1:
        raise Unsupported("batches")
    count = inner.numel
    previous, last = hlo.pad_dim(starts, 0, 1, -1), lines.positions(starts, 0) == starts.numel - 1
    bad = hlo.where(lines.positions(starts, 0) == 0, starts != 0, starts < previous)
    message = f"compressed indices must rise from 0 to the {count} entries, but one is {{}}"
    b.check(bad | (last & (starts != count)), RuntimeError, message, starts)
    pair = [(lines.segment_numbers(starts, count) - 1).to(inner.dtype), inner]
    return hlo.stack(pair[::-1] if transpose else pair, 0)


@rule(aten._convert_indices_from_coo_to_csr.default, example=lambda: (torch.tensor([1, 1, 3]), 5))
def compressed(b: Context, outer: Value, size: int) -> Value:
    return lines.segment_numbers(lines.flat(outer) + 1, size + 1)
