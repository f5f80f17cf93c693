"""Embedding tables, and bags of embeddings."""

import math
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir.numbers import Number
from lazytpu.lowering.arguments import checked_along, checked_index
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.ops.reductions import vector_norm
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, override, rule

_SUM, _MEAN, _MAX = range(3)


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


@override("cuda", aten.embedding_dense_backward)
def embedding_backward_on_gpu(
    b: Context, grad: Value, index: Value, rows: int, padding: int, by_frequency: bool
) -> Value:
    """Sums each row's gradients where its first use is, if there are far fewer uses than rows.

    The table of gradients is then a lookup, and is never held in float32.
    """
    uses = index.numel
    if b.any_size or by_frequency or not 0 < 2 * uses <= rows:
        return NotImplemented
    index, grad = lines.flat(index), hlo.reshape(wide(grad), (uses, grad.shape[-1]))
    skipped = (index == padding) | (index < 0) | (index >= rows)
    index, places = hlo.where(skipped, rows, index), lines.positions(index, 0)
    first = hlo.scatter(b.full((rows,), uses, places.dtype), [index], [0], places, hlo.minimum)
    slots = hlo.where(skipped, uses, hlo.take(first, index, 0))
    sums = hlo.scatter(b.full(grad.shape, 0, grad.dtype), [slots], [0], grad, Value.__add__)
    return hlo.where(hlo.unsqueeze(first < uses, 1), hlo.take(sums, first, 0), 0)


@rule(aten.embedding_renorm.default)
def renorm(b: Context, table: Value, index: Value, limit: Number, order: Number) -> Value:
    index = checked_along(b, lines.flat(index), table, 0, IndexError, negative=True)
    rows = wide(hlo.take(table, index, 0))
    norms = vector_norm(b, rows, order, [1], True)
    scaled = hlo.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    return hlo.scatter(table, [index], [0], scaled)


def _sum_by_bag(b: Context, terms: Value, bags: Value, count: int) -> Value:
    totals = b.full((count, *terms.shape[1:]), 0, terms.dtype)
    return hlo.scatter(totals, [bags], [0], terms, Value.__add__)


def _max_by_bag(b: Context, rows: Value, bags: Value) -> tuple[Value, Value]:
    """Each bag's largest elements, and the first of `rows` that has each."""
    largest = hlo.scatter(
        b.full(b.result.shape, -math.inf, rows.dtype), [bags], [0], rows, hlo.maximum
    )
    wins = (rows == hlo.take(largest, bags, 0)) | hlo.is_nan(rows)
    places, none = lines.positions(rows, 0), rows.shape[0]
    start = b.full(largest.shape, none, places.dtype)
    return largest, hlo.scatter(start, [bags], [0], hlo.where(wins, places, none), hlo.minimum)


@rule(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    b: Context,
    table: Value,
    index: Value,
    offsets: Value,
    _by_frequency: bool,
    mode: int,
    _sparse: bool,
    weights: Value | None,
    _has_end: bool,
    padding: int,
) -> list[Value]:
    if index.rank not in (1, 2):
        raise RuntimeError(f"input has to be a 1D or 2D Tensor, but got one of {index.rank}D")
    for name, operand, rank in (("weight", table, 2), ("offsets", offsets, 1)):
        if operand.rank != rank:
            raise RuntimeError(f"{name} has to be a {rank}D Tensor, but got one of {operand.rank}D")
    index, count = lines.flat(index), b.result.shape[0]
    if weights is not None and weights.dtype != table.dtype:
        raise RuntimeError(f"expected per_sample_weights of {table.dtype}, but got {weights.dtype}")
    previous = hlo.pad_dim(offsets, 0, 1, -1)
    misplaced = hlo.where(lines.positions(offsets, 0) == 0, offsets != 0, offsets < previous)
    message = (
        f"offsets must rise from 0 to at most the input's length {index.numel}, but one is {{}}"
    )
    b.check(misplaced | (offsets > index.numel), RuntimeError, message, offsets)
    message = f"embedding_bag: index {{}} is not in the valid range [0, {table.shape[0]})"
    rows = wide(hlo.take(table, checked_index(b, index, table.shape[0], RuntimeError, message), 0))

    bag_of = lines.segment_numbers(offsets, index.numel) - 1
    bags = hlo.where(index == padding, count, bag_of)  # scatter drops what is out of range
    sizes = _sum_by_bag(b, b.full(index.shape, 1, torch.int32), bags, count)
    winners = b.full(b.results[3].shape, 0, index.dtype)
    if mode == _MAX:
        largest, places = _max_by_bag(b, rows, bags)
        filled = hlo.unsqueeze(sizes > 0, 1)
        out, winners = hlo.where(filled, largest, 0), hlo.take(index, places, 0)
    else:
        if weights is not None:
            rows = rows * hlo.unsqueeze(wide(lines.flat(weights)), 1)
        out = _sum_by_bag(b, rows, bags, count)
    if mode == _MEAN:
        out = out / hlo.unsqueeze(hlo.maximum(sizes, 1), 1).to(out.dtype)
    return [out, bag_of, hlo.pad_dim(sizes, 0, 0, b.results[2].numel - count), winners]


def _grad_by_index(grad: Value, bag_of: Value) -> Value:
    """An index after the last offset is in no bag."""
    return hlo.where(hlo.unsqueeze(bag_of < grad.shape[0], 1), hlo.take(grad, bag_of, 0), 0)


@rule(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    b: Context,
    grad: Value,
    index: Value,
    _offsets: Value,
    bag_of: Value,
    sizes: Value,
    winners: Value,
    rows: int,
    by_frequency: bool,
    mode: int,
    _sparse: bool,
    weights: Value | None,
    padding: int,
) -> Value:
    grad, sizes = wide(grad), hlo.unsqueeze(hlo.narrow(sizes, 0, 0, grad.shape[0]), 1)
    if mode == _MAX:
        zeros, winners = b.full(b.result.shape, 0, grad.dtype), hlo.where(sizes > 0, winners, rows)
        return hlo.scatter_along(zeros, winners, 0, grad, Value.__add__)
    if mode == _MEAN:
        grad = grad / hlo.maximum(sizes, 1).to(grad.dtype)
    grad = _grad_by_index(grad, bag_of)
    if weights is not None:
        grad = grad * hlo.unsqueeze(wide(lines.flat(weights)), 1)
    return embedding_backward(b, grad, lines.flat(index), rows, padding, by_frequency)


@rule(aten._embedding_bag_per_sample_weights_backward.default)
def bag_weights_backward(
    b: Context,
    grad: Value,
    table: Value,
    index: Value,
    _offsets: Value,
    bag_of: Value,
    _mode: int,
    padding: int,
) -> Value:
    products = _grad_by_index(wide(grad), bag_of) * wide(hlo.take(table, index, 0))
    return hlo.where(index == padding, 0, hlo.sum(products, [1]))
