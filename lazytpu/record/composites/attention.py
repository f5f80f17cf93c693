"""Records the op that all attention shares, and sends `scaled_dot_product_attention` to it."""

import copy
import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lazytpu import settings
from lazytpu.ir.attention import CAUSAL, EVERYTHING, Window
from lazytpu.lowering.private_ops import (
    is_long,
    tiled_attention,
    tiled_attention_backward,
    tiled_attention_with_dropout,
)
from lazytpu.record import rng
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.tape.storage import Storage
from lazytpu.untraced import untraced

#: A window of this size hides nothing, and positions stay within int32.
_WIDEST = 2**30


class Visibility(NamedTuple):
    """Which keys each query sees: those that all of these allow."""

    mask: Tensor | None = None
    """Added to the scores, or false where they are hidden. Any of its four sizes may be 1."""
    q_segments: Tensor | None = None
    """int32, as (batch, position). A query sees the keys that have its number. Those that are
    to see none have -2, and keys that none is to see have -1."""
    k_segments: Tensor | None = None
    diagonal: Tensor | None = None
    """For each query, the key that its window is around. By default, that at its own position."""
    window: Window = EVERYTHING

    def as_bias(self, q: Tensor, k: Tensor) -> Tensor:
        """The whole matrix, to add to the scores."""
        rows, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        diagonal = rows[:, None] if self.diagonal is None else self.diagonal[:, None, :, None]
        bias, (before, after) = q.new_zeros(len(rows), len(keys)), self.window
        conditions = [] if before is None else [keys >= diagonal - before]
        conditions += [] if after is None else [keys <= diagonal + after]
        if self.q_segments is not None and self.k_segments is not None:
            conditions.append(self.q_segments[:, None, :, None] == self.k_segments[:, None, None])
        if self.mask is not None and self.mask.dtype == torch.bool:
            conditions.append(self.mask)
        elif self.mask is not None:
            bias = bias + self.mask
        for condition in conditions:
            bias = torch.where(condition, bias, -math.inf)
        return bias


@untraced
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Visibility,
    dropout: float = 0.0,
    scale: float | None = None,
    with_log_totals: bool = False,
) -> Any:
    """Tensors are (batch, head, position, feature), and the caller has checked their shapes.

    `with_log_totals` adds the logarithm of each softmax's denominator to the result.
    """
    options = options_of(q, visible, dropout, scale)
    return _Attend.apply(q, k, v, *visible[:4], options, with_log_totals)


def options_of(q: Tensor, visible: Visibility, dropout: float, scale: float | None) -> Any:
    """The op's arguments that come after its tensors."""
    window = [None if side is None or side >= _WIDEST else side for side in visible.window]
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    return float(dropout) or None, *window, scale, settings.attention()


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        *tensors, ctx.options, with_log_totals = args
        ctx.stream = copy.copy(rng.stream)
        op = tiled_attention_with_dropout if ctx.options[0] else tiled_attention
        out, top, total, seed = op(*tensors, *ctx.options)
        ctx.save_for_backward(*tensors, out, top, total, seed)
        ctx.set_materialize_grads(False)
        return (out, top + total.log()) if with_log_totals else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, total_grad: Tensor | None = None) -> Any:  # type: ignore[override]
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[:4]
        tensors, results = saved[:7], saved[7:]
        grad = torch.zeros_like(results[0]) if grad is None else grad
        if torch.is_grad_enabled():
            grads = _with_graph(ctx, tensors, grad, total_grad)
        else:
            options = *ctx.options, wanted[3]
            grads = tiled_attention_backward(grad, total_grad, results, *tensors, *options)
        return (*grads, *[None] * (9 - len(grads)))


def _with_graph(ctx: Any, tensors: Any, grad: Tensor, total_grad: Tensor | None) -> list[Any]:
    """Attention again, from the whole matrix, in ops that have second derivatives."""
    wanted, (dropout, before, after, scale, _) = ctx.needs_input_grad[:7], ctx.options
    inputs = [x.view_as(x) if learns else x for x, learns in zip(tensors, wanted, strict=True)]
    q, k, v, mask, q_segments, k_segments, diagonal = inputs
    bias = Visibility(mask, q_segments, k_segments, diagonal, (before, after)).as_bias(q, k)
    now = rng.stream.get_state()
    try:
        rng.stream.set_state(ctx.stream.get_state())
        out, _ = torch._scaled_dot_product_attention_math(
            q, k, v, bias, dropout or 0.0, scale=scale, enable_gqa=True
        )
    finally:
        rng.stream.set_state(now)
    outputs, seeds = [out], [grad]
    if total_grad is not None:
        keys = k.repeat_interleave(q.shape[1] // k.shape[1], 1).to(total_grad.dtype)
        outputs.append((q.to(keys.dtype) @ keys.mT * scale + bias).logsumexp(3))
        seeds.append(total_grad)
    learners = [x for x, learns in zip(inputs, wanted, strict=True) if learns]
    found = iter(torch.autograd.grad(outputs, learners, seeds, create_graph=True))
    return [next(found) if learns else None for learns in wanted]


class _Description(NamedTuple):
    visible: Visibility
    state: tuple[Any, ...]
    """The mask's layout, offset and version."""
    epoch: object
    value: int


_descriptions: weakref.WeakKeyDictionary[Storage, _Description] = weakref.WeakKeyDictionary()


def _state(mask: LazyTPUTensor) -> tuple[Any, ...]:
    """A tensor of inference mode has no version, so it can be trusted only on its own tape."""
    return *mask._ref[1:], mask._ref[0].epoch if mask.is_inference() else mask._version


@untraced
def describe(mask: Tensor, visible: Visibility) -> None:
    """Says what a matrix of bools amounts to. Attention then leaves it out, until it is written."""
    if isinstance(mask, LazyTPUTensor) and (storage := mask._ref[0]).epoch is not None:
        _descriptions[storage] = _Description(visible, _state(mask), storage.epoch, storage.value)


@untraced
def description_of(mask: Tensor | None) -> Visibility | None:
    if not isinstance(mask, LazyTPUTensor) or not (found := _descriptions.get(mask._ref[0])):
        return None
    storage = mask._ref[0]
    is_written = storage.history or (storage.epoch is found.epoch and storage.value != found.value)
    return None if is_written or found.state != _state(mask) else found.visible


def applies(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    grouped: bool,
    is_fused: bool,
) -> bool:
    """Whether a call of `scaled_dot_product_attention` gains by this op.

    `is_fused` says that PyTorch's fused op would take it. A call with bad arguments is left to
    PyTorch's kernel, which words the error.
    """
    if min(q.dim(), k.dim(), v.dim()) < 2:
        return False
    # PyTorch's plain kernel would widen halves, and no GPU kernel takes its form of a mask.
    is_special = not is_fused or (mask is not None and mask.dtype == torch.bool)
    gains = is_long(q.shape[-2], k.shape[-2]) or (q.dtype.itemsize == 2 and is_special)
    if not (gains or description_of(mask)):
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
        and not is_transformed()
    )


def is_transformed() -> bool:
    """Whether `torch.func` or a forward-mode derivative is at work, which the op cannot serve."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _heads(x: Tensor) -> int:
    return x.shape[-3] if x.dim() > 2 else 1


def _batch(*tensors: Tensor) -> tuple[int, ...]:
    return torch.broadcast_shapes(*(x.shape[:-3] for x in tensors))


def scaled_dot_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    batch, rank = _batch(q, k, v), max(q.dim(), k.dim(), v.dim())

    def four_d(x: Tensor, batch: tuple[int, ...] = batch) -> Tensor:
        inner = _heads(x), *x.shape[-2:]
        if x.shape == (*batch, *inner) and len(batch) == 1:
            return x
        return x.expand(*batch, *inner).reshape(-1, *inner)

    visible = Visibility(window=CAUSAL if causal else EVERYTHING)
    if mask is not None:
        is_whole = rank == 4 and mask.shape[-2:] == (q.shape[-2], k.shape[-2])
        if is_whole and (described := description_of(mask)):
            visible = described
        else:
            if not mask.requires_grad:  # what was only expanded need not be written out
                mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
            leading = mask.shape[:-3]
            visible = Visibility(four_d(mask, leading if math.prod(leading) == 1 else batch))
    out = attend(four_d(q), four_d(k), four_d(v), visible, dropout, scale)
    return out if rank == 4 else out.reshape((*batch, *out.shape[1:])[-rank:])
