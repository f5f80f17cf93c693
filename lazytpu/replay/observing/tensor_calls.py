"""Sorts the calls of PyTorch's C functions.

An op on the device shows on the tape. Ops on CPU tensors, and the copies to and from the device,
become live calls. Of the rest, a replay leaves out only those that it knows.
"""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils._device import DeviceContext

from lazytpu.record import dispatch
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor
from lazytpu.record.transactions import step_counts
from lazytpu.replay.guards import kinds
from lazytpu.replay.live import Invocation, Role
from lazytpu.replay.observing.live_calls import LiveCall
from lazytpu.replay.observing.variables import After, Tracked, raw
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.replay.tracing import purity
from lazytpu.replay.tracing.purity import Args, Kwargs, impure
from lazytpu.tape.tape import state

if TYPE_CHECKING:
    from lazytpu.replay.observing.recorder import Recorder

#: The guards cover what these say.
_OF_THE_FORM = {
    *("__len__", "dim", "element_size", "get_device", "ndimension", "nelement", "numel", "size"),
    *("is_complex", "is_conj", "is_contiguous", "is_floating_point", "is_neg", "stride"),
}
#: No guard covers what these say or do.
_OF_THE_MEMORY = re.compile(r".*(data_ptr|storage)|is_(set_to|pinned|shared)|_use_count|from_file")
_COPIES = ("copy_", "cpu", "to", "type_as")
_READS = ("item", "cpu", "__bool__", "__float__", "__int__")
_FROM_DATA = ("as_tensor", "asarray", "from_numpy", "tensor", "new_tensor")


class TensorCalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._guards, self._registry = recorder, recorder.guards, recorder.registry
        self._host, self._asked = recorder.host, set[Any]()

    def call_python(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Two of the runtime's functions stand for ops. Any other gives `NotImplemented`."""
        if function is step_counts.count_step:
            return self.call(function, function.__name__, args, kwargs)
        is_op = function is dispatch.call
        return self.call_operator(args[0], args[1:], kwargs) if is_op else NotImplemented

    def call_operator(self, operator: Any, args: Args, kwargs: Kwargs) -> Any:
        packet = getattr(operator, "overloadpacket", operator)
        namespace, _, name = packet._qualified_op_name.partition("::")
        if namespace == "profiler":
            self._recorder.frame.mutes = True
            if torch.autograd._profiler_enabled():
                raise NotReplayableError("it has ranges, which the profiler is to show")
            return self._ask(torch.autograd._profiler_enabled, [])
        return self.call(operator, name, args, kwargs)

    def call_native(self, function: Any, path: str, args: Args, kwargs: Kwargs) -> Any:
        recorder, name = self._recorder, path.rpartition(".")[2]
        is_op = purity.is_op(function, path)
        if name in ("apply", "run_backward"):
            return self._enter_engine(function, args, kwargs)
        if "Generator." in path:
            return recorder.randomness.before_method(name, args, recorder.frame.frame())
        if name.startswith("_push_on") and type(args[0]) is not DeviceContext:
            raise NotReplayableError(f"it enters the mode `{type(args[0]).__name__}`")
        if purity.is_about_modes(path):
            return [*map(recorder.variables.pin, args)]
        if purity.is_pure_in_torch(path):
            return recorder.natives.inspect([*args, *kwargs.values()], reads_tensors=False)
        if (is_op or path == "torch._C.TensorBase") and not _OF_THE_MEMORY.fullmatch(name):
            return self.call(function, name, args, kwargs)
        if not is_op and not kwargs and purity.is_getter(path):
            return self._ask(function, list(map(recorder.variables.pin, args)))
        raise impure(path)

    def _enter_engine(self, function: Any, args: Args, kwargs: Kwargs) -> None:
        """Autograd's C++, which calls back into Python."""
        recorder, owner = self._recorder, getattr(function, "__self__", None)
        recorder.frame.is_in_engine = True
        for name in ("forward", "setup_context", "backward", "vjp") * isinstance(owner, type):
            recorder.attributes.get(owner, name)
        for value in (*args, *kwargs.values()):
            recorder.variables.release(value)
            if kinds.is_host_tensor(value) and value.requires_grad and torch.is_grad_enabled():
                raise NotReplayableError("it computes gradients on the CPU")
            if type(value) is tuple:
                recorder.natives.move(value)

    def _ask(self, getter: Any, args: Args) -> None:
        """A guard asks for a setting of PyTorch's again."""
        if not all(type(x) in kinds.PLAIN or kinds.is_constant(x) for x in args):
            raise impure(getter.__name__)
        if (getter, *args) not in self._asked:
            self._asked.add((getter, *args))
            node = self._guards.root(getter, getter.__name__)
            asking = functools.partial(_answer, args)
            self._guards.check_value(
                self._guards.step(node, "{1}({0})", asking(getter), "()", asking)
            )

    def assign_data(self, tensor: torch.Tensor, value: Any) -> None:
        self._recorder.frame.mutes = True
        if not (isinstance(tensor, LazyTPUTensor) and isinstance(value, LazyTPUTensor)):
            raise NotReplayableError("it assigns to the `data` of a tensor on the CPU")

    def call(self, function: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
        """For an op."""
        recorder = self._recorder
        recorder.frame.mutes = True
        leaves = self._leaves([*args, *kwargs.values()], takes_arrays=name in _FROM_DATA)
        tracked = [x for x in leaves if type(x) is Tracked]
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        hosts = list(filter(kinds.is_host_tensor, tensors))
        if name in _OF_THE_FORM or name == "storage_offset":
            if name == "storage_offset" and self._registry.find(args[0]):
                self._guards.check(
                    self._guards.objects[id(args[0])],
                    "{0}.storage_offset() != {1}",
                    args[0].storage_offset(),
                )
            return recorder.natives.inspect(tracked)
        if name in ("requires_grad_", "detach_") and not hosts:
            recorder.state.watch_requires_grad(args[0])
        role = (
            None
            if state.tape.tracing
            else _role(name, args, kwargs, hosts, len(hosts) < len(tensors))
        )
        if name in ("numpy", "__array__", "__dlpack__") or role is None:
            for tensor in hosts:
                self._host.pin_contents(tensor, is_shared=role is not None)
            return self._on_device(name, leaves, tracked) if tracked else None
        invocation = Invocation(function, tuple(args), kwargs, role)
        arrays = [x for x in leaves if isinstance(x, np.ndarray)]
        if tensors or name in _FROM_DATA:
            return self._host.begin(invocation, name, hosts + arrays)
        self._host.check()
        on_device = self._on_device(name, leaves, tracked)

        def after_factory(result: Any) -> Any:
            """Only its result shows where it ran."""
            if kinds.is_host_tensor(result):
                return self._host.finish(LiveCall(recorder, invocation), name, [], [], result)
            return on_device.finish(result)

        return After(after_factory, on_device.fail)

    def _leaves(self, values: Any, takes_arrays: bool) -> list[Any]:
        leaves, natives = list[Any](), self._recorder.natives
        for value in values:
            if isinstance(value, torch.Tensor) or type(value) is Tracked:
                leaves.append(value)
            elif type(value) in kinds.PLAIN:
                leaves.append(self._recorder.variables.find(value))
            elif isinstance(value, tuple | list):
                leaves += self._leaves(natives.move(value), takes_arrays)
            elif isinstance(value, np.ndarray) and takes_arrays and not value.dtype.hasobject:
                leaves.append(value)
                if node := self._guards.objects.get(id(value)):
                    self._guards.check(node, "form_of({0}) != {1}", kinds.form_of(value))
                else:
                    natives.keep_as_it_is(value, "an array that it has made a tensor of")
            else:
                natives.inspect(value)
        return leaves

    def _on_device(self, name: str, leaves: list[Any], tracked: list[Tracked]) -> After:
        """An op's numbers are copies, so only equal values show which are variables."""
        recorder, start = self._recorder, len(state.tape.entries)
        may_follow, takes_ints = purity.passes_numbers(name)
        numbers = [
            x for x in leaves if isinstance(raw(x), int | float) and type(raw(x)) is not bool
        ]
        graph_size = torch._C._autograd._get_sequence_nr()  # type: ignore[attr-defined]

        def note(result: Any) -> None:
            kind = int | float if takes_ints else float
            free = [
                x
                for x in numbers
                if may_follow and type(x) is Tracked and isinstance(x.value, kind)
            ]
            free = [x for x in free if not x.is_late]
            recorder.natives.inspect([x for x in tracked if x not in free or state.tape.tracing])
            is_saved = torch._C._autograd._get_sequence_nr() != graph_size  # type: ignore[attr-defined]
            is_exact = not is_saved and recorder.cutter.note_numbers(start, numbers)
            for each in free:
                if not each.is_pinned:
                    recorder.variables.note_passed(each, is_exact)

        return After(note, lambda: recorder.natives.inspect(tracked))


def _answer(args: Args, getter: Any) -> Any:
    """One about CUDA raises where there is no driver, and its caller expects that."""
    try:
        return getter(*args)
    except RuntimeError as error:
        return type(error)


def _role(name: str, args: Args, kwargs: Kwargs, hosts: list[Any], has_device: bool) -> Role | None:
    """`None` for an op that the tape records."""
    if not has_device:
        return Role.UPLOAD
    if name in _READS:
        return Role.READ
    if name not in _COPIES or not args:
        return None
    if name == "copy_":
        return None if not hosts else Role.READ if kinds.is_host_tensor(args[0]) else Role.PLACE
    if kinds.is_host_tensor(args[0]):
        return Role.PLACE
    given = map(raw, (*args[1:], kwargs.get("device")))
    targets = [x for x in given if isinstance(x, str | torch.device)]
    is_leaving = any(not str(target).startswith((DEVICE_TYPE, "cuda")) for target in targets)
    return Role.READ if hosts or is_leaving else None
