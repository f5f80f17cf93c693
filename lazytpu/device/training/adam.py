"""Sends the usual step of `Adam` and `AdamW` to the one op that does all of it."""

from typing import Any

import torch

from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
from lazytpu.record.dispatch import call
from lazytpu.record.handlers.adam import Tensors, adam_step
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.record.transactions.step_counts import count_step

_UNUSUAL = ("fused", "capturable", "differentiable", "has_complex")


def _adam(stock: Any, *lists: Any, **options: Any) -> None:
    if torch.compiler.is_compiling() or not _is_usual(lists, options):
        return stock(*lists, **options)
    if (
        count := count_step(lists[5])
    ) is None:  # some have missed steps, and have other corrections
        return stock(*lists, **options)
    return _step(count, *lists[:5], **options)


def _is_usual(lists: tuple[Any, ...], options: dict[str, Any]) -> bool:
    if len(lists) != 6 or not lists[0] or any({*map(type, x)} - {LazyTPUTensor} for x in lists[:5]):
        return False
    numbers = [options.get(name) for name in ("lr", "beta1", "beta2", "eps", "weight_decay")]
    return (
        options.get("foreach") is not False
        and not any(options.get(name) for name in _UNUSUAL)
        and options.get("grad_scale") is options.get("found_inf") is None
        and all(isinstance(number, int | float) for number in numbers)
        and {*map(type, lists[5])} == {torch.Tensor}
        and not (torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack())
    )


def _step(
    count: float,
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    *,
    amsgrad: bool,
    maximize: bool,
    decoupled_weight_decay: bool = False,
    **options: Any,
) -> None:
    lr, beta1, beta2, eps, decay = (
        float(options[name]) for name in ("lr", "beta1", "beta2", "eps", "weight_decay")
    )
    call(
        adam_step,
        params,
        means,
        squares,
        peaks if amsgrad else [],
        grads,
        step_size=-(lr / (1 - beta1**count)),
        mean_gain=1 - beta1,
        beta2=beta2,
        square_gain=1 - beta2,
        correction=(1 - beta2**count) ** 0.5,
        eps=eps,
        shrink=1 - lr * decay if decay and decoupled_weight_decay else None,
        decay=decay if decay and not decoupled_weight_decay else None,
        maximize=bool(maximize),
    )


patch(
    When.FIRST_USE,
    "`torch.optim.adam.adam`",
    changes.wrap("torch.optim.adam:adam", _adam),
    why="The usual step of `Adam` and `AdamW` is then one op",
    test="lowering/ops/test_optimizers.py::test_a_step_of_adam_is_one_op",
)
