"""Sorts the calls of PyTorch's C functions.

An op on the device shows on the tape. Ops on CPU tensors, and the copies to and from the device,
become live calls. Of the rest, a replay leaves out only those that it knows.
"""

import functools
import re
from typing import Any

import numpy as np
import torch
from torch.utils._device import DeviceContext

from lazytpu.record import rng
from lazytpu.record.objects import dtensors
from lazytpu.record.sparse import entries
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor
from lazytpu.replay import frames, kinds, refuse
from lazytpu.replay.observing.live_calls import LiveCall
from lazytpu.replay.observing.registers import REQUIRES_GRAD, After, Part, Tracked, raw
from lazytpu.replay.tracing import natives
from lazytpu.replay.tracing.natives import Args, Kwargs, impure
from lazytpu.tape.listener import Role
from lazytpu.tape.tape import state

#: A tensor's guards cover what these methods say.
_OF_THE_FORM = {
    *("__len__", "dim", "element_size", "get_device", "ndimension", "nelement", "numel", "size"),
    *("is_complex", "is_conj", "is_contiguous", "is_floating_point", "is_neg", "stride"),
}
#: No guard covers what these say or do.
_OF_THE_MEMORY = re.compile(r".*(data_ptr|storage)|is_(set_to|pinned|shared)|_use_count|from_file")
#: The number that autograd's next node will get.
next_node = torch._C._autograd._get_sequence_nr  # type: ignore[attr-defined]
_READS = ("item", "cpu", "__bool__", "__float__", "__int__")
_FROM_DATA = ("as_tensor", "asarray", "from_numpy", "tensor", "new_tensor")


class TensorCalls(Part):
    def call_operator(self, operator: Any, args: Args, kwargs: Kwargs) -> Any:
        packet = getattr(operator, "overloadpacket", operator)
        namespace, _, name = packet._qualified_op_name.partition("::")
        if namespace != "profiler":
            return self.call(operator, name, args, kwargs)
        if torch.autograd._profiler_enabled():
            refuse("it has ranges, which the profiler is to show")
        self.recorder.frame.mutes = True
        return self._ask(torch.autograd._profiler_enabled, [])

    def call_native(self, function: Any, path: str, args: Args, kwargs: Kwargs) -> Any:
        name, is_op = path.rpartition(".")[2], natives.is_op(function, path)
        if name in ("apply", "run_backward"):
            return self._enter_engine(function, [*args, *kwargs.values()])
        if "Generator." in path:  # the run may do as it likes with one that it has made
            if name in ("get_state", "set_state") and self.registry.find(args[0]):
                return self.cutter.note_random_state(self.recorder.frame.frame())
            return refuse(*rng.SEEDING) if name == "seed" or self.registry.find(args[0]) else None
        if name.startswith("_push_on") and type(args[0]) is not DeviceContext:
            refuse(f"it enters the mode `{type(args[0]).__name__}`")
        if natives.is_about_modes(path):
            return [*map(self.variables.pin, args)]
        if natives.is_pure_in_torch(path):
            return self.natives.inspect([*args, *kwargs.values()], reads_tensors=False)
        if (is_op or path == "torch._C.TensorBase") and not _OF_THE_MEMORY.fullmatch(name):
            return self.call(function, name, args, kwargs)
        if not is_op and not kwargs and natives.is_getter(path):
            return self._ask(function, list(map(self.variables.pin, args)))
        impure(path)

    def _enter_engine(self, function: Any, values: Args) -> None:
        """Autograd's C++, which calls back into Python."""
        self.recorder.frame.is_in_engine, owner = True, getattr(function, "__self__", None)
        for name in ("forward", "setup_context", "backward", "vjp") * isinstance(owner, type):
            self.access.get(owner, name)
        for value in values:
            # The `checkpoint` of torch 2.11 passes an empty tensor, only to get a node.
            is_differentiable = kinds.is_host_tensor(value) and value.requires_grad
            if is_differentiable and torch.is_grad_enabled() and value.numel():
                refuse("it computes gradients on the CPU")
            (self.natives.move if type(value) is tuple else self.variables.release)(value)

    def _ask(self, getter: Any, args: Args) -> None:
        """A guard asks for a setting of PyTorch's again."""
        if not all(type(x) in kinds.PLAIN or kinds.is_constant(x) for x in args):
            impure(getter.__name__)
        node, ask = self.guards.root(getter, getter.__name__), (_answer, tuple(args))
        found = self.guards.read(node, "{1}[0]({0}, {1}[1])", _answer(getter, args), "()", ask)
        self.guards.check_value(found)

    def call(self, function: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
        """For an op."""
        self.recorder.frame.mutes = True
        leaves = self._leaves([*args, *kwargs.values()], takes_arrays=name in _FROM_DATA)
        tracked = [x for x in leaves if type(x) is Tracked]
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        hosts = list(filter(kinds.is_host_tensor, tensors))
        if tracked and any(map(_is_wrapper, tensors)):  # its Python gets copies, and may branch
            self.natives.inspect(tracked)
        if name == "storage_offset" and self.registry.find(args[0]):
            node = self.guards.objects[id(args[0])]
            self.guards.check(node, "{0}.storage_offset() != {1}", args[0].storage_offset())
        if name in _OF_THE_FORM or name == "storage_offset":
            return self.natives.inspect(tracked)
        if name in ("requires_grad_", "detach_") and not hosts:
            self.state.read(kinds.FIELD, args[0], REQUIRES_GRAD)
        role = _role(name, args, kwargs, hosts) if len(hosts) < len(tensors) else Role.UPLOAD
        if name == "to" and any(map(entries.is_sparse, hosts)):
            role = Role.PLACE  # PyTorch first makes an empty sparse tensor, with ops on the device
        role = None if state.tape.tracing else role
        if role is None or name in ("numpy", "__array__", "__dlpack__"):
            for tensor in hosts:
                self.host.pin_contents(tensor, is_shared=role is not None)
            return self._on_device(name, leaves, tracked) if tracked else None
        start = functools.partial(LiveCall, self, role, (function, args, kwargs))
        if tensors or name in _FROM_DATA:
            arrays = [x for x in leaves if isinstance(x, np.ndarray)]
            return self.host.begin(start, name, hosts + arrays)
        self.host.check()
        on_device, fail = self._on_device(name, leaves, tracked)
        on_host = lambda made: self.host.finish(start(), name, [], made)  # noqa: E731
        # Only a factory's result shows where it ran.
        return After(lambda x: (on_host if kinds.is_host_tensor(x) else on_device)(x), fail)

    def _leaves(self, values: Any, takes_arrays: bool) -> list[Any]:
        leaves = list[Any]()
        for value in values:
            if isinstance(value, torch.Tensor | Tracked) or type(value) in kinds.PLAIN:
                leaves.append(self.variables.find(value))
            elif isinstance(value, tuple | list):
                leaves += self._leaves(self.natives.move(value), takes_arrays)
            elif isinstance(value, np.ndarray) and takes_arrays and not value.dtype.hasobject:
                leaves.append(value)
                if node := self.guards.node(value):
                    self.guards.check(node, "form_of({0}) != {1}", kinds.form_of(value))
                else:
                    self.natives.keep_as_it_is(value, "an array that it has made a tensor of")
            else:
                self.natives.inspect(value)
        return leaves

    def _on_device(self, name: str, leaves: list[Any], tracked: list[Tracked]) -> After:
        """An op's numbers are copies, so only equal values show which are variables."""
        start, first_node, passed = len(state.tape.entries), next_node(), natives.passed_by(name)
        numbers = [x for x in leaves if type(raw(x)) in (int, float, np.float64)]

        def note(result: Any) -> None:
            free = [x for x in numbers if type(x) is Tracked and isinstance(x.value, passed)]
            free = [x for x in free if not (x.is_late or state.tape.tracing)]
            self.natives.inspect([x for x in tracked if x not in free])
            known = self.variables.passed
            is_exact = next_node() == first_node and self.cutter.note_numbers(start, numbers)
            for each in (x for x in free if not x.is_pinned):
                each.is_exact = is_exact and (each.is_exact or each.register not in known)
                known[each.register] = each

        return After(note, lambda: self.natives.inspect(tracked))


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass, from a user or a library, that holds tensors on the device."""
    is_ours = isinstance(tensor, LazyTPUTensor) or frames.is_runtime_class(type(tensor))
    return not (is_ours or dtensors.is_dtensor(tensor) or kinds.is_host_tensor(tensor))


def _answer(getter: Any, args: Any) -> Any:
    """A getter about CUDA raises where there is no driver, and its caller expects that."""
    try:
        return getter(*args)
    except RuntimeError as error:
        return type(error)


def _role(name: str, args: Args, kwargs: Kwargs, hosts: list[Any]) -> Role | None:
    """For an op that has a tensor on the device. It is `None` if the tape records that op."""
    if name in _READS:
        return Role.READ
    if name not in ("copy_", "to", "type_as") or not args or (name == "copy_" and not hosts):
        return None
    if name == "copy_" or kinds.is_host_tensor(args[0]):
        return Role.READ if name == "copy_" and kinds.is_host_tensor(args[0]) else Role.PLACE
    given = map(raw, (*args[1:], kwargs.get("device")))
    targets = [str(x) for x in given if isinstance(x, str | torch.device)]
    is_leaving = not all(target.startswith((DEVICE_TYPE, "cuda", "xla")) for target in targets)
    return Role.READ if hosts or is_leaving else None
