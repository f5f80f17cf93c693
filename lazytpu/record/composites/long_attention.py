"""`scaled_dot_product_attention` over long sequences, in all its forms, as one op in tiles."""

import copy
import math
from typing import Any

import torch
from torch.autograd import forward_ad

from lazytpu import settings
from lazytpu.execute import barrier
from lazytpu.lowering.private_ops import is_long, tiled_attention, tiled_attention_backward
from lazytpu.record import rng
from lazytpu.record.tensor import PLAIN_CLASSES

_PALLAS_BLOCK = 128


def applies(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    causal: bool,
    grouped: bool,
) -> bool:
    """A call with bad arguments is left to PyTorch's kernel, which words the error."""
    if min(q.dim(), k.dim(), v.dim()) < 2 or not is_long(q.shape[-2], k.shape[-2]):
        return False
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point() and q.dtype.itemsize > 1):
        return False
    if not (q.numel() and k.numel() and v.numel() and 0 <= dropout <= 1):
        return False
    if (q.shape[-1], k.shape[-2], _heads(k)) != (k.shape[-1], v.shape[-2], _heads(v)):
        return False
    if _heads(q) % _heads(k) if grouped else _heads(k) not in (1, _heads(q)):
        return False
    try:
        batch = _batch(q, k, v)
        if mask is not None:
            scores = (*batch, _heads(q), q.shape[-2], k.shape[-2])[-max(q.dim(), k.dim()) :]
            if causal or mask.dim() < 2 or torch.broadcast_shapes(mask.shape, scores) != scores:
                return False
    except RuntimeError:
        return False
    return (
        (mask is None or mask.dtype in (torch.bool, torch.float32, q.dtype))
        and (torch._C._get_flash_sdp_enabled() or torch._C._get_mem_efficient_sdp_enabled())
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def _heads(x: torch.Tensor) -> int:
    return x.shape[-3] if x.dim() > 2 else 1


def _batch(*tensors: torch.Tensor) -> tuple[int, ...]:
    return torch.broadcast_shapes(*(x.shape[:-3] for x in tensors))


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> torch.Tensor:
    batch, rank = _batch(q, k, v), max(q.dim(), k.dim(), v.dim())

    def four_d(x: torch.Tensor, batch: tuple[int, ...] = batch) -> torch.Tensor:
        inner = _heads(x), *x.shape[-2:]
        if x.shape == (*batch, *inner) and len(batch) == 1:
            return x
        return x.expand(*batch, *inner).reshape(-1, *inner)

    if mask is not None:
        if not mask.requires_grad:  # what was only expanded need not be written out
            mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
        mask = four_d(mask, mask.shape[:-3] if math.prod(mask.shape[:-3]) == 1 else batch)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    q, k, v = map(four_d, (q, k, v))
    if (
        settings.wants_pallas_attention()
        and mask is None
        and not dropout
        and _suits_pallas(q, k, v)
    ):
        from lazytpu.record.composites.jax_calls import call_jax  # it imports JAX
        from lazytpu.runtime import jax_functions

        out = call_jax(jax_functions.flash_attention, q, k, v, causal, repr(scale))
        out = torch.empty_like(q).copy_(out)
    else:
        out = _InTiles.apply(q, k, v, mask, dropout or None, causal, scale)
    return out if rank == 4 else out.reshape((*batch, *out.shape[1:])[-rank:])


def _suits_pallas(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    """XLA cannot split a kernel over a mesh."""
    (queries, width), keys = q.shape[2:], k.shape[2]
    return (
        type(q) in PLAIN_CLASSES
        and q.dtype in (torch.float32, torch.bfloat16)
        and queries % _PALLAS_BLOCK == keys % _PALLAS_BLOCK == 0
        and width == v.shape[3]
        and (width < _PALLAS_BLOCK or width % _PALLAS_BLOCK == 0)
        and not barrier.executor.shards
    )


class _InTiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> torch.Tensor:
        ctx.options, ctx.stream = args[4:], copy.copy(rng.stream)
        out, *saved = tiled_attention(*args)
        ctx.save_for_backward(*args[:4], out, *saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[:4]
        if torch.is_grad_enabled():
            inputs = [x.view_as(x) if is_wanted else x for x, is_wanted in zip(saved, wanted)]  # noqa: B905
            out = _from_whole_matrix(ctx.stream, inputs, *ctx.options)
            learners = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
            found = iter(torch.autograd.grad(out, learners, grad, create_graph=True))
            grads = [next(found) if is_wanted else None for is_wanted in wanted]
        else:
            grads = tiled_attention_backward(grad, *saved, *ctx.options, wanted[3])
        return (*grads, *[None] * (7 - len(grads)))


def _from_whole_matrix(
    stream: rng.Stream, inputs: list[Any], dropout: float | None, causal: bool, scale: float
) -> torch.Tensor:
    """Attention again, in ops that have second derivatives. `stream` repeats the dropout."""
    q, k, v, mask = inputs
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -math.inf)
    now = rng.stream.get_state()
    try:
        rng.stream.set_state(stream.get_state())
        return torch._scaled_dot_product_attention_math(
            q, k, v, mask, dropout or 0.0, causal, scale=scale, enable_gqa=True
        )[0]
    finally:
        rng.stream.set_state(now)
