"""Places the live calls of PyTorch: ops on CPU tensors, and copies to and from the device.

One that depends on nothing from the device moves into the prologue, unless it would pass a call
that uses the same memory.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from lazytpu.record.tensor import LazyTPUTensor, ref_of
from lazytpu.replay.guards import kinds
from lazytpu.replay.observing.live_calls import LiveCall, leaves_of
from lazytpu.replay.observing.part import Part
from lazytpu.replay.observing.variables import After, Tracked
from lazytpu.replay.plans.code import Code, Statement, as_tuple, call
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape.listener import Role
from lazytpu.tape.tape import state

#: The shapes of their results depend on values.
_SELECTING = (
    *("__getitem__", "argwhere", "bincount", "masked_select", "nonzero", "repeat_interleave"),
    *("unique", "_unique", "where", "_pack", "arange", "range"),
)
#: A write on the host to more than this cannot be undone.
_MOST_UNDONE_BYTES = 2**16
_GENERATOR = "the CPU's generator"


class HostCalls(Part):
    def __init__(self) -> None:
        #: The host memory that calls outside the prologue have written, and that they have read.
        self._written: set[Hashable] = set()
        self._read: set[Hashable] = set()
        #: Whether such a call may have written any of the host's memory.
        self._is_all_late = False
        #: The ids of the tensors that a snapshot of their optimizer has saved.
        self._in_snapshots: set[int] = set()
        #: The CPU's generator, as the last live call left it.
        self._random_state = torch.get_rng_state()

    def begin(self, start: Callable[[], LiveCall], name: str, hosts: list[Any]) -> After:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in hosts):
            raise NotReplayableError("it computes gradients on the CPU")
        self.check()
        before, live = [(x, _state_of(x)) for x in hosts], start()
        return live.after(functools.partial(self.finish, live, name, before))

    def finish(self, live: LiveCall, name: str, before: list[Any], result: Any) -> Any:
        """`before` has each argument on the host, with its state before the call."""
        recorder, statement = self.recorder, live.statement
        if live.role is Role.UPLOAD and len(state.tape.entries) != live.tape_length:
            raise NotReplayableError(f"it mixes the CPU and the device in `{name}`")
        changed = [(x, old) for x, old in before if _is_written(x, old, name)]
        made = [x for x in leaves_of(result) if isinstance(x, torch.Tensor)]
        read, written = {_memory(x) for x, _ in before}, {_memory(x) for x, _ in changed}
        given_memory = set(map(_memory, self.guards.on_host if changed else ()))
        given = [(x, old) for x, old in changed if _memory(x) in given_memory]
        commits = any(x.nbytes > _MOST_UNDONE_BYTES or y[1:] != _state_of(x)[1:] for x, y in given)
        if name == "copy_" and isinstance(result, LazyTPUTensor):
            commits |= id(weakref.ref(ref_of(result)[0])) in self.guards.storages
        saved = [self.registry.code_for(x) for x, _ in given if id(x) not in self._in_snapshots]
        if draws := self._pass_over():
            read, written = read | {_GENERATOR}, written | {_GENERATOR}
        is_late = self._is_late(read) or not written.isdisjoint(self._read)
        is_late |= any(type(x) is Tracked and x.is_late for x in live.leaves)
        is_late |= any(isinstance(x, torch.Generator) for x in live.leaves)
        is_on_host = live.role is Role.UPLOAD and all(map(kinds.is_host_tensor, made))
        is_in_order = is_late or commits or not is_on_host
        if draws or (saved and not is_in_order):
            statement.undo = call(_restoring, as_tuple(() if is_in_order else saved), draws)
        if is_in_order:
            self._read |= read
            self._written |= written | (set(map(_memory, made)) - read)
        is_late |= live.role is Role.READ
        statement.may_differ = is_late and name.startswith(_SELECTING) and not recorder.is_committed
        tracked = live.end(result, is_late, is_in_order)
        recorder.is_committed |= commits or (is_in_order and bool(given))
        return tracked

    def check(self) -> None:
        """That only live calls have changed the CPU's generator, and the given tensors there."""
        if not torch.get_rng_state().equal(self._random_state):
            advice = "Set seeds and random states outside the function."
            raise NotReplayableError("it sets the state of the CPU's generator", advice)
        for key, version in self.guards.host_versions.items():
            if (node := self.guards.objects[key]).value._version != version:
                raise NotReplayableError(f"a function in C writes to {node}")

    def _pass_over(self) -> bool:
        """Accepts what a live call has changed, and says whether it drew from the generator."""
        versions, objects = self.guards.host_versions, self.guards.objects
        versions.update({key: objects[key].value._version for key in versions})
        before, self._random_state = self._random_state, torch.get_rng_state()
        return not before.equal(self._random_state)

    def _is_late(self, memory: set[Hashable]) -> bool:
        return self._is_all_late or not memory.isdisjoint(self._written)

    def note_in_order(self, read: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        self._read.update(map(_memory, read))
        self._written.update(map(_memory, made))

    def after_update(self, may_change_all: bool) -> None:
        self._is_all_late |= may_change_all
        self._written.update([_GENERATOR] * self._pass_over())

    def note_snapshot(self, optimizer: torch.optim.Optimizer) -> None:
        held = (x for each in optimizer.state.values() if type(each) is dict for x in each.values())
        self._in_snapshots |= {id(x) for x in held if type(x) is torch.Tensor and not x.ndim}

    def pin_contents(self, tensor: torch.Tensor, is_shared: bool = False) -> None:
        """For a CPU tensor whose values go where they cannot be followed."""
        if is_shared:
            self.natives.keep_as_it_is(tensor.detach().numpy(), "a tensor through NumPy")
        if register := self.registry.find(tensor):
            is_late = self._is_late({_memory(tensor)})
            check = Code("{} == {}", call(kinds.packed, register), kinds.packed(tensor))
            self.recorder.add(Statement(None, check, "a CPU tensor's value", is_late), is_late)


def _restoring(tensors: tuple[torch.Tensor, ...], draws: bool) -> list[Callable[[], Any]]:
    undoings: list[Any] = [functools.partial(x.data.copy_, x.detach().clone()) for x in tensors]
    return undoings + [functools.partial(torch.set_rng_state, torch.get_rng_state())] * draws


def _memory(value: Any) -> Hashable:
    """Arrays count as one memory, with the tensors that are made on them."""
    with torch._C.DisableTorchFunction():
        if isinstance(value, np.ndarray) or value.layout != torch.strided:
            return "foreign"
        storage = torch._C.TensorBase.untyped_storage(value)
        return storage._cdata if storage.resizable() or not value.is_cpu else "foreign"


def _state_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, np.ndarray):
        return (0,)
    version = None if value.is_inference() else value._version
    return version, kinds.form_of(value), value.requires_grad, _memory(value)


def _is_written(value: Any, before: tuple[Any, ...], name: str) -> bool:
    """An inference tensor has no version, so there only the op's name tells."""
    is_in_place = name.startswith(("__i", "__set")) if name.endswith("__") else name.endswith("_")
    return _state_of(value) != before or (before[0] is None and is_in_place)
