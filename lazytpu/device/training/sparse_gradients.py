"""Puts sparse gradients in the form that each of PyTorch's optimizers needs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, optim

from lazytpu.diagnostics import journal
from lazytpu.record.sparse import calls, entries


def _conversion(optimizer: optim.Optimizer, group: Any) -> Callable[[Tensor], Tensor] | None:
    """Those that would refuse a sparse gradient get it dense.

    Those that coalesce it get it coalesced. They would count the step first, and the host read may
    raise the error of a bad index, after which nothing would take that count back.
    """
    if isinstance(optimizer, optim.SGD | optim.Adagrad):
        if group.get("fused") or group.get("weight_decay"):
            return Tensor.to_dense
        return None if isinstance(optimizer, optim.SGD) else Tensor.coalesce
    if isinstance(optimizer, optim.SparseAdam):
        return Tensor.coalesce
    stock = next(x for x in type(optimizer).__mro__ if x.__module__.startswith("torch.optim."))
    return None if stock is optim.Optimizer else Tensor.to_dense


def _convert(optimizer: optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        if convert := _conversion(optimizer, group):
            for x in group["params"]:
                if entries.is_ours(x.grad) and x.grad.is_sparse and not entries.is_sparse(x):
                    x.grad = convert(x.grad)


def before_step(optimizer: optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    """It returns the step's arguments anew if they have a closure, which makes other gradients."""
    if not calls.have_been_made() and optimizer in journal.optimizers:
        return None  # after their first step, most programs need not look at each gradient
    _convert(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not (callable(closure) and any(_conversion(optimizer, x) for x in optimizer.param_groups)):
        return None

    def then_convert() -> Any:
        loss = closure()
        _convert(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], then_convert, *args[2:]), kwargs
    return args, kwargs | {"closure": then_convert}
