"""A step of Adam as one op. PyTorch's foreach path takes eight, and a temporary per parameter."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from lazytpu.lowering.private_ops import define
from lazytpu.lowering.registry import aten
from lazytpu.record.composites import foreach
from lazytpu.record.dispatch import call, entry_for
from lazytpu.record.dispatch_table import handler

Tensors = Sequence[torch.Tensor]


def _update(
    call: foreach.Call,
    params: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    grads: Tensors,
    *,
    maximize: bool,
    **numbers: Any,
) -> None:
    """The ops of eager CPU's Adam, so that each result is rounded where it is there."""
    for i, (param, mean, square, grad) in enumerate(
        zip(params, means, squares, grads, strict=True)
    ):
        if maximize:
            grad = call(aten.neg.default, grad)
        if numbers["shrink"] is not None:
            call(aten.mul_.Tensor, param, numbers["shrink"])
        if numbers["decay"] is not None:
            grad = call(aten.add.Tensor, grad, param, alpha=numbers["decay"])
        call(aten.lerp_.Scalar, mean, grad, numbers["mean_gain"])
        call(aten.mul_.Tensor, square, numbers["beta2"])
        call(aten.addcmul_.default, square, grad, grad, value=numbers["square_gain"])
        if peaks:
            square = call(aten.clamp_min_.Tensor, peaks[i], square)
        spread = call(aten.div.Tensor, call(aten.sqrt.default, square), numbers["correction"])
        spread = call(aten.add.Tensor, spread, numbers["eps"])
        call(aten.addcdiv_.default, param, mean, spread, value=numbers["step_size"])


@define(
    "_foreach_adam_(Tensor(a!)[] params, Tensor(b!)[] means, Tensor(c!)[] squares, "
    "Tensor(d!)[] peaks, Tensor[] grads, *, float step_size, float mean_gain, float beta2, "
    "float square_gain, float correction, float eps, float? shrink, float? decay, bool maximize) "
    "-> ()"
)
def adam_step(*lists: Tensors, **settings: Any) -> None:
    _update(operator.call, *lists, **settings)


@handler(adam_step)
def _record(*lists: Tensors, **settings: Any) -> None:
    written = [tensor for tensors in lists[:4] for tensor in tensors]
    foreach.record_loop(_recorded_update, entry_for(adam_step), lists, settings, written)


def _recorded_update(lists: Any, settings: Any) -> None:
    _update(call, *lists, **settings)
