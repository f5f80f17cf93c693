"""Attention: by the platform's kernel, in tiles, or from the whole matrix of scores."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lazytpu import hlo, settings
from lazytpu.hlo.value import Value
from lazytpu.ir.attention import CAUSAL, EVERYTHING
from lazytpu.ir.numbers import Number
from lazytpu.ir.sizes import lift
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import attention_kernels
from lazytpu.lowering.math.attention import Attention, Dropout, Saved, Whole, or_else
from lazytpu.lowering.math.attention_kernels import InKernel
from lazytpu.lowering.math.attention_tiles import Tiles
from lazytpu.lowering.private_ops import (
    LONG,
    is_long,
    tile_side,
    tiled_attention,
    tiled_attention_backward,
    tiled_attention_with_dropout,
)
from lazytpu.lowering.registry import aten, rule


def _lowering(
    b: Context, a: Attention, setting: str, total_learns: bool = False
) -> InKernel | Tiles | Whole:
    long = is_long(a.q.shape[2], a.k.shape[2])
    platform, chip = b.target.platform, b.target.chip
    if kernel := attention_kernels.choose(a, setting, platform, chip, long, total_learns):
        order = b.op.results[0].order  # which follows the queries'
        return InKernel(a, kernel, heads_inside=order.index(2) < order.index(1))
    # A few queries, each of a document of its own, would be scored against all documents' keys.
    is_packed = a.segments is not None and a.k.shape[2] >= 8 * LONG
    return Tiles(a, tile_side(platform)) if long or is_packed else Whole(a)


def _of_aten(
    b: Context, inputs: Sequence[Value], causal: bool, mask: Value | None, scale: Number | None
) -> InKernel | Tiles | Whole:
    q, k, v = inputs
    if mask is not None:
        mask = hlo.reshape(mask, (1,) * (4 - mask.rank) + mask.shape)
    factor = 1 / lift(math.sqrt, q.shape[3]) if scale is None else scale
    a = Attention(q, k, v, factor, b.op.precision, mask, CAUSAL if causal else EVERYTHING)
    return _lowering(b, a, settings.attention())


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
    out, top, total = _of_aten(b, (q, k, v), causal, attn_mask, scale).forward()
    return out, top + hlo.log(or_else(total, 0, 1))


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
    saved = Saved(out, log_total, b.full(log_total.shape, 1, log_total.dtype))
    return _of_aten(b, (q, k, v), causal, attn_mask, scale).backward(grad, saved, None, False)


def described(
    b: Context,
    seed: Value,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    q_segments: Value | None,
    k_segments: Value | None,
    diagonal: Value | None,
    rate: Number | None,
    before: int | None,
    after: int | None,
    scale: Number,
) -> Attention:
    segments = None if q_segments is None or k_segments is None else (q_segments, k_segments)
    if not is_long(q.shape[2], k.shape[2]):  # as constants, both passes can share their weights
        scale, rate = scale.specialize(), None if rate is None else rate.specialize()
    dropout = None if rate is None else Dropout(rate, seed)
    window = before, after
    return Attention(q, k, v, scale, b.op.precision, mask, window, segments, diagonal, dropout)


def drawn_seed(b: Context, arguments: Sequence[Any]) -> Value:
    """That of the dropout, given what `described` takes after it."""
    if arguments[7] is None:
        return b.full((3,), 0, torch.int32)
    b.draws += 1
    first, second = (b.value(word, torch.uint32) for word in b.random_key)
    return hlo.seed_of((first, second), b.draws)


@rule(tiled_attention, tiled_attention_with_dropout, precision="matmul", name="tiled_attention")
def any_attention(b: Context, *args: Any) -> list[Value]:
    *arguments, setting = args
    seed = drawn_seed(b, arguments)
    return [*_lowering(b, described(b, seed, *arguments), setting).forward(), seed]


@rule(tiled_attention_backward, precision="matmul", name="tiled_attention_backward")
def any_attention_backward(
    b: Context, grad: Value, total_grad: Value | None, saved: list[Value], *args: Any
) -> list[Value]:
    *arguments, setting, mask_learns = args
    a = described(b, saved[3], *arguments)
    lowering = _lowering(b, a, "tiles" if mask_learns else setting, total_grad is not None)
    return lowering.backward(grad, Saved(*saved[:3]), total_grad, mask_learns)
