"""Softmax, and attention."""

import math

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Scalar, Value
from lazytpu.ir.numbers import Number
from lazytpu.lowering.arguments import axes
from lazytpu.lowering.context import Context
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule


def _shifted(x: Value, dims: list[int]) -> Value:
    return x - hlo.amax(x, dims, keepdim=True)


@rule(aten._softmax)
def softmax(b: Context, x: Value, dim: int, half_to_float: bool) -> Value:
    dims = axes(dim, x.rank)
    weights = hlo.exp(_shifted(wide(x), dims))
    return weights / hlo.sum(weights, dims, keepdim=True)


@rule(aten._log_softmax)
def log_softmax(b: Context, x: Value, dim: int, half_to_float: bool) -> Value:
    dims = axes(dim, x.rank)
    shifted = _shifted(wide(x), dims)
    return shifted - hlo.log(hlo.sum(hlo.exp(shifted), dims, keepdim=True))


@rule(aten._softmax_backward_data)
def softmax_backward(b: Context, grad: Value, out: Value, dim: int, _: torch.dtype) -> Value:
    grad, out = wide(grad), wide(out)
    return out * (grad - hlo.sum(grad * out, axes(dim, out.rank), keepdim=True))


@rule(aten._log_softmax_backward_data)
def log_softmax_backward(b: Context, grad: Value, out: Value, dim: int, _: torch.dtype) -> Value:
    grad, out = wide(grad), wide(out)
    return grad - hlo.exp(out) * hlo.sum(grad, axes(dim, out.rank), keepdim=True)


def _masked_softmax(x: Value, dims: list[int]) -> tuple[Value, Value]:
    """The softmax and the log of its denominator. A row that is all masked gives zeros."""
    top = hlo.amax(x, dims, keepdim=True)
    top = hlo.where(top == -math.inf, 0, top)
    weights = hlo.exp(x - top)
    total = hlo.sum(weights, dims, keepdim=True)
    total = hlo.where(total == 0, 1, total)
    return weights / total, top + hlo.log(total)


@rule(aten._safe_softmax)
def safe_softmax(b: Context, x: Value, dim: int, dtype: torch.dtype | None) -> Value:
    return _masked_softmax(wide(x.to(b.result.dtype)), axes(dim, x.rank))[0]


class _Attention:
    """On tensors of shape (batch, head, position, feature)."""

    def __init__(
        self, b: Context, q: Value, k: Value, causal: bool, mask: Value | None, scale: Scalar | None
    ) -> None:
        self.precision, self.heads = b.op.precision, q.shape[1]
        self.scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
        scores = self.dot(q, self.for_each_head(k), 3, 3) * self.scale
        if mask is not None:
            scores = scores + mask.to(scores.dtype)
        if causal:
            grid = scores.shape[2:]
            scores = hlo.where(b.iota(grid, 1) <= b.iota(grid, 0), scores, -math.inf)
        self.weights, self.log_total = _masked_softmax(scores, [3])

    def dot(self, x: Value, y: Value, x_dim: int, y_dim: int) -> Value:
        batch = ([0, 1], [0, 1])
        return hlo.dot_general(x.to(y.dtype), y, ([x_dim], [y_dim]), batch, self.precision)

    def for_each_head(self, x: Value) -> Value:
        """Repeats keys or values that a group of query heads shares."""
        batch, shared, *rest = x.shape
        repeated = hlo.expand(x, (batch, shared, self.heads // shared, *rest), [0, 1, 3, 4])
        return hlo.reshape(repeated, (batch, self.heads, *rest))

    def for_each_group(self, grad: Value, like: Value) -> Value:
        batch, shared, *rest = like.shape
        if shared == self.heads:
            return grad
        return hlo.sum(hlo.reshape(grad, (batch, shared, self.heads // shared, *rest)), [2])


@rule(aten._scaled_dot_product_flash_attention_for_cpu, precision="matmul", name="attention")
def attention(
    b: Context,
    q: Value,
    k: Value,
    v: Value,
    dropout: Number,
    causal: bool,
    *,
    attn_mask: Value | None,
    scale: Number | None,
) -> tuple[Value, Value]:
    b.require(dropout == 0, RuntimeError, "this attention kernel does not support dropout")
    a = _Attention(b, q, k, causal, attn_mask, scale)
    return a.dot(a.weights, a.for_each_head(v), 3, 2), hlo.reshape(a.log_total, q.shape[:3])


@rule(
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
    precision="matmul",
    name="attention_backward",
)
def attention_backward(
    b: Context,
    grad: Value,
    q: Value,
    k: Value,
    v: Value,
    out: Value,
    log_total: Value,
    dropout: Number,
    causal: bool,
    *,
    attn_mask: Value | None,
    scale: Number | None,
) -> tuple[Value, Value, Value]:
    # Written as the forward pass is, so that within one step the two share their weights.
    a = _Attention(b, q, k, causal, attn_mask, scale)
    weights_grad = a.dot(grad, a.for_each_head(v), 3, 3)
    along = hlo.sum(wide(grad) * wide(out), [3], keepdim=True)
    scores_grad = a.weights * (weights_grad - along) * a.scale
    return (
        a.dot(scores_grad, a.for_each_head(k), 3, 2),
        a.for_each_group(a.dot(scores_grad, q, 2, 2), k),
        a.for_each_group(a.dot(a.weights, grad, 2, 2), v),
    )
