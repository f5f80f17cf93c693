"""What flash attention computes for transformers.

Flash attention takes padding out, and attends within each document. Here shapes stay as they are,
and attention is told which tokens meet. So no value is read, and other documents are not another
program.
"""

from typing import Any

import torch
from torch import Tensor

from lazytpu.errors import LazyTPUError
from lazytpu.ir.attention import CAUSAL, EVERYTHING, Window
from lazytpu.record import ramps
from lazytpu.record.composites import flash_attention
from lazytpu.record.composites.attention import Visibility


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
    if padding is not None and padding.dim() == 4:  # a full mask from the caller
        visible, padding = Visibility(padding), None
    elif cu_seq_lens_q is not None and cu_seq_lens_k is not None and _is_full(padding):
        q, k, v = (x.reshape(1, -1, *x.shape[2:]) for x in (q, k, v))
        visible, padding = flash_attention.packed(q, k, cu_seq_lens_q, cu_seq_lens_k, window), None
    elif padding is None:
        visible = _with_documents(flash_attention.in_rows(q, k, window), q, k, position_ids, None)
    else:  # a static cache has more room than tokens
        padding, k, v = padding.bool(), k[:, : padding.shape[1]], v[:, : padding.shape[1]]
        visible = flash_attention.in_rows(q, k, window)._replace(mask=padding[:, None, None])
        if window not in (EVERYTHING, CAUSAL):
            k, v, visible = _with_padding_last(q, k, v, padding, window)
        visible = _with_documents(visible, q, k, position_ids, padding)
    out, log_totals = flash_attention.attend(
        q, k, v, visible, dropout, softmax_scale, softcap, with_log_totals=s_aux is not None
    )
    if s_aux is not None and log_totals is not None:  # a score that takes weight and has no value
        out = (out * (log_totals.mT - s_aux.float()).sigmoid()[..., None]).to(out.dtype)
    queries = q.shape[1]
    if padding is not None and (queries == k.shape[1] or (is_causal and queries > 1)):
        out = torch.where(padding[:, -queries:, None, None], out, 0)
    return out.reshape(*query_states.shape[:3], -1)


def _window(size: int | tuple[int, int] | None, is_causal: bool, keys: int) -> Window:
    if not isinstance(size, tuple):
        size = (size - 1, size - 1) if size is not None and keys > size else (-1, -1)
    return flash_attention.window_of(size, is_causal)


def _is_full(padding: Tensor | None) -> bool:
    """Given both a mask and document bounds, transformers uses the mask if it has a zero."""
    return padding is None or bool(padding.all())


def _with_documents(
    visible: Visibility, q: Tensor, k: Tensor, positions: Tensor | None, padding: Tensor | None
) -> Visibility:
    """transformers looks for documents only in a batch of one row, with no padding."""
    if positions is None or len(q) != 1 or not positions.numel() == q.shape[1] == k.shape[1] > 1:
        return visible
    if ramps.start_of(positions) is not None:
        return visible
    starts = (positions == positions.min()).reshape(1, -1)
    documents = (starts if padding is None else starts & padding.all()).cumsum(1, dtype=torch.int32)
    return visible._replace(q_segments=documents, k_segments=documents)


def _with_padding_last(
    q: Tensor, k: Tensor, v: Tensor, padding: Tensor, window: Window
) -> tuple[Tensor, Tensor, Visibility]:
    """A window counts no padding, so the keys close their gaps."""
    queries, keys = q.shape[1], k.shape[1]
    order = (~padding).argsort(dim=1, stable=True)[:, :, None, None]
    k, v = (x.gather(1, order.expand_as(x)) for x in (k, v))
    counts = padding.cumsum(1, dtype=torch.int32)
    visible = flash_attention.in_rows(q, k, window, ends=counts[:, -1])
    if queries == keys or (window[1] == 0 and queries < keys):
        visible = visible._replace(diagonal=counts[:, -queries:] - 1)
    return k, v, visible
