"""Attention: from the whole matrix of scores, or in tiles if the sequences are long."""

import math
from collections.abc import Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Scalar, Value
from lazytpu.ir.numbers import Number
from lazytpu.ir.sizes import lift
from lazytpu.lowering.context import Context
from lazytpu.lowering.math.attention_tiles import Dropout, Tiles
from lazytpu.lowering.math.banded import repeat
from lazytpu.lowering.ops.activations import masked_softmax
from lazytpu.lowering.private_ops import is_long, tiled_attention, tiled_attention_backward
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule


def _scale(q: Value, given: Scalar | None) -> Scalar:
    return 1 / lift(math.sqrt, q.shape[3]) if given is None else given


def _tiles(
    b: Context,
    inputs: Sequence[Value],
    mask: Value | None,
    dropout: Dropout | None,
    causal: bool,
    scale: Number | None,
) -> Tiles:
    if mask is not None:
        mask = hlo.reshape(mask, (1,) * (4 - mask.rank) + mask.shape)
    options = _scale(inputs[0], scale), b.op.precision, b.target.platform
    return Tiles(inputs, mask, dropout, causal, *options)


class _Attention:
    """On tensors of shape (batch, head, position, feature)."""

    def __init__(
        self, b: Context, q: Value, k: Value, causal: bool, mask: Value | None, scale: Scalar | None
    ) -> None:
        self.precision, self.heads = b.op.precision, q.shape[1]
        self.scale = _scale(q, scale)
        scores = self.dot(q, self.for_each_head(k), 3, 3) * self.scale
        if mask is not None:
            scores = scores + mask.to(scores.dtype)
        if causal:
            grid = scores.shape[2:]
            scores = hlo.where(b.iota(grid, 1) <= b.iota(grid, 0), scores, -math.inf)
        self.weights, self.log_total = masked_softmax(scores, [3])

    def dot(self, x: Value, y: Value, x_dim: int, y_dim: int) -> Value:
        batch = ([0, 1], [0, 1])
        return hlo.dot_general(x.to(y.dtype), y, ([x_dim], [y_dim]), batch, self.precision)

    def for_each_head(self, x: Value) -> Value:
        """Repeats keys or values that a group of query heads shares."""
        return repeat(x, 1, self.heads // x.shape[1])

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
    if is_long(q.shape[2], k.shape[2]):
        out, top, total = _tiles(b, (q, k, v), attn_mask, None, causal, scale).forward()
        return out, top + hlo.log(total)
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
) -> Sequence[Value]:
    if is_long(q.shape[2], k.shape[2]):
        tiles = _tiles(b, (q, k, v), attn_mask, None, causal, scale)
        return tiles.backward(grad, out, log_total, b.full(q.shape[:3], 1, tiles.dtype), False)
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


@rule(tiled_attention, precision="matmul", name="tiled_attention")
def in_tiles(
    b: Context,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    rate: Number | None,
    causal: bool,
    scale: Number,
) -> list[Value]:
    seed, dropout = b.full((3,), 0, torch.int32), None
    if rate is not None:
        b.draws += 1
        first, second = (b.value(word, torch.uint32) for word in b.random_key)
        dropout = Dropout(rate, seed := hlo.seed_of((first, second), b.draws))
    return [*_tiles(b, (q, k, v), mask, dropout, causal, scale).forward(), seed]


@rule(tiled_attention_backward, precision="matmul", name="tiled_attention_backward")
def in_tiles_backward(
    b: Context,
    grad: Value,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    out: Value,
    top: Value,
    total: Value,
    seed: Value,
    rate: Number | None,
    causal: bool,
    scale: Number,
    mask_learns: bool,
) -> list[Value]:
    tiles = _tiles(b, (q, k, v), mask, None if rate is None else Dropout(rate, seed), causal, scale)
    return tiles.backward(grad, out, top, total, mask_learns)
