"""Keeps attention one op, forward and backward. PyTorch would split it into a dozen."""

import math
from typing import Any

import torch

from lazytpu.ir.attention import CAUSAL, EVERYTHING
from lazytpu.lowering.registry import aten
from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record.composites import attention, flash_attention
from lazytpu.record.dispatch_table import handler
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.untraced import untraced

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@untraced
def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    grouped = options.get("enable_gqa", False)
    is_fused = not dropout and _fits_one_op(q, k, v, mask, causal, grouped)
    if attention.applies(q, k, v, mask, dropout, causal, grouped, is_fused):
        out = attention.scaled_dot_product(q, k, v, mask, dropout, causal, options.get("scale"))
    elif is_fused:
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -math.inf)
        # The CPU kernel, which is tried on these layouts, counts on adjacent features.
        query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
        out = torch._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, causal, attn_mask=mask, scale=options.get("scale")
        )[0]
    else:
        func = aten.scaled_dot_product_attention.default
        return func._op_dk(_COMPOSITE, q, k, v, mask, dropout, causal, **options)
    # Otherwise eager CPU takes its plain kernel, whose result is contiguous.
    return (
        out if is_fused and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1 else out.contiguous()
    )


def _fits_one_op(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    grouped: bool,
) -> bool:
    """Whether eager CPU would take its fused kernel. A bad call is left to the composite."""
    if q.dim() != 4 or k.dim() != 4 or k.shape != v.shape or not (q.numel() and k.numel()):
        return False
    (batch, heads, queries, width), (k_batch, k_heads, keys, k_width) = q.shape, k.shape
    if (batch, width) != (k_batch, k_width) or (heads % k_heads if grouped else heads != k_heads):
        return False
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        return False
    if mask is not None:
        sizes = zip(reversed(mask.shape), (keys, queries, heads, batch), strict=False)
        if causal or mask.requires_grad or mask.dtype not in (torch.bool, q.dtype):
            return False
        if mask.dim() not in (2, 4) or any(size not in (1, full) for size, full in sizes):
            return False
    return torch._C._get_flash_sdp_enabled()


def _jagged(
    original: AnyFunc,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """For (batch, head, position, feature) or (batch, position, feature), jagged by position."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths
    from torch.nested._internal.sdpa import _validate_sdpa_input

    inputs = query, key, value
    if query.device.type != DEVICE_TYPE or not all(map(_is_jagged_by_position, inputs)):
        return original(*inputs, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    _validate_sdpa_input(*inputs, attn_mask)
    if query.dim() == 4 and query.shape[1] != key.shape[1] and not enable_gqa:
        raise RuntimeError("queries and keys have different numbers of heads, without enable_gqa")
    q, k, v = (x.values().transpose(0, 1) if x.dim() == 4 else x.values()[:, None] for x in inputs)
    if torch.is_autocast_enabled(DEVICE_TYPE) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(DEVICE_TYPE)) for x in (q, k, v))
    flash_attention.check_shapes(q, k, v, rank=3)
    bounds = q, k, query.offsets(), key.offsets(), CAUSAL if is_causal else EVERYTHING
    visible = flash_attention.packed(*bounds, query.lengths(), key.lengths(), from_start=True)
    k, v = (flash_attention.without_unseen(x, visible) for x in (k, v))
    out = flash_attention.attend(q[None], k[None], v[None], visible, dropout_p, scale)[0][0]
    out = nested_view_from_values_offsets_lengths(
        out.contiguous() if query.dim() == 4 else out[:, 0],
        query.offsets(),
        query.lengths(),
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    )
    return out.transpose(1, 2) if query.dim() == 4 else out


def _is_jagged_by_position(x: Any) -> bool:
    return x.layout == torch.jagged and x.dim() in (3, 4) and x._ragged_idx == x.dim() - 2


# Under `inference_mode` the autograd kernel is skipped.
handler(aten.scaled_dot_product_attention.default)(_attention)
patch(
    When.IMPORT,
    "An autograd kernel for the device: `scaled_dot_product_attention`",
    changes.kernels("AutogradPrivateUse1", {"scaled_dot_product_attention": _attention}),
    why="It stays one op, forward and backward",
    test="device/kernels/test_overrides.py::test_attention_is_one_op",
)
patch(
    When.FIRST_USE,
    changes.wrap("torch.nested._internal.ops:jagged_scaled_dot_product_attention", _jagged),
    why="Off CUDA it would read the lengths, and make strided nested tensors",
    test="record/test_jagged.py::test_attention_reads_nothing",
    waits_for_import=True,
)
