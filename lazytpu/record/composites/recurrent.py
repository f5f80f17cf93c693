"""Records each direction of each recurrent layer as one op, which is lowered to a loop.

PyTorch's composite kernels record every time step. They keep the calls that a loop cannot serve,
and the bad ones, for which they have the errors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from lazytpu.lowering.private_ops import recurrence, recurrence_backward
from lazytpu.lowering.registry import aten
from lazytpu.record import dispatch
from lazytpu.record.composites.packed import Packing, is_packed
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE, LazyTPUTensor
from lazytpu.untraced import untraced

Tensors = Sequence[torch.Tensor]

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Stack(NamedTuple):
    """The arguments that an op's padded and packed overloads share."""

    weights: Tensors
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool

    def by_direction(self) -> list[Tensors]:
        size = len(self.weights) // (self.layers * (1 + self.bidirectional))
        return [self.weights[at : at + size] for at in range(0, len(self.weights), size)]


def _can_loop(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Forward mode, transforms, dispatch modes and the debug mode need ops that they know."""
    return (
        all(x is None or isinstance(x, LazyTPUTensor) for x in tensors)
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and not dispatch.interceptor
    )


def _is_well_formed(cell: str, x: torch.Tensor, batch: int, state: Tensors, stack: _Stack) -> bool:
    if x.dtype not in _DTYPES or any(other.dtype != x.dtype for other in (*state, *stack.weights)):
        return False
    directions = 1 + stack.bidirectional
    leading = (stack.layers * directions, batch)
    if len(state) != 1 + (cell == "lstm") or any(part.shape[:-1] != leading for part in state):
        return False
    shown, size = state[0].shape[2], state[-1].shape[2]  # they differ if there is a projection
    gates, shapes = _GATES[cell] * size, list[tuple[int, ...]]()
    for layer in range(stack.layers):
        matrices = [(gates, shown * directions if layer else x.shape[-1]), (gates, shown)]
        biases, projection = [(gates,)] * 2 * stack.has_biases, [(shown, size)] * (shown != size)
        shapes += [*matrices, *biases, *projection] * directions
    return bool(shapes and len(x)) and shapes == [weight.shape for weight in stack.weights]


def _padded_layers(cell: str, x: torch.Tensor, hidden: Any, *rest: Any) -> Any:
    state, stack, batch_first = hidden if cell == "lstm" else [hidden], _Stack(*rest[:-1]), rest[-1]
    if not _can_loop([x, *state, *stack.weights]) or x.dim() != 3:
        return NotImplemented
    x = x.transpose(0, 1) if batch_first else x
    if not _is_well_formed(cell, x, x.shape[1], state, stack):
        return NotImplemented
    out, *last = _run(cell, x, None, state, stack)
    return out.transpose_(0, 1) if batch_first else out, *last


def _packed_layers(
    cell: str, data: torch.Tensor, batch_sizes: torch.Tensor, hidden: Any, *rest: Any
) -> Any:
    state, stack = hidden if cell == "lstm" else [hidden], _Stack(*rest)
    if not batch_sizes.is_cpu:
        raise RuntimeError(
            f"batch_sizes should always be on the CPU, but is on {batch_sizes.device}"
        )
    if not (
        _can_loop([data, *state, *stack.weights])
        and data.dim() == 2
        and is_packed(data, batch_sizes)
        and _is_well_formed(cell, data, int(batch_sizes[0]), state, stack)
    ):
        return NotImplemented
    packing = Packing(batch_sizes)
    x = packing.padded(data, packing.mask.shape)
    out, *last = _run(cell, x, packing.mask.to(DEVICE), state, stack)
    return packing.rows(out), *last


def _run(
    cell: str, x: torch.Tensor, mask: torch.Tensor | None, state: Tensors, stack: _Stack
) -> Tensors:
    """The last layer's output, and each part of the last state, stacked over the layers."""
    starts = zip(stack.by_direction(), *(part.unbind() for part in state), strict=True)
    lasts = []
    for layer in range(stack.layers):
        if layer and stack.train and stack.dropout:
            x = torch.dropout(x, stack.dropout, True)
        outs = []
        for reverse in (False, True)[: 1 + stack.bidirectional]:
            weights, *first = next(starts)
            options = (cell, stack.has_biases, reverse)
            out, *last = _Recurrence.apply(options, mask, x, *weights, *first)
            outs.append(out)
            lasts.append(last)
        x = torch.cat(outs, 2) if stack.bidirectional else outs[0]
    return [x, *map(torch.stack, zip(*lasts, strict=True))]


class _Recurrence(torch.autograd.Function):
    """Its inputs are the sequence, the weights and the parts of the state."""

    @staticmethod
    def forward(ctx: Any, options: Any, mask: Any, *inputs: torch.Tensor) -> Any:
        x, weights, state = _split(options[0], inputs)
        results, saved = recurrence(x, mask, weights, state, *options)
        ctx.options, ctx.count = options, len(inputs)
        ctx.save_for_backward(mask, *inputs, *saved)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        mask, *tensors = ctx.saved_tensors
        inputs, saved = tensors[: ctx.count], tensors[ctx.count :]
        if all(grad is None for grad in grads):
            return (None,) * (2 + ctx.count)
        if torch.is_grad_enabled() or not _can_loop(grads):
            return None, None, *_unrolled_gradients(grads, mask, inputs, *ctx.options)
        x, weights, _ = _split(ctx.options[0], inputs)
        return None, None, *recurrence_backward(grads, x, mask, weights, saved, *ctx.options)


def _split(cell: str, inputs: Tensors) -> tuple[torch.Tensor, Tensors, Tensors]:
    parts = 1 + (cell == "lstm")
    return inputs[0], inputs[1:-parts], inputs[-parts:]


def _unrolled_gradients(
    grads: Sequence[torch.Tensor | None], mask: torch.Tensor | None, inputs: Tensors, *options: Any
) -> list[torch.Tensor | None]:
    """Runs the layer again in ordinary ops, whose gradients have gradients and can be batched."""
    with torch.enable_grad(), torch.autocast(DEVICE_TYPE, enabled=False):
        # Aliases, because one input may be another, or be computed from it.
        inputs = [x.view_as(x) for x in inputs]
        results = _unrolled(mask, inputs, *options)
    used = [pair for pair in zip(results, grads, strict=True) if pair[1] is not None]
    outputs, seeds = zip(*(pair for pair in used if pair[0].requires_grad), strict=True)
    wanted, again = [x for x in inputs if x.requires_grad], torch.is_grad_enabled()
    found = iter(torch.autograd.grad(outputs, wanted, seeds, create_graph=again, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in inputs]


def _unrolled(
    mask: torch.Tensor | None, inputs: Tensors, cell: str, has_biases: bool, reverse: bool
) -> Tensors:
    x, weights, state = _split(cell, inputs)
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    layer = functools.partial(getattr(aten, cell).input._op_dk, composite)
    stack = _Stack(weights, has_biases, 1, 0.0, False, False)
    steps, state, outs = x.split(1), [part[None] for part in state], {}
    for time in sorted(range(len(x)), reverse=reverse):
        outs[time], *new = layer(steps[time], state if cell == "lstm" else state[0], *stack, False)
        if mask is not None:
            running = mask[time, :, None]
            outs[time] = outs[time].where(running, 0)
            new = [part.where(running, old) for part, old in zip(new, state, strict=True)]
        state = new
    return [torch.cat([outs[time] for time in sorted(outs)]), *(part[0] for part in state)]


#: Replacements for these ops' composite kernels. One that returns `NotImplemented` declines.
COMPOSITES: dict[Any, Callable[..., Any]] = {
    getattr(getattr(aten, cell), overload): functools.partial(kernel, cell)
    for cell in _GATES
    for overload, kernel in (("input", _padded_layers), ("data", _packed_layers))
}
