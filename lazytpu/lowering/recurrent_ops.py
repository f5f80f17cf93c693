"""Ops of our own for one direction of one recurrent layer.

Sequences are (time, batch, feature). Where the (time, batch) mask is false, the state is carried
over and the output is zero. `cell` is the name of the layer's aten op.
"""

import torch

from lazytpu.lowering.private_ops import define

Tensors = list[torch.Tensor]

_OPTIONS = "str cell, bool has_biases, bool reverse"


@define(
    f"recurrence(Tensor x, Tensor? mask, Tensor[] weights, Tensor[] state, {_OPTIONS})"
    " -> (Tensor[], Tensor[])",
    "Meta",
)
def recurrence(
    x: torch.Tensor,
    mask: torch.Tensor | None,
    weights: Tensors,
    state: Tensors,
    cell: str,
    has_biases: bool,
    reverse: bool,
) -> tuple[Tensors, Tensors]:
    """The output and the last state; and what is saved of each step.

    That is the old state, the workspace and, with a projection, what it was given.
    """
    sizes = [part.shape[1] for part in state]
    widths = [*sizes, sizes[-1] * (4 if cell in ("lstm", "gru") else 1)]
    widths += sizes[-1:] * (len(weights) % 2)
    out, *saved = (x.new_empty(*x.shape[:2], width) for width in (sizes[0], *widths))
    return [out, *(part.new_empty(part.shape) for part in state)], saved


@define(
    "recurrence_backward(Tensor?[] grads, Tensor x, Tensor? mask, Tensor[] weights, "
    f"Tensor[] saved, {_OPTIONS}) -> Tensor[]",
    "Meta",
)
def recurrence_backward(
    grads: list[torch.Tensor | None],
    x: torch.Tensor,
    mask: torch.Tensor | None,
    weights: Tensors,
    saved: Tensors,
    *options: object,
) -> Tensors:
    """From the gradients of the output and the last state, those of `x`, weights and state."""
    states = [part.shape[1:] for part in saved[: len(grads) - 1]]
    return [x.new_empty(shape) for shape in (x.shape, *(w.shape for w in weights), *states)]
