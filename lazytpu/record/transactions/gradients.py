"""Autograd's part in undoing a step that has run out of memory."""

import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lazytpu.diagnostics.printing import phase_of
from lazytpu.errors import OutOfMemoryError
from lazytpu.execute import failed_steps
from lazytpu.ir import source
from lazytpu.ir.source import BACKWARD
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor, whole
from lazytpu.tape.step import Transaction
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state


def _all(kind: type) -> Iterator[Any]:
    """Nothing lists them, and a walk over all objects costs a step that fits nothing."""
    return (x for x in gc.get_objects() if issubclass(type(x), kind))


def _leaves() -> list[torch.Tensor]:
    """`gc.freeze` hides objects, so the modules that have run are asked too."""
    modules = [*source.running_modules.values()]
    found: list[Any] = [x for module in modules for x in module._parameters.values()]
    found += _all(torch.Tensor)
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
    added_to = {x for node in tape.nodes() if phase_of(node) is BACKWARD for x in node.operands}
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


def _reset_metric(metric: Any) -> None:
    """One that has replaced its sum with a result of the step could never be read again."""
    if any(map(_is_lost, pytree.tree_leaves([getattr(metric, x) for x in metric._defaults]))):
        metric.reset()
    metric._forward_cache = None if _is_lost(metric._forward_cache) else metric._forward_cache


#: By module and name, the classes whose objects keep something of a step, and how to mend one.
repairs: dict[tuple[str, str], Callable[[Any], None]] = {
    ("torch.amp", "GradScaler"): _reset_scaler,
    ("torchmetrics", "Metric"): _reset_metric,
}


def _reset(undone: Sequence[Transaction]) -> None:
    for transaction in undone:
        _restore_sums(transaction.before)
    for leaf in _leaves():
        if _is_lost(leaf.grad):
            leaf.grad = None
    for (module, name), repair in repairs.items():
        for found in _all(getattr(sys.modules[module], name)) if module in sys.modules else ():
            repair(found)


failed_steps.autograd = failed_steps.Autograd(_parameters, _reset)
