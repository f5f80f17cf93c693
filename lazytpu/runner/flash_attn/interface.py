"""`flash_attn`'s attention functions. Tensors are (batch, position, head, feature).

Packed ones have no batch. Causal masks and windows are aligned with the last key.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazytpu.errors import LazyTPUError
from lazytpu.record.composites import flash_attention
from lazytpu.record.composites.attention import Visibility
from lazytpu.runner.flash_attn.rotary import apply_rotary_emb

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _attend(
    inputs: Sequence[Tensor],
    visible: Visibility,
    dropout: float,
    scale: float | None,
    softcap: float,
    slopes: Tensor | None,
    with_sums: bool,
) -> tuple[Tensor, ...]:
    """The output, and `with_sums` each row's logarithm of its total and no probabilities."""
    if with_sums and dropout:
        raise LazyTPUError("lazytpu's flash_attn cannot return the probabilities of its dropout")
    q, k, v = inputs
    if slopes is not None and slopes.dim() == 2:
        if visible.q_segments is None:
            slopes = slopes[:, None]
        else:  # a row for each document
            slopes = slopes[visible.q_segments.clamp(min=0)]
    out, sums = flash_attention.attend(q, k, v, visible, dropout, scale, softcap, slopes, with_sums)
    if sums is None or not with_sums:
        return (out.contiguous(),)
    return out.contiguous(), sums.detach().masked_fill(sums == -math.inf, math.inf), q.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    flash_attention.check_shapes(q, k, v, rank=4)
    window = flash_attention.window_of(window_size, causal)
    visible = flash_attention.in_rows(q, k, window, has_distances=alibi_slopes is not None)
    options = dropout_p, softmax_scale, softcap, alibi_slopes, return_attn_probs
    results = _attend((q, k, v), visible, *options)
    return results if return_attn_probs else results[0]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    window, sizes = flash_attention.window_of(window_size, causal), None
    if block_table is not None:
        sizes = cu_seqlens_k.diff()
        k, v, cu_seqlens_k = flash_attention.packed_pages(k, v, block_table)
    flash_attention.check_shapes(q, k, v, rank=3)
    visible = flash_attention.packed(q, k, cu_seqlens_q, cu_seqlens_k, window, None, sizes)
    k, v = (flash_attention.without_unseen(x, visible) for x in (k, v))
    options = dropout_p, softmax_scale, softcap, alibi_slopes, return_attn_probs
    out, *rest = _attend((q[None], k[None], v[None]), visible, *options)
    return (out[0], rest[0][0], rest[1]) if return_attn_probs else out[0]


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(*_parts(qkv, 3), *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(q, *_parts(kv, 2), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    bounds: Any = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(*_parts(qkv, 3), *bounds, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_varlen_func(q, *_parts(kv, 2), *args, **kwargs)


def _parts(stacked: Tensor, count: int) -> Any:
    if stacked.dim() < 4 or stacked.shape[-3] != count:
        raise RuntimeError(f"expected (..., {count}, heads, features), not {tuple(stacked.shape)}")
    return stacked.unbind(-3)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches, after `cache_seqlens` tokens, and attends to those."""
    window, ends = flash_attention.window_of(window_size, causal), cache_seqlens
    if isinstance(ends, int):
        ends = torch.full((len(q),), ends, dtype=torch.int32, device=q.device)
    if k is not None:
        if v is None or ends is None:
            raise RuntimeError("new keys need new values, and cache_seqlens")
        flash_attention.check_shapes(q, k, v, rank=4)
        if rotary_cos is not None and rotary_sin is not None:
            turn = {"cos": rotary_cos, "sin": rotary_sin, "interleaved": rotary_interleaved}
            k = apply_rotary_emb(k, **turn, seqlen_offsets=ends)  # type: ignore[arg-type]
            # With no mask, all queries are at the place of the first.
            rows = q if window != (None, None) else q.flatten(1, 2)[:, None]
            q = apply_rotary_emb(rows, **turn, seqlen_offsets=ends).view_as(q)  # type: ignore[arg-type]
        places = ends[:, None] + flash_attention.positions(k)
        rows = flash_attention.positions(q, 0) if cache_batch_idx is None else cache_batch_idx
        at = rows[:, None], places
        if block_table is not None:
            page = k_cache.shape[1]
            at = block_table.gather(1, (places // page).long()), places % page
        k_cache[at], v_cache[at], ends = k, v, ends + k.shape[1]
    if block_table is not None:
        k, v = (flash_attention.unpaged(x, block_table) for x in (k_cache, v_cache))
    else:
        chosen = slice(len(q)) if cache_batch_idx is None else cache_batch_idx
        k, v = k_cache[chosen], v_cache[chosen]
    flash_attention.check_shapes(q, k, v, rank=4)
    visible = flash_attention.in_rows(q, k, window, ends, cache_leftpad, alibi_slopes is not None)
    inputs = q, *(flash_attention.without_unseen(x, visible) for x in (k, v))
    results = _attend(
        inputs, visible, 0.0, softmax_scale, softcap, alibi_slopes, return_softmax_lse
    )
    return results[:2] if return_softmax_lse else results[0]
