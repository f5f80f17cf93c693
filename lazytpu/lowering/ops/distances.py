"""Distances between all pairs of rows."""

import math
from typing import Any

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir.numbers import Number
from lazytpu.lowering.context import Context
from lazytpu.lowering.ops.reductions import vector_norm
from lazytpu.lowering.ops.selection import triangle
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule


def _differences(x: Value, y: Value) -> Value:
    return hlo.unsqueeze(wide(x), x.rank - 1) - hlo.unsqueeze(wide(y), y.rank - 2)


def _lengths(b: Context, differences: Value, p: Number) -> Value:
    if differences.numel == 0:
        return b.full(b.result.shape, 0, differences.dtype)
    return vector_norm(b, differences, p, [-1], False)


def _pull(grad: Value, differences: Value, distances: Value, p: Number) -> Value:
    """The gradient for the first row of each pair, summed over the second."""
    grad, distances = (hlo.unsqueeze(wide(x), x.rank) for x in (grad, distances))
    signs, sizes = hlo.sign(differences), hlo.absolute(differences)
    if p == 0:
        slopes = grad.builder.full(signs.shape, 0, signs.dtype)
    elif p == 1:
        slopes = signs
    elif p == math.inf:
        slopes = hlo.where(sizes == distances, signs, 0)
    else:
        ratios = sizes / distances if p == 2 else hlo.power(sizes / distances, p - 1)
        slopes = hlo.where((distances == 0) | (sizes == 0), 0, signs * ratios)
    return hlo.sum(grad * slopes, [slopes.rank - 2])


@rule(aten._cdist_forward.default)
def cdist(b: Context, x: Value, y: Value, p: Number, _mode: Any) -> Value:
    return _lengths(b, _differences(x, y), p)


@rule(aten._cdist_backward.default)
def cdist_backward(
    b: Context, grad: Value, x: Value, y: Value, p: Number, distances: Value
) -> Value:
    if grad.numel == 0 or b.result.numel == 0:
        return b.full(b.result.shape, 0, grad.dtype)
    return _pull(grad, _differences(x, y), distances, p.specialize())


@rule(aten._pdist_forward.default)
def pdist(b: Context, x: Value, p: Number) -> Value:
    first, second = triangle(b, x.shape[0], x.shape[0], 1, b.result.numel, upper=True)
    return _lengths(b, wide(hlo.take(x, first, 0)) - wide(hlo.take(x, second, 0)), p)


@rule(aten._pdist_backward.default)
def pdist_backward(b: Context, grad: Value, x: Value, p: Number, distances: Value) -> Value:
    count = x.shape[0]
    i, j = (b.iota((count, count), dim, hlo.index_dtype(2 * count**2)) for dim in (0, 1))
    low, high = hlo.minimum(i, j), hlo.maximum(i, j)
    pair = low * (2 * count - 1 - low) / 2 + high - low - 1
    grad, distances = (hlo.where(i == j, 0, hlo.take(v, pair, 0)) for v in (grad, distances))
    return _pull(grad, _differences(x, x), distances, p.specialize())
