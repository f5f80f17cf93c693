"""Autograd's part in undoing a step that has run out of memory."""

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lazytpu.diagnostics import callers
from lazytpu.errors import OutOfMemoryError
from lazytpu.execute import failed_steps
from lazytpu.ir.source import BACKWARD
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor, whole
from lazytpu.tape.step import Transaction
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state


def _in_reach(*kinds: type) -> list[Any]:
    """With those that are parts of a model, however deep."""
    found = callers.in_reach(torch.nn.Module, *kinds)
    models = [x for x in found if issubclass(type(x), torch.nn.Module) and "_modules" in vars(x)]
    seen: set[torch.nn.Module] = set()
    found += [part for model in models for _, part in model.named_modules(seen)]
    return [*{id(x): x for x in found if issubclass(type(x), kinds)}.values()]


def _leaves() -> list[torch.Tensor]:
    found: list[Any] = []
    for holder in _in_reach(torch.Tensor, torch.nn.Module, torch.optim.Optimizer):
        if isinstance(holder, torch.Tensor):
            found.append(holder)
        elif isinstance(holder, torch.nn.Module):
            found += vars(holder).get("_parameters", {}).values()
        else:
            found += [x for group in vars(holder).get("param_groups", ()) for x in group["params"]]
    with torch._C.DisableTorchFunction():
        return [x for x in found if _storage(x) and x.is_leaf and x.requires_grad]


def _storage(tensor: Any) -> Storage | None:
    if type(tensor).__name__ == "DTensor":
        tensor = tensor._local_tensor
    return tensor._ref[0] if issubclass(type(tensor), LazyTPUTensor) else None


def _parameters() -> list[Storage]:
    return [*filter(None, map(_storage, _leaves()))]


def summed(parameters: Iterable[Any]) -> list[tuple[Any, weakref.ref[Storage]]]:
    """Each parameter with its gradient's storage, if the tape adds to the first's old sum."""
    found: list[tuple[Any, weakref.ref[Storage]]] = []
    with torch._C.DisableTorchFunctionSubclass():
        for parameter in parameters:
            if type(gradient := parameter.grad) is LazyTPUTensor:
                if gradient._ref[0].input is None and not found:
                    break
                found.append((parameter, weakref.ref(gradient._ref[0])))
    return found


def _restore_sums(before: Any) -> None:
    """The tape still has the buffers of gradients that it added to, and that have since died."""
    tape = state.tape
    added_to = {x for node in tape.nodes() if node.phase is BACKWARD for x in node.operands}
    values = {id(owner): value for value, owner in tape.owners.items() if value in added_to}
    for parameter, owner in getattr(before, "gradients", ()):
        if parameter.grad is None and (value := values.get(id(owner))) is not None:
            layout = tape.entries[value][0].results[0]
            if layout.type == (parameter.shape, parameter.dtype):
                parameter.grad = whole(owner() or Storage(layout, tape.inputs[value]))


def _is_lost(tensor: Any) -> bool:
    return (storage := _storage(tensor)) is not None and type(storage.buffer) is OutOfMemoryError


def _reset_scaler(scaler: Any) -> None:
    """If it believed that it had unscaled this step's gradients, it would skip the next one's."""
    if scaler._enabled and scaler._device == DEVICE_TYPE:
        scaler._per_optimizer_states.clear()


def reset_metric(metric: Any) -> None:
    """One that has replaced its sum with a result of the step could never be read again."""
    if any(map(_is_lost, pytree.tree_leaves([getattr(metric, x) for x in metric._defaults]))):
        metric.reset()
    metric._forward_cache = None if _is_lost(metric._forward_cache) else metric._forward_cache


#: By module and name, the classes whose objects keep something of a step, and how to mend one.
_repairs: dict[tuple[str, str], Callable[[Any], None]] = {
    ("torch.amp", "GradScaler"): _reset_scaler,
    ("torchmetrics", "Metric"): reset_metric,
}


def add_repair(module: str, name: str, repair: Callable[[Any], None]) -> None:
    _repairs[module, name] = repair


def _reset(undone: Sequence[Transaction]) -> None:
    for transaction in undone:
        _restore_sums(transaction.before)
    for leaf in _leaves():
        if _is_lost(leaf.grad):
            leaf.grad = None
    for (module, name), repair in _repairs.items():
        for found in _in_reach(getattr(sys.modules[module], name)) if module in sys.modules else ():
            repair(found)


failed_steps.use(failed_steps.Autograd(_parameters, _reset))
