"""What flash attention computes for transformers, in PyTorch's own ops.

Flash attention takes padding out, and attends within each document. Here shapes stay as they are,
and a mask says the same. So no value is read, and other documents are not another program.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lazytpu.errors import LazyTPUError


def padding_mask(*_: Any, kv_length: int, attention_mask: Tensor | None = None, **__: Any) -> Any:
    """Unlike transformers's version, it does not read the mask to see if it has padding."""
    return None if attention_mask is None else attention_mask[:, -kv_length:]


def forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """`flash_attention_forward`, but for float32 too. Heads come before tokens here."""
    q, k, v = (x.to(value.dtype).transpose(1, 2) for x in (query, key, value))
    is_causal = module.is_causal if is_causal is None else is_causal
    options |= {"dropout": dropout, "softmax_scale": scaling}
    return attend(q, k, v, attention_mask, q.shape[1], is_causal, **options), None


def attend(
    query_states: Tensor,
    key_states: Tensor,
    value_states: Tensor,
    attention_mask: Tensor | None,
    query_length: int,
    is_causal: bool,
    dropout: float = 0.0,
    position_ids: Tensor | None = None,
    softmax_scale: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    use_top_left_mask: bool = False,
    softcap: float | None = None,
    *,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    target_dtype: torch.dtype | None = None,
    s_aux: Tensor | None = None,
    block_table: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """`_flash_attention_forward`. The states are `[batch, tokens, heads, width]`."""
    if block_table is not None:
        raise LazyTPUError('lazytpu has no paged flash attention. Use attn_implementation="sdpa".')
    q, k, v, padding = query_states, key_states, value_states, attention_mask
    if target_dtype and q.dtype == torch.float32:
        q, k, v = (x.to(target_dtype) for x in (q, k, v))
    window = _window(sliding_window, is_causal, k.shape[1])
    allowed: Tensor | None
    if padding is not None and padding.dim() == 4:  # a full mask from the caller
        allowed, padding = padding, None
    elif cu_seq_lens_q is not None and cu_seq_lens_k is not None and _is_full(padding):
        q, k, v = (x.reshape(1, -1, *x.shape[2:]) for x in (q, k, v))
        q_document, q_place = _places(cu_seq_lens_q, q)
        k_document, k_place = _places(cu_seq_lens_k, k)
        allowed, padding = (
            _within(window, q_place, k_place, q_document[:, None] == k_document),
            None,
        )
    else:
        if padding is not None:  # a static cache has more room than tokens
            padding, k, v = padding.bool(), k[:, : padding.shape[1]], v[:, : padding.shape[1]]
        allowed = _mask_of_rows(q, k, padding, position_ids, window)
    out = _attention(q, k, v, allowed, window, dropout, softmax_scale, softcap, s_aux)
    queries = q.shape[1]
    if padding is not None and (queries == k.shape[1] or (is_causal and queries > 1)):
        out = torch.where(padding[:, -queries:, None, None], out, 0)
    return out.reshape(*query_states.shape[:3], -1)


Window = tuple[int | None, int | None]
"""How many keys a query sees before its own place, and after it. None is all."""
_CAUSAL, _ALL = (None, 0), (None, None)


def _window(size: int | tuple[int, int] | None, is_causal: bool, keys: int) -> Window:
    if not isinstance(size, tuple):
        size = (size - 1, size - 1) if size is not None and keys > size else (-1, -1)
    before, after = (None if side is None or side < 0 else side for side in size)
    return before, 0 if is_causal else after


def _is_full(padding: Tensor | None) -> bool:
    """Given both a mask and document bounds, transformers uses the mask if it has a zero."""
    return padding is None or bool(padding.all())


def _places(bounds: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's document, and its place counted from that document's end."""
    tokens = torch.arange(states.shape[1], dtype=torch.int32, device=states.device)
    ends = bounds[1:].to(states.device, torch.int32)
    is_past = tokens[:, None] >= ends
    end = torch.where(is_past, states.shape[1], ends).amin(1)
    return is_past.sum(1, dtype=torch.int32), tokens - end


def _mask_of_rows(
    q: Tensor, k: Tensor, padding: Tensor | None, positions: Tensor | None, window: Window
) -> Tensor | None:
    """None where `scaled_dot_product_attention` needs none."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    allowed = None if padding is None else padding[:, None, None]
    # transformers looks for documents only in a batch of one row, with no padding.
    if positions is not None and batch == 1 and positions.numel() == queries == keys > 1:
        positions = positions.reshape(-1)
        starts = positions == positions.min()
        document = (starts if padding is None else starts & padding.all()).cumsum(
            0, dtype=torch.int32
        )
        same = document[:, None] == document
        allowed = same if allowed is None else allowed & same
    is_plain = allowed is None and queries == keys
    if window == _ALL or (window == _CAUSAL and (queries == 1 or is_plain)):
        return allowed
    if padding is None or window == _CAUSAL:
        k_place = torch.arange(keys, dtype=torch.int32, device=q.device)
    else:  # a window counts no padding
        k_place = padding.cumsum(1, dtype=torch.int32)[:, None]
    if queries == keys or (window[1] == 0 and queries < keys):
        return _within(window, k_place[..., -queries:], k_place, allowed)
    from_end = torch.arange(1 - queries, 1, dtype=torch.int32, device=q.device)
    return _within(window, k_place[..., -1:] + from_end, k_place, allowed)


def _within(window: Window, q_place: Tensor, k_place: Tensor, allowed: Tensor | None) -> Any:
    (before, after), q_place, k_place = window, q_place[..., None], k_place[..., None, :]
    if before is not None:
        near = k_place >= q_place - before
        allowed = near if allowed is None else allowed & near
    if after is not None:
        near = k_place <= (q_place + after if after else q_place)
        allowed = near if allowed is None else allowed & near
    return allowed


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    allowed: Tensor | None,
    window: Window,
    dropout: float,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    is_causal = allowed is None and window == _CAUSAL and q.shape[2] > 1
    if not softcap and sinks is None:
        is_grouped = q.shape[1] != k.shape[1]
        out = F.scaled_dot_product_attention(
            q, k, v, allowed, dropout, is_causal, scale=scale, enable_gqa=is_grouped
        )
        return out.transpose(1, 2)
    if is_causal:
        allowed = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT).float() * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if allowed is not None and allowed.dtype != torch.bool:
        scores = scores + allowed
    elif allowed is not None:
        scores = torch.where(allowed, scores, -torch.inf)
    if sinks is not None:  # a score for each head, which takes weight and has no value
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], 3)
    weights = torch.ops.aten._safe_softmax(scores, 3)[..., : k.shape[2]]
    return (F.dropout(weights.to(v.dtype), dropout) @ v).transpose(1, 2)
