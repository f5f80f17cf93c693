"""Embedding tables."""

from typing import Any

from lazytpu.lowering import hlo
from lazytpu.lowering.bounds import checked_index
from lazytpu.lowering.context import Context
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule
from lazytpu.lowering.value import Value


@rule(aten.embedding)
def embedding(b: Context, table: Value, index: Value, *_: Any) -> Value:
    rows = table.shape[0]
    message = f"index out of range in self: {{}} is not among the table's {rows} rows"
    return hlo.take(table, checked_index(b, index, rows, IndexError, message), 0)


@rule(aten.embedding_dense_backward)
def embedding_backward(
    b: Context, grad: Value, index: Value, rows: int, padding: int, by_frequency: bool
) -> Value:
    grad = wide(grad)
    skipped = (index == padding) | (index < 0) | (index >= rows)
    index = hlo.where(skipped, rows, index)  # scatter drops what is out of range
    total = hlo.scatter(b.full(b.result.shape, 0, grad.dtype), [index], [0], grad, Value.__add__)
    if not by_frequency:
        return total
    one = b.constant(1, grad.dtype)
    uses = hlo.scatter(b.full((rows, 1), 0, grad.dtype), [index], [0], one, Value.__add__)
    return total / hlo.maximum(uses, 1)
