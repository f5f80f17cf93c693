"""`flash_attn.layers.rotary`: the function that turns queries and keys by their positions."""

import torch
from torch import Tensor

from lazytpu.record.composites import flash_attention

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`cos` and `sin` have a row for each position, and a column for each pair of features."""
    places, offsets = flash_attention.positions(x), seqlen_offsets
    if cu_seqlens is not None:
        documents, starts, _ = flash_attention.documents_of(cu_seqlens, places)
        places = (places - starts[documents]).masked_fill(documents < 0, 0)
        offsets = offsets[documents] if isinstance(offsets, Tensor) else offsets
    elif isinstance(offsets, Tensor):
        offsets = offsets[:, None]
    cos, sin = (table[places + offsets].unsqueeze(-2).float() for table in (cos, sin))
    width, dim = 2 * cos.shape[-1], -1 if interleaved else -2
    first, second = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(dim)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], dim)
    out = torch.cat([turned.flatten(-2).to(x.dtype), x[..., width:]], -1)
    return x.copy_(out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb
