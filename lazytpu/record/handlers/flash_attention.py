"""PyTorch's ops for FlashAttention, which `varlen_attn` calls. Only CUDA has kernels for them."""

import math
from typing import Any

import torch
from torch import Tensor

from lazytpu.lowering.private_ops import tiled_attention, tiled_attention_backward
from lazytpu.lowering.registry import aten
from lazytpu.record.composites import attention, flash_attention
from lazytpu.record.composites.attention import Visibility
from lazytpu.record.dispatch_table import handler


def _arguments(
    q: Tensor, k: Tensor, v: Tensor, bounds: Any, dropout: float, causal: bool, options: Any
) -> list[Any]:
    """Those of the attention op."""
    sides = options.get("window_size_left"), options.get("window_size_right")
    window, sizes = flash_attention.window_of(sides, causal), options.get("seqused_k")
    q_bounds, k_bounds = bounds
    if options.get("alibi_slopes") is not None:
        raise RuntimeError("This flash attention build does not support alibi.")
    if (table := options.get("block_table")) is not None:
        if sizes is None or q_bounds is None:
            raise RuntimeError("block_table needs seqused_k and cum_seq_q")
        k, v, k_bounds = flash_attention.packed_pages(k, v, table)
    if (q_bounds is None) != (k_bounds is None):
        raise RuntimeError("cum_seq_q and cum_seq_k must be both set or both not set")
    flash_attention.check_shapes(q, k, v, 4 if q_bounds is None else 3)
    visible: Visibility
    if q_bounds is None:
        visible = flash_attention.in_rows(q, k, window, sizes)
    else:
        visible = flash_attention.packed(q, k, q_bounds, k_bounds, window, None, sizes)
    k, v = (flash_attention.without_unseen(x, visible) for x in (k, v))
    options = attention.options_of(q, visible, dropout, options.get("scale"))
    return [*map(_heads_first, (q, k, v)), *visible[:4], *options]


def _heads_first(x: Tensor) -> Tensor:
    return (x if x.dim() == 4 else x[None]).transpose(1, 2)


def _like(x: Tensor, given: Tensor) -> Tensor:
    """The reverse of `_heads_first`."""
    return x.transpose(1, 2) if given.dim() == 4 else x[0].transpose(0, 1)


@handler(aten._flash_attention_forward.default)
def forward(q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    """The longest lengths are not needed, and as part of the signature would cost compiles."""
    *bounds, _, _, dropout, causal, _ = args
    out, top, total, seed = tiled_attention(*_arguments(q, k, v, bounds, dropout, causal, options))
    log_total = (top + total.log()).masked_fill(total == 0, math.inf)
    return (
        _like(out, q),
        log_total if q.dim() == 4 else log_total[0],
        seed,
        q.new_empty(0),
        q.new_empty(0),
    )


@handler("aten._flash_attention_forward_no_dropout_inplace.default")
def forward_into(out: Tensor, *args: Any, **options: Any) -> Tensor:
    result, log_total, *_ = forward(*args, **options)
    out.copy_(result)
    return log_total


@handler(aten._flash_attention_backward.default)
def backward(grad: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    q, k, v, out, log_total, *bounds, _, _, dropout, causal, seed, _ = args
    top = log_total if q.dim() == 4 else log_total[None]
    seed = seed if dropout else top.new_zeros(3, dtype=torch.int32)
    saved = [_heads_first(out), top, torch.ones_like(top), seed]
    arguments = _arguments(q, k, v, bounds, dropout, causal, options)
    grads = tiled_attention_backward(_heads_first(grad), None, saved, *arguments, False)
    return tuple(_like(x, q) for x in grads)
