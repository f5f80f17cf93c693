"""Elementwise, margin and likelihood losses. The rest come from PyTorch's decompositions."""

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number
from lazytpu.lowering.arguments import checked_index
from lazytpu.lowering.context import Context
from lazytpu.lowering.missing_meta import meta_kernel
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

Optional = Value | None
NONE, MEAN, SUM = range(3)


def _reduced(b: Context, losses: Value, reduction: int) -> Value:
    if reduction == NONE:
        return hlo.reshape(losses, b.result.shape)
    total = hlo.sum(losses, range(losses.rank))
    return total / losses.numel if reduction == MEAN else total


def _chained(slopes: Value, grad: Value, reduction: int, count: int) -> Value:
    scaled = slopes * grad.to(slopes.dtype)
    return scaled / count if reduction == MEAN else scaled


def _computed(b: Context, *xs: Value) -> list[Value]:
    return [x.to(dtypes.widened(b.result.dtype)) for x in xs]


def _error(b: Context, x: Value, target: Value) -> Value:
    x, target = _computed(b, x, target)
    return x - target


@rule(aten.smooth_l1_loss)
def smooth_l1(b: Context, x: Value, target: Value, reduction: int, beta: Number) -> Value:
    b.require(beta >= 0, RuntimeError, "smooth_l1_loss does not support negative values for beta.")
    size = hlo.absolute(_error(b, x, target))
    losses = hlo.where(size < beta, 0.5 * size * size / beta, size - 0.5 * beta)
    return _reduced(b, losses, reduction)


@rule(aten.smooth_l1_loss_backward)
def smooth_l1_backward(
    b: Context, grad: Value, x: Value, target: Value, reduction: int, beta: Number
) -> Value:
    return _chained(hlo.clamp(_error(b, x, target) / beta, -1, 1), grad, reduction, x.numel)


@rule(aten.huber_loss)
def huber(b: Context, x: Value, target: Value, reduction: int, delta: Number) -> Value:
    b.require(delta > 0, RuntimeError, "huber_loss does not support non-positive values for delta.")
    size = hlo.absolute(_error(b, x, target))
    losses = hlo.where(size < delta, 0.5 * size * size, (size - 0.5 * delta) * delta)
    return _reduced(b, losses, reduction)


@rule(aten.huber_loss_backward)
def huber_backward(
    b: Context, grad: Value, x: Value, target: Value, reduction: int, delta: Number
) -> Value:
    return _chained(hlo.clamp(_error(b, x, target), -delta, delta), grad, reduction, x.numel)


def _weighted(x: Value, weight: Optional) -> Value:
    return x if weight is None else x * weight.to(x.dtype)


@rule(aten.binary_cross_entropy)
def binary_cross_entropy(
    b: Context, x: Value, target: Value, weight: Optional, reduction: int
) -> Value:
    x, target = _computed(b, x, hlo.reshape(target, x.shape))
    for name, given in (("input", x), ("target", target)):
        message = f"all elements of {name} should be between 0 and 1"
        b.check(~((given >= 0) & (given <= 1)), RuntimeError, message)
    hit, miss = (hlo.maximum(log, -100) for log in (hlo.log(x), hlo.log1p(-x)))
    return _reduced(b, _weighted((target - 1) * miss - target * hit, weight), reduction)


@rule(aten.binary_cross_entropy_backward)
def binary_cross_entropy_backward(
    b: Context, grad: Value, x: Value, target: Value, weight: Optional, reduction: int
) -> Value:
    x, target = _computed(b, x, hlo.reshape(target, x.shape))
    slopes = (x - target) / hlo.maximum((1 - x) * x, 1e-12)
    return _chained(_weighted(slopes, weight), grad, reduction, x.numel)


def _rows(x: Value) -> Value:
    """A batch of scores or labels, which may come as a single row or a single number."""
    return hlo.reshape(x, (1, 1, *x.shape)[-2:])


def _by_row(b: Context, slopes: Value, grad: Value, reduction: int) -> Value:
    rows, classes = slopes.shape
    chained = _chained(slopes / classes, hlo.reshape(grad, (grad.numel, 1)), reduction, rows)
    return hlo.reshape(chained, b.result.shape)


@meta_kernel(aten.multi_margin_loss_backward, aten.multilabel_margin_loss_backward)
def _like_the_scores(grad: torch.Tensor, x: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape)


def _violations(
    b: Context, x: Value, target: Value, margin: Number, weight: Optional
) -> tuple[Value, Value, Optional]:
    """How far each class comes within the margin, which is the target, and each row's weight."""
    x = wide(_rows(x))
    target = hlo.reshape(target, (x.shape[0], 1))
    target = checked_index(b, target, x.shape[1], RuntimeError, "target out of range")
    is_target = b.iota(x.shape, 1, target.dtype) == target
    gap = margin - hlo.sum(hlo.where(is_target, x, 0), [1], keepdim=True) + x
    if weight is not None:
        weight = hlo.take(hlo.reshape(weight, (weight.numel,)), target, 0)
    return hlo.where((gap > 0) & ~is_target, gap, 0), is_target, weight


@rule(aten.multi_margin_loss)
def multi_margin(
    b: Context, x: Value, target: Value, p: Number, margin: Number, weight: Optional, reduction: int
) -> Value:
    b.require((p == 1) | (p == 2), RuntimeError, "only p == 1 and p == 2 supported")
    gap, _, weight = _violations(b, x, target, margin, weight)
    losses = hlo.sum(_weighted(gap if p == 1 else gap * gap, weight), [1]) / gap.shape[1]
    return _reduced(b, losses, reduction)


@rule(aten.multi_margin_loss_backward)
def multi_margin_backward(
    b: Context,
    grad: Value,
    x: Value,
    target: Value,
    p: Number,
    margin: Number,
    weight: Optional,
    reduction: int,
) -> Value:
    gap, is_target, weight = _violations(b, x, target, margin, weight)
    slopes = _weighted(hlo.sign(gap) if p == 1 else 2 * gap, weight)
    slopes = hlo.where(is_target, -hlo.sum(slopes, [1], keepdim=True), slopes)
    return _by_row(b, slopes, grad, reduction)


def _label_violations(b: Context, x: Value, labels: Value) -> tuple[Value, Value]:
    """For each row, class and rival class, how far the rival comes within the margin.

    Also how often each class is listed. A row's list ends at its first negative label.
    """
    x, labels = wide(_rows(x)), _rows(labels)
    place, classes = b.iota(x.shape, 1), x.shape[1]
    b.check((labels < -1) | (labels >= classes), RuntimeError, "target {} is out of range", labels)
    listed = place < hlo.amin(hlo.where(labels < 0, place, classes), [1], keepdim=True)
    labels = hlo.where(listed, labels.to(torch.int32), -1)
    counts = hlo.sum((hlo.unsqueeze(labels, 2) == hlo.unsqueeze(place, 1)).to(x.dtype), [1])
    gap = 1 - hlo.unsqueeze(x, 2) + hlo.unsqueeze(x, 1)
    counted = (gap > 0) & hlo.unsqueeze(counts > 0, 2) & hlo.unsqueeze(counts == 0, 1)
    return hlo.where(counted, gap, 0), counts


@rule(aten.multilabel_margin_loss_forward)
def multilabel_margin(b: Context, x: Value, labels: Value, reduction: int) -> tuple[Value, Value]:
    gap, counts = _label_violations(b, x, labels)
    losses = hlo.sum(gap * hlo.unsqueeze(counts, 2), [1, 2]) / gap.shape[1]
    return _reduced(b, losses, reduction), hlo.reshape(counts > 0, labels.shape)


@rule(aten.multilabel_margin_loss_backward)
def multilabel_margin_backward(
    b: Context, grad: Value, x: Value, labels: Value, reduction: int, is_target: Value
) -> Value:
    gap, counts = _label_violations(b, x, labels)
    pairs = hlo.sign(gap) * hlo.unsqueeze(counts, 2)
    return _by_row(b, hlo.sum(pairs, [1]) - hlo.sum(pairs, [2]), grad, reduction)


def _targets(
    b: Context, x: Value, target: Value, weight: Optional, ignored: int
) -> tuple[Value, Value, Value]:
    """Each target's class, whether it counts, and its weight. One out of range does not count."""
    classes = x.shape[min(1, x.rank - 1)]
    target = hlo.reshape(target, x.shape[:1] + x.shape[2:] if x.rank > 1 else ())
    if target.dtype.itemsize < 4:
        target = target.to(hlo.index_dtype(classes))
    counts = (target >= 0) & (target < classes) & (target != ignored)
    index, dtype = target.to(hlo.index_dtype(classes)), wide(x).dtype
    scale = counts.to(dtype)
    if weight is not None:
        scale = hlo.where(counts, hlo.take(weight.to(dtype), index, 0), 0)
    return index, counts, scale


def _is_target(b: Context, x: Value, index: Value, counts: Value) -> tuple[Value, list[int]]:
    """A mask over `x`, and the dimensions that a target has. A mask shards better than a gather."""
    class_dim = min(1, x.rank - 1)
    dims = [dim for dim in range(x.rank) if dim != class_dim]
    wanted = b.broadcast(hlo.where(counts, index, -1), x.shape, dims)
    return b.iota(x.shape, class_dim, index.dtype) == wanted, dims


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    b: Context, x: Value, target: Value, weight: Optional, reduction: int, ignored: int
) -> tuple[Value, Value]:
    index, counts, scale = _targets(b, x, target, weight, ignored)
    target = hlo.reshape(target, index.shape)
    bad = ~counts & (target.to(torch.int64) != ignored)
    b.check(bad, IndexError, "Target {} is out of bounds.", target)
    mask, dims = _is_target(b, x, index, counts)
    losses = -hlo.sum(hlo.where(mask, wide(x), 0), set(range(x.rank)) - set(dims)) * scale
    if reduction == NONE and x.rank > 1:
        return losses, b.constant(0, x.dtype)
    total, weights = (hlo.sum(part, range(part.rank)) for part in (losses, scale))
    return total / weights if reduction == MEAN else total, weights


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    b: Context,
    grad: Value,
    x: Value,
    target: Value,
    weight: Optional,
    reduction: int,
    ignored: int,
    total_weight: Value,
) -> Value:
    index, counts, scale = _targets(b, x, target, weight, ignored)
    grad = wide(grad if grad.shape == index.shape else hlo.reshape(grad, ()))
    if reduction == MEAN:
        grad = grad / wide(total_weight)
    mask, dims = _is_target(b, x, index, counts)
    return hlo.where(mask, b.broadcast(-grad * scale, x.shape, dims), 0)
