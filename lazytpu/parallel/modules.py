"""One call to spread a whole module over a mesh."""

import math
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils import _pytree as pytree

from lazytpu.ir.sharding import Axes, Sharding
from lazytpu.parallel import marking
from lazytpu.parallel.batches import BatchAxis, batch_axes, by_rows
from lazytpu.parallel.mesh import Mesh, usable_axes
from lazytpu.record import transfers
from lazytpu.record.tensor import DEVICE, LazyTPUTensor, ref_of
from lazytpu.tape import listener, sharded
from lazytpu.tape.storage import Storage

M = TypeVar("M", bound=nn.Module)

#: Inputs that a module split, and not the user. A module on another mesh may split them again.
_split_unasked: weakref.WeakSet[Storage] = weakref.WeakSet()


def data_parallel(module: M, mesh: Mesh, axis: BatchAxis = None) -> M:
    """Gives each device all of the parameters, and its own rows of each batch.

    It acts in place, moves the module to the device, and returns it. Parameters that `shard` has
    split on this mesh stay so. `axis` is by default "data", or else the mesh's first.
    """
    return _spread(module, mesh, axis, lambda shape, current, names: current)


def fully_shard(module: M, mesh: Mesh, axis: BatchAxis = None) -> M:
    """As `data_parallel`, but parameters, gradients and optimizer state are split over `axis` too.

    Each parameter is split along its largest dimension that divides evenly, if it has one.
    """
    return _spread(module, mesh, axis, _split_further)


def _split_further(shape: tuple[int, ...], current: Sharding, names: tuple[str, ...]) -> Sharding:
    used = {axis for axes in current.spec for axis in axes}
    names = tuple(name for name in names if name not in used)
    ways, part = Sharding(current.mesh, (names,)).ways, current.part_shape(shape)
    candidates = [dim for dim, size in enumerate(part) if size % ways == 0]
    if not candidates:
        return current
    best = max(candidates, key=lambda dim: (not current.spec[dim], part[dim]))
    spec = [axes + names if dim == best else axes for dim, axes in enumerate(current.spec)]
    return marking.parse(shape, current.mesh, spec, yields=True)


def _spread(
    module: M,
    mesh: Mesh,
    axis: BatchAxis,
    choose: Callable[[tuple[int, ...], Sharding, tuple[str, ...]], Sharding],
) -> M:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    axes = usable_axes(mesh)
    names = batch_axes(axes, axis)
    for name, parameter in module.named_parameters():
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            raise ValueError(
                f"parameter {name!r} has no values. Build the model under "
                'torch.device("lazytpu"), and run lazy modules once, before sharding it.'
            )
    for parameter in module.parameters():
        shape, current = tuple(parameter.shape), marking.sharding_of(parameter)
        if current is None or current.mesh != axes:
            current = Sharding(axes, ((),) * len(shape))
        sharding = choose(shape, current, names)
        if not isinstance(parameter, LazyTPUTensor):  # no device ever holds the whole of it
            parameter.data = transfers.upload(parameter, None, sharding)
        marking.apply(parameter, sharding)  # type: ignore[arg-type]
    for buffer in module.buffers():
        current = marking.sharding_of(buffer)
        if current is not None and current.mesh != axes:
            marking.apply(buffer, Sharding(axes))  # type: ignore[arg-type]
    module.to(DEVICE)
    _split_inputs(module, axes, names)
    return module


def _split_inputs(module: nn.Module, mesh: Axes, names: tuple[str, ...]) -> None:
    hooks = module._forward_pre_hooks
    old = next((key for key, hook in hooks.items() if isinstance(hook, _InputSplitter)), None)
    if old is None:
        module.register_forward_pre_hook(_InputSplitter(mesh, names), with_kwargs=True)
    else:
        hooks[old] = _InputSplitter(mesh, names)


class _InputSplitter:
    """Splits the unmarked inputs of a module by rows, where they divide evenly."""

    def __init__(self, mesh: Axes, names: tuple[str, ...]) -> None:
        self.mesh, self.names = mesh, names
        self.ways = math.prod(dict(mesh)[name] for name in names)

    @listener.live(listener.Role.PLACE)
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for x in pytree.tree_leaves((args, kwargs)):
            if self._wants(x):
                marking.apply(x, by_rows(x.shape, self.mesh, self.names))
                _split_unasked.add(ref_of(x)[0])

    def _wants(self, x: Any) -> bool:
        if not isinstance(x, LazyTPUTensor) or isinstance(x, nn.Parameter) or not x.dim():
            return False
        storage, layout, _ = ref_of(x)
        mark = sharded.mark_of(storage)
        is_free = mark is None or (mark.mesh != self.mesh and storage in _split_unasked)
        return is_free and layout is storage.layout and len(x) % self.ways == 0
