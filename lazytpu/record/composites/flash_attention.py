"""FlashAttention's conventions: packed documents, and windows that end with the last key.

Nothing is read. The documents' bounds are inputs of the program, so others are the same program.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazytpu.ir import dtypes
from lazytpu.ir.attention import EVERYTHING, Window
from lazytpu.record.composites import attention, flex_attention
from lazytpu.record.composites.attention import Visibility
from lazytpu.record.composites.score_mods import Mods
from lazytpu.record.tensor import PLAIN_CLASSES

_BAD_BOUNDS = "the bounds of packed sequences must not decrease, nor pass the number of tokens"


def window_of(sides: Sequence[int | None], is_causal: bool) -> Window:
    """A side that is negative has no limit."""
    before, after = (None if side is None or side < 0 else int(side) for side in sides)
    return before, 0 if is_causal else after


def check_shapes(q: Tensor, k: Tensor, v: Tensor, rank: int) -> None:
    """Tensors are (batch, position, head, feature), with no batch if they are packed."""
    if not q.dtype == k.dtype == v.dtype or not q.is_floating_point():
        raise RuntimeError(
            f"attention needs one float dtype, not {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if not (
        q.dim() == k.dim() == v.dim() == rank
        and k.shape[:-1] == v.shape[:-1]
        and (q.shape[:-3], q.shape[-1]) == (k.shape[:-3], k.shape[-1])
        and k.shape[-2]
        and q.shape[-2] % k.shape[-2] == 0
    ):
        form = "(batch, tokens, heads, features)" if rank == 4 else "(tokens, heads, features)"
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise RuntimeError(
            f"queries, keys and values must be {form}, and the keys' heads must divide the "
            f"queries', but their shapes are {shapes}"
        )


def positions(x: Tensor, dim: int = -3) -> Tensor:
    return torch.arange(x.shape[dim], dtype=torch.int32, device=x.device)


def in_rows(
    q: Tensor,
    k: Tensor,
    window: Window,
    ends: Tensor | None = None,
    starts: Tensor | None = None,
    has_distances: bool = False,
) -> Visibility:
    """For a batch whose rows have keys from `starts` to `ends`, by default all of them.

    `has_distances` says that the scores depend on how far a key is from the diagonal.
    """
    queries, keys = q.shape[1], k.shape[1]
    if queries == 1 and ends is None:
        window = window[0], None
    if ends is None:
        is_aligned = queries == keys or (window == EVERYTHING and not has_distances)
        diagonal = None if is_aligned else (positions(q) + (keys - queries))[None]
        return Visibility(diagonal=diagonal, window=window)
    ends, places = ends.to(torch.int32)[:, None], positions(k)
    is_seen = places < ends if starts is None else (places < ends) & (places >= starts[:, None])
    diagonal = positions(q) + (ends - queries)
    return Visibility(is_seen[:, None, None], diagonal=diagonal, window=window)


def documents_of(bounds: Tensor, places: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    """The document at each of `places`, or -1; and each document's start and end.

    A document lies between two `bounds`, or has only the first `sizes` of those tokens.
    """
    if bounds.dim() != 1 or len(bounds) < 2 or bounds.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(
            "the bounds of packed sequences must be a vector of at least two integers, not "
            f"{bounds.dtype} of shape {tuple(bounds.shape)}"
        )
    if sizes is not None and sizes.shape != (len(bounds) - 1,):
        raise RuntimeError(f"{len(bounds) - 1} sequences cannot have {tuple(sizes.shape)} lengths")
    bounds, tokens = bounds.to(places), len(places)
    starts, ends = bounds[:-1], bounds[1:]
    ends = ends if sizes is None else starts + sizes.to(places)
    torch._assert_async(((starts >= 0) & (starts <= ends) & (ends <= tokens)).all(), _BAD_BOUNDS)
    marks = places.new_zeros(tokens + 1).index_add(
        0, starts.clamp(0, tokens), torch.ones_like(starts)
    )
    found = (marks[:-1].cumsum(0, dtype=torch.int32) - 1).clamp(min=0)
    return found.where((places >= bounds[0]) & (places < ends[found]), -1), starts, ends


def packed(
    q: Tensor,
    k: Tensor,
    q_bounds: Tensor,
    k_bounds: Tensor,
    window: Window,
    q_sizes: Tensor | None = None,
    k_sizes: Tensor | None = None,
    from_start: bool = False,
) -> Visibility:
    """For one row of documents. `from_start` aligns their first tokens, in place of their last."""
    if q_bounds.shape != k_bounds.shape:
        raise RuntimeError(
            f"queries and keys must have as many sequences, but their bounds have the shapes "
            f"{tuple(q_bounds.shape)} and {tuple(k_bounds.shape)}"
        )
    is_self = q_bounds is k_bounds and q_sizes is k_sizes and q.shape[-3] == k.shape[-3]
    of_queries = documents_of(q_bounds, positions(q), q_sizes)
    of_keys = of_queries if is_self else documents_of(k_bounds, positions(k), k_sizes)
    found, diagonal = of_queries[0], None
    if not is_self:
        side = 1 if from_start else 2
        diagonal = (positions(q) + (of_keys[side] - of_queries[side])[found])[None]
    return Visibility(None, found.where(found >= 0, -2)[None], of_keys[0][None], diagonal, window)


def unpaged(cache: Tensor, table: Tensor) -> Tensor:
    """Each sequence's pages in a row. A page that it does not use may have any number."""
    return cache[table.to(cache.device).clamp(0, len(cache) - 1)].flatten(1, 2)


def packed_pages(k: Tensor, v: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Paged keys and values as packed ones, and their bounds."""
    k, v = unpaged(k, table), unpaged(v, table)
    return k.flatten(0, 1), v.flatten(0, 1), torch.arange(len(k) + 1, device=k.device) * k.shape[1]


def without_unseen(x: Tensor, visible: Visibility) -> Tensor:
    """Keys or values with zeros outside every sequence, where a buffer may hold NaN."""
    if visible.k_segments is not None:
        return x.where((visible.k_segments >= 0).view(*x.shape[:-2], 1, 1), 0)
    return x if visible.mask is None else x.where(visible.mask[:, 0, 0, :, None, None], 0)


def _changed(
    score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor, cap: float, *alibi: Tensor
) -> Tensor:
    score = (score / cap).tanh() * cap if cap else score
    if alibi:
        slopes, diagonal = alibi
        score = score - slopes[b, i, h] * (diagonal[b, i] - j).abs()
    return score


def _from_whole_matrix(
    q: Tensor, k: Tensor, v: Tensor, visible: Visibility, dropout: float, scale: float, extras: Any
) -> tuple[Tensor, Tensor | None]:
    """For tensors on the CPU, empty ones, and those of other subclasses."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT).to(dtypes.widened(q.dtype)) * scale
    b, h, i, j = (positions(scores, dim)[(..., *[None] * (3 - dim))] for dim in range(4))
    scores = _changed(scores, b, h, i, j, *extras) + visible.as_bias(q, k)
    weights = torch.dropout(torch._safe_softmax(scores, 3), dropout, train=True)
    is_hidden = (scores == -math.inf).all(3, keepdim=True)
    log_totals = (
        scores.masked_fill(is_hidden, 0).logsumexp(3).masked_fill(is_hidden[..., 0], -math.inf)
    )
    return weights.to(v.dtype) @ v, log_totals


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Visibility,
    dropout: float = 0.0,
    scale: float | None = None,
    softcap: float | None = None,
    slopes: Tensor | None = None,
    with_log_totals: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Tensors are (batch, position, head, feature), and ALiBi's slopes (batch, position, head).

    The logarithms of the totals are (batch, head, position).
    """
    if not 0 <= dropout <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {dropout}")
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scale = q.shape[3] ** -0.5 if scale is None else scale
    extras: list[Any] = [float(softcap or 0)]
    if slopes is not None:
        batch, heads, queries = q.shape[:3]
        diagonal = positions(q, 2) if visible.diagonal is None else visible.diagonal
        extras += [slopes.detach().expand(batch, queries, heads), diagonal.expand(batch, queries)]
    is_ours = all(type(x) in PLAIN_CLASSES and x.numel() for x in (q, k, v))
    if not is_ours or attention.is_transformed():
        out, log_totals = _from_whole_matrix(q, k, v, visible, dropout, scale, extras)
    elif softcap or slopes is not None:
        mods = Mods(_changed, extras)
        out, log_totals, _ = flex_attention.attend(q, k, v, mods, visible, dropout, scale)
    else:
        found = attention.attend(q, k, v, visible, dropout, scale, with_log_totals)
        out, log_totals = found if with_log_totals else (found, None)
    return out.transpose(1, 2), log_totals
