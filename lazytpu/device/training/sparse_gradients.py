"""Gives dense gradients to those of PyTorch's optimizers that would refuse sparse ones."""

from typing import Any

from torch import optim

from lazytpu.diagnostics import journal
from lazytpu.record.sparse import calls, entries


def _refuses(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    if isinstance(optimizer, optim.SGD | optim.Adagrad):
        return bool(group.get("fused") or group["weight_decay"])
    stock = next(x for x in type(optimizer).__mro__ if x.__module__.startswith("torch.optim."))
    return stock not in (optim.Optimizer, optim.SparseAdam)


def _densify(optimizer: optim.Optimizer) -> None:
    for group in (group for group in optimizer.param_groups if _refuses(optimizer, group)):
        for x in group["params"]:
            if entries.is_ours(x.grad) and not entries.is_sparse(x):
                x.grad = x.grad.to_dense()


def before_step(optimizer: optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    """It returns the step's arguments anew if they have a closure, which makes other gradients."""
    if not calls.have_been_made() and optimizer in journal.optimizers:
        return None  # after their first step, most programs need not look at each gradient
    _densify(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or not any(_refuses(optimizer, x) for x in optimizer.param_groups):
        return None

    def then_densify() -> Any:
        loss = closure()
        _densify(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], then_densify, *args[2:]), kwargs
    return args, kwargs | {"closure": then_densify}
