"""The negative log-likelihood loss, which cross entropy is built on."""

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering.context import Context
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

NONE, MEAN, SUM = range(3)


def _targets(
    b: Context, x: Value, target: Value, weight: Value | None, ignored: int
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
    b: Context, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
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
    weight: Value | None,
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
