"""Keeps attention one op, forward and backward. PyTorch would split it into a dozen."""

import math
from typing import Any

import torch

from lazytpu.lowering.registry import aten
from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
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
    if dropout or not _fits_one_op(q, k, v, mask, causal, options.get("enable_gqa", False)):
        func = aten.scaled_dot_product_attention.default
        return func._op_dk(_COMPOSITE, q, k, v, mask, dropout, causal, **options)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -math.inf)
    out = torch._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, 0.0, causal, attn_mask=mask, scale=options.get("scale")
    )[0]
    # For other strides eager CPU takes its plain kernel, whose result is contiguous.
    return out if q.stride(-1) == k.stride(-1) == v.stride(-1) == 1 else out.contiguous()


def _fits_one_op(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    grouped: bool,
) -> bool:
    """The cases in which eager CPU takes its fused kernel too. Errors are left to the others."""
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


patch(
    When.IMPORT,
    "An autograd kernel for the device: `scaled_dot_product_attention`",
    changes.kernels("AutogradPrivateUse1", {"scaled_dot_product_attention": _attention}),
    why="It stays one op, forward and backward",
    test="device/test_patched_torch.py::test_attention_is_one_op",
)
