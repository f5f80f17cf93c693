"""`shard`: says how a tensor is split, and makes its gradient follow."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch

from lazytpu.diagnostics import journal
from lazytpu.execute import barrier
from lazytpu.ir import primitives, source
from lazytpu.ir.sharding import Axes, Sharding, describe_mesh, split_alike
from lazytpu.parallel.mesh import Mesh, usable_axes
from lazytpu.record.control_flow import scanning
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor, ref_of
from lazytpu.tape import listener, sharded
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import covers, state
from lazytpu.untraced import untraced

T = TypeVar("T", bound=torch.Tensor)
UserSpec = Sequence[str | Sequence[str] | None]

_last_weight: weakref.ref[Storage] | None = None


@untraced
def shard(t: T, mesh: Mesh, spec: UserSpec) -> T:
    """Splits a tensor over a mesh, in place, and returns it. Its shape and values stay the same.

    `spec` has one entry for each dimension: the mesh axis that splits it, a tuple of axes, or
    `None`. The tensor keeps this sharding through in-place updates, and its gradient takes it too.
    """
    if not isinstance(t, LazyTPUTensor):
        kind = f"one on {t.device}" if isinstance(t, torch.Tensor) else type(t).__name__
        raise TypeError(f'shard() takes a tensor on the "{DEVICE_TYPE}" device, not {kind}')
    is_weight = isinstance(t, torch.nn.Parameter)
    apply(t, parse(t.shape, usable_axes(mesh), spec, is_weight))
    return t


def spec_of(t: torch.Tensor) -> tuple[str | tuple[str, ...] | None, ...]:
    """How a tensor is split, in the form that `shard` takes.

    Ask after a barrier: before one, it knows only what `shard` was told. It does not follow views.
    """
    sharding = sharding_of(t)
    spec = sharding.spec if sharding else ((),) * t.dim()
    return tuple(axes[0] if len(axes) == 1 else axes or None for axes in spec)


def sharding_of(t: torch.Tensor) -> Sharding | None:
    if not isinstance(t, LazyTPUTensor):
        return None
    layout, sharding = getattr(ref_of(t)[0], "mark", None) or (None, None)
    return sharding if layout is ref_of(t)[1] else None


def mesh_of_weights() -> Axes | None:
    """That of the parameter which was sharded last, while it lives."""
    mark = getattr(_last_weight and _last_weight(), "mark", None)
    return mark[1].mesh if mark else None


def parse(shape: Sequence[int], mesh: Axes, spec: UserSpec, yields: bool = False) -> Sharding:
    if isinstance(spec, str) or not isinstance(spec, Sequence):
        raise TypeError(
            f'a spec has an entry for each dimension, as in ("data", None), not {spec!r}'
        )
    if len(spec) != len(shape):
        raise ValueError(
            f"the spec {tuple(spec)} is of rank {len(spec)}, but the tensor has {len(shape)} "
            f"dimensions: its shape is {list(shape)}"
        )
    sizes, dims = dict(mesh), [axis_names(entry, mesh) for entry in spec]
    used = [axis for axes in dims for axis in axes]
    if len(set(used)) < len(used):
        raise ValueError(f"the spec {tuple(spec)} uses a mesh axis more than once")
    for dim, axes in enumerate(dims):
        ways = math.prod(sizes[axis] for axis in axes)
        if shape[dim] % ways:
            raise ValueError(
                f"dimension {dim} of a tensor of shape {list(shape)} does not divide evenly among "
                f"the {ways} devices of mesh axis {' and '.join(map(repr, axes))}"
            )
    kept = tuple(tuple(a for a in axes if sizes[a] > 1 and 0 not in shape) for axes in dims)
    return Sharding(mesh, kept, yields and any(kept))


def axis_names(entry: Any, mesh: Axes) -> tuple[str, ...]:
    names = () if entry is None else tuple(entry) if isinstance(entry, list | tuple) else (entry,)
    for name in names:
        if not isinstance(name, str) or name not in dict(mesh):
            raise ValueError(f"unknown axis {name!r}: the mesh is {describe_mesh(mesh)}")
    return names


@listener.live(listener.Role.PLACE)
def apply(t: LazyTPUTensor, sharding: Sharding) -> None:
    global _last_weight
    _place(t, sharding)
    if isinstance(t, torch.nn.Parameter):
        _last_weight = weakref.ref(ref_of(t)[0])
    if not t.is_leaf:
        t.register_hook(functools.partial(_sharded_clone, sharding))
    elif t.requires_grad or (isinstance(t, torch.nn.Parameter) and t.is_floating_point()):
        _watch_gradient(t)
        _place_gradient(t)


@listener.live(listener.Role.PLACE)
def _place(t: LazyTPUTensor, sharding: Sharding) -> None:
    """What is on one device, or on another mesh, moves now. The rest is left to the program."""
    with state.lock:
        storage, layout, _ = ref = ref_of(t)
        if state.tape.tracing:
            return
        barrier.use_meshes()
        barrier.executor.before_write(storage)
        mark = getattr(storage, "mark", None)
        if mark and mark[1].mesh != sharding.mesh and state.tape.is_pending(storage):
            barrier.flush(journal.BARRIER)
        if not state.tape.is_pending(storage):
            is_whole = layout is storage.layout
            _move_to_mesh(storage, sharding if is_whole else Sharding(sharding.mesh))
            if is_whole and _relabel(storage, sharding):
                return
        tape, state.source = state.tape, source.here()
        op = primitives.shard_op(layout.packed(), sharding)
        tape.write(ref, tape.append(op, [tape.read(ref)]))
        if covers(ref):
            sharded.mark(storage, sharding)


def _move_to_mesh(storage: Storage, sharding: Sharding) -> None:
    held = storage.buffer
    if isinstance(held, Exception):
        state.tape.contents(storage)  # raises
    if type(held) is not sharded.ShardedBuffer or held.sharding.mesh != sharding.mesh:
        storage.assign(barrier.executor.moved(held, storage.layout.shape, sharding))
        sharded.mark(storage, sharding)


def _relabel(storage: Storage, sharding: Sharding) -> bool:
    """Takes the sharding if no data need move for it."""
    held = storage.buffer
    if held.sharding != sharding:
        # Once the tape reads these parts, a second name for them could be donated under it.
        if not split_alike(held.sharding, sharding) or storage.epoch is state.tape.epoch:
            return False
        storage.assign(dataclasses.replace(held, sharding=sharding))
    sharded.mark(storage, sharding)
    return True


def _sharded_clone(sharding: Sharding, grad: torch.Tensor | None) -> torch.Tensor | None:
    if isinstance(grad, LazyTPUTensor):
        grad = grad.clone()
        _place(cast(LazyTPUTensor, grad), sharding)
    return grad


def _watch_gradient(leaf: torch.Tensor) -> None:
    hooks = leaf._post_accumulate_grad_hooks or {}
    if _place_gradient not in hooks.values() and not leaf.is_inference():
        frozen = not leaf.requires_grad  # it may be thawed later, and only then takes hooks
        leaf.requires_grad_().register_post_accumulate_grad_hook(_place_gradient)
        leaf.requires_grad_(not frozen)


def _place_gradient(leaf: torch.Tensor) -> None:
    if scanning.awaiting_backward and torch._C._current_graph_task_id() != -1:
        # `_place` is a live call of `jit`, and would cut its trace inside the ops of one loop.
        engine: Any = torch.autograd.Variable._execution_engine
        engine.queue_callback(functools.partial(_place_gradient_now, leaf))
    else:
        _place_gradient_now(leaf)


def _place_gradient_now(leaf: torch.Tensor) -> None:
    sharding = sharding_of(leaf)
    if sharding and isinstance(leaf.grad, LazyTPUTensor):
        _place(leaf.grad, sharding)
