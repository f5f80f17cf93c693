"""Remembers every tensor, module and optimizer, to undo what a `preflight` block does to them."""

import copy
import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lazytpu.frontend import rng
from lazytpu.frontend.storage import Storage
from lazytpu.frontend.tensor import LazyTPUTensor

Undo = Callable[[], None]


class Snapshot:
    """Take it with no work pending. It copies no tensor data, but for optimizers' step counts."""

    def __init__(self) -> None:
        self.storages: set[Storage] = set()
        self._undo: list[Undo] = [functools.partial(rng.stream.set_state, rng.stream.get_state())]
        tensors = []
        # No registry of storages exists, because keeping one would slow every op.
        for found in gc.get_objects():
            kind = type(found)
            if kind is Storage:
                self.storages.add(found)
                self._undo.append(_storage(found))
            elif issubclass(kind, LazyTPUTensor | nn.Parameter):
                tensors.append(found)
            elif issubclass(kind, nn.Module):
                self._undo.append(_module(found))
            elif issubclass(kind, torch.optim.Optimizer):
                self._undo.append(_optimizer(found))
        self._undo += [_tensor(tensor) for tensor in tensors if _is_ordinary(tensor)]

    def restore(self) -> None:
        while self._undo:
            self._undo.pop(0)()
        self.storages.clear()


def _storage(storage: Storage) -> Undo:
    layout, buffer, mark = storage.layout, storage.buffer, getattr(storage, "mark", None)

    def undo() -> None:
        storage.layout, storage.mark = layout, mark
        storage.settle(buffer)

    return undo


def _is_ordinary(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, LazyTPUTensor):
        return hasattr(tensor, "_ref")
    return not nn.parameter.is_lazy(tensor) and tensor.is_cpu and tensor.layout == torch.strided


def _tensor(tensor: Any) -> Undo:
    """A CPU parameter may be moved to the device, and any leaf may get a gradient."""
    data, ref, version = tensor.data, getattr(tensor, "_ref", None), _version(tensor)
    was_leaf = tensor.is_leaf
    grad = tensor.grad if was_leaf else None
    undo_grad = _tensor(grad) if grad is not None and not isinstance(grad, LazyTPUTensor) else None

    def undo() -> None:
        if getattr(tensor, "_ref", None) != ref:
            if tensor.is_leaf:
                tensor.grad = None
            tensor.data = data
        if undo_grad:
            undo_grad()
        if was_leaf and tensor.is_leaf and tensor.grad is not grad:
            tensor.grad = grad
        if ref and _version(tensor) != version:  # a graph recorded outside may still need it
            torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))

    return undo


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _module(module: nn.Module) -> Undo:
    names = ("_parameters", "_buffers", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
    tables = [vars(module).get(name) for name in names]
    saved = [(table, dict(table)) for table in tables if isinstance(table, dict)]

    def undo() -> None:
        for table, entries in saved:
            table.clear()
            table.update(entries)

    return undo


def _optimizer(optimizer: torch.optim.Optimizer) -> Undo:
    def kept(value: Any) -> Any:
        is_count = isinstance(value, torch.Tensor) and value.is_cpu and value.dim() == 0
        return value.clone() if is_count else copy.copy(value) if type(value) is list else value

    state = vars(optimizer).get("state", {})
    saved = {
        key: {name: kept(value) for name, value in entry.items()} if type(entry) is dict else entry
        for key, entry in state.items()
    }
    groups = [(group, dict(group)) for group in vars(optimizer).get("param_groups", ())]

    def undo() -> None:
        state.clear()
        state.update(saved)
        for group, options in groups:
            group.update(options)

    return undo
