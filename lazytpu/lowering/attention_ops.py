"""Ops of our own for attention over long sequences. Tensors are (batch, head, position, feature).

A mask has four dimensions, and is added to the scores or is false where they are hidden.
"""

import torch

from lazytpu.ir import dtypes
from lazytpu.ir.sizes import lift
from lazytpu.lowering.private_ops import define

#: With this many queries and this many keys, attention goes tile by tile.
LONG = 512

_OPTIONS = "float? dropout, bool causal, float scale"


def is_long(queries: int, keys: int) -> bool:
    return lift(min, queries, keys) >= LONG


@define(
    f"tiled_attention(Tensor q, Tensor k, Tensor v, Tensor? mask, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    "Meta",
)
def tiled_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object
) -> tuple[torch.Tensor, ...]:
    """The output; each row's largest score and sum of weights; and the seed of the dropout."""
    rows = q.shape[:3]
    out = torch.empty_like(q) if q.shape[3] == v.shape[3] else q.new_empty(*rows, v.shape[3])
    top, total = (q.new_empty(rows, dtype=dtypes.widened(q.dtype)) for _ in range(2))
    return out, top, total, q.new_empty(3, dtype=torch.int32)


@define(
    "tiled_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor out, "
    f"Tensor top, Tensor total, Tensor seed, {_OPTIONS}, bool mask_learns) -> Tensor[]",
    "Meta",
)
def tiled_attention_backward(grad: torch.Tensor, *args: torch.Tensor) -> list[torch.Tensor]:
    """The gradients of `q`, `k` and `v`, and of a mask that learns."""
    return [torch.empty_like(x) for x in args[: 4 if args[-1] else 3]]
