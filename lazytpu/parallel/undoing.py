"""Undoes what a `preflight` block does to the tensors, modules and optimizers made outside it.

Each is noted just before the block first touches it. The executor looks after their storages.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
from lazytpu.record import rng
from lazytpu.record.arguments import tensors_in
from lazytpu.record.objects.gradients import graph_of
from lazytpu.record.tensor import LazyTPUTensor, ref_of
from lazytpu.record.transactions.optimizer_steps import HostState
from lazytpu.tape.storage import Ref, Storage

Undo = Callable[[Any], None]
"""It gets the object, so that noting one does not keep it alive."""

#: The methods through which a module's tensors and hooks are replaced.
_MODULE_WRITERS = ("_apply", "__setattr__", "register_buffer", "register_forward_pre_hook")
_MODULE_TABLES = ("_parameters", "_buffers", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")


@contextlib.contextmanager
def changes_to_outside(is_from_outside: Callable[[Storage], bool]) -> Iterator[None]:
    log = _Log(is_from_outside)
    with contextlib.ExitStack() as stack:
        stack.callback(rng.stream.set_state, rng.stream.get_state())
        stack.callback(log.undo)
        stack.enter_context(_NOTING.applied(log))
        stack.enter_context(log)
        yield


class _Log(TorchFunctionMode):
    def __init__(self, is_from_outside: Callable[[Storage], bool]) -> None:
        super().__init__()
        self._is_from_outside = is_from_outside
        self._undos: Any = WeakIdKeyDictionary()
        #: CPU memory that was allocated inside. Keeping it for an undo could double a model.
        self._new_memory: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.HigherOrderOperator):  # Dynamo must trace this call whole
            return func(*args, **(kwargs or {}))
        operands = tensors_in(args, *(kwargs or {}).values())
        for tensor in operands:
            self._note_tensor(tensor)
        if func in (torch.Tensor.backward, torch.autograd.backward):
            # A graph that was recorded outside reaches leaves that the block has not touched.
            for node in graph_of(root.grad_fn for root in operands):
                if hasattr(node, "variable"):
                    self._note_tensor(node.variable)
        result = func(*args, **(kwargs or {}))
        if not operands and type(result) is torch.Tensor and _is_on_host(result):
            self._new_memory.add(result.untyped_storage())
        return result

    def _note_tensor(self, tensor: Any) -> None:
        if tensor in self._undos:
            return
        is_weight = tensor.requires_grad or isinstance(tensor, nn.Parameter)
        if isinstance(tensor, LazyTPUTensor):
            is_old = tensor.is_leaf and self._is_from_outside(ref_of(tensor)[0])
            self._undos[tensor] = _leaf(tensor) if is_old else None
        elif _is_on_host(tensor) and tensor.is_leaf and is_weight:
            is_new = tensor.untyped_storage() in self._new_memory
            self._undos[tensor] = None if is_new else _leaf(tensor)

    def note_module(
        self, method: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if module not in self._undos:
            # A module that is being made has no tensors yet, and no children.
            tables = [vars(module).get(name) for name in ("_parameters", "_buffers", "_modules")]
            self._undos[module] = _module(module) if any(tables) else None
        return method(module, *args, **kwargs)

    def note_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer not in self._undos:
            self._undos[optimizer] = _optimizer(optimizer)

    def undo(self) -> None:
        for changed, undo in list(self._undos.items()):
            if undo is not None:
                undo(changed)


def _is_on_host(tensor: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.is_cpu and tensor.layout == torch.strided


def _leaf(tensor: Any) -> Undo:
    """The block may give it a gradient or other data, or move it and its gradient to the device."""
    grad, version = tensor.grad, None if tensor.is_inference() else tensor._version
    data, grad_data = tensor.data, None if grad is None else grad.data

    def undo(tensor: Any) -> None:
        if tensor.is_leaf:
            tensor.grad = None
            for now, old in ((tensor, data), (grad, grad_data)):
                if now is not None and _window(now) != _window(old):
                    now.data = old
            tensor.grad = grad
        if version is not None and not data.is_cpu:  # a graph from outside may still need it
            torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))

    return undo


def _window(tensor: Any) -> Ref | None:
    return ref_of(tensor) if isinstance(tensor, LazyTPUTensor) else None


def _module(module: nn.Module) -> Undo:
    saved = {name: dict(vars(module)[name]) for name in _MODULE_TABLES}

    def undo(module: nn.Module) -> None:
        for name, entries in saved.items():
            vars(module)[name].clear()
            vars(module)[name].update(entries)

    return undo


def _optimizer(optimizer: torch.optim.Optimizer) -> Undo:
    before, groups = HostState(optimizer), [dict(group) for group in optimizer.param_groups]

    def undo(optimizer: torch.optim.Optimizer) -> None:
        before.restore()
        for group, options in zip(optimizer.param_groups, groups, strict=False):
            group.update(options)

    return undo


_NOTING = patch(
    When.PREFLIGHT,
    "The methods that replace a module's tensors and hooks, and a hook before optimizer steps",
    *(changes.wrap(f"torch.nn:Module.{name}", _Log.note_module) for name in _MODULE_WRITERS),
    changes.hook("torch.optim.optimizer:register_optimizer_step_pre_hook", _Log.note_optimizer),
    why="What the block does to modules and optimizers from outside is then undone",
    test="parallel/test_preflight.py::test_what_was_made_outside_is_unharmed",
)
