"""Sorts the calls of PyTorch's C functions.

An op on the device shows on the tape. Ops on CPU tensors, and the copies to and from the device,
become live calls. Of the rest, a replay leaves out only those that it knows.
"""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils._device import DeviceContext

from lazytpu.record import dispatch, step_counts
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor, ref_of
from lazytpu.replay.guards import kinds
from lazytpu.replay.guards.guard_set import describe
from lazytpu.replay.live import Invocation, Role
from lazytpu.replay.observing.live_calls import LiveCall, leaves_of
from lazytpu.replay.observing.variables import After, Tracked, raw
from lazytpu.replay.plans.code import Code, Statement, as_tuple, call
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
#: The shapes of their results depend on values.
_SELECTING = (
    *("__getitem__", "argwhere", "bincount", "masked_select", "nonzero", "repeat_interleave"),
    *("unique", "_unique", "where", "_pack", "arange", "range"),
)
#: The ops that give a number to the device as it is, and take no shape from it.
_FOLLOWING = re.compile(
    r"_*(foreach_|fused_)?[ir]?(add|sub|mul|div|truediv|pow|lerp|addcmul|addcdiv|clamp|clamp_m..|clip|maximum|minimum"
    r"|fill|full|full_like|masked_fill|where|[lg][te]|eq|ne|adamw?|sgd|adagrad|addmm|baddbmm|dropout"
    r"|cross_entropy_loss|leaky_relu|elu|softplus|hardtanh|threshold|normal|uniform|bernoulli"
    r"|(smooth_l1|huber)_loss|(layer|batch|group|rms)_norm|scaled_dot_product_attention|setitem)_*"
)
#: Of these, an int may be a size or an index.
_ONLY_FLOATS = re.compile(r".*(full|norm|normal|loss|setitem|attention).*")
#: A run may set these modes, since `modes.current` sees to it that they are set back.
_MODES = re.compile(
    r".*(grad_enabled|[iI]nference_?[mM]ode|[aA]utocast|[tT]orch_?[fF]unction|_function_stack|multithreading"
    r"|_sdp|sdp_|[sS]aved_?[tT]ensor|_current_graph_task|_dynamo|_functorch|functorch_|dispatch_stack|dispatch_mode"
    r"|_get_tracing_state|_log_api|_check_sparse|_is_any_|_increment_version|_get_sequence_nr"
    r"|_view_replay|_is_key_in_tls|_FunctionBase\.(save|mark|set_mat)|_autograd\.unpack|SavedTensor|is_checkpoint_valid|_dispatch_tls|DispatchKeyGuard|_stash_obj|_remove_obj|_get_obj).*"
)
#: Their results follow from their arguments.
_PURE = re.compile(
    r"torch\.(_C\.)?(Size|device|dtype|finfo|iinfo|Generator|_nn\._parse_to|_infer_size|_group_tensors|_SDPBackend"
    r"|_from_functional|_is_functional|_is_alias_of|_dispatch_key|DispatchKey).*"
)
_GETTER = re.compile(r"torch\.(\w+\.)*_*(\w+_)?(get|is|has|are)(_\w+|[A-Z]\w+)")
#: A host write to more than this cannot be taken back.
_MOST_UNDONE_BYTES = 2**16
_GENERATOR = "the CPU's generator"


class TensorCalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._guards, self._registry = recorder, recorder.guards, recorder.registry
        #: The host memory that calls outside the prologue have written, and that they have read.
        self._written: set[Hashable] = set()
        self._read: set[Hashable] = set()
        self._asked: set[Any] = set()
        #: The ids of the tensors that a snapshot of their optimizer has saved.
        self._in_snapshots: set[int] = set()
        #: Whether any of the host's memory may have been written so.
        self._is_all_late = False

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
        if _MODES.fullmatch(path):
            return [*map(recorder.variables.pin, args)]
        if _PURE.fullmatch(path):
            return recorder.natives.inspect([*args, *kwargs.values()], reads_tensors=False)
        if (is_op or path == "torch._C.TensorBase") and not _OF_THE_MEMORY.fullmatch(name):
            return self.call(function, name, args, kwargs)
        if not is_op and not kwargs and _GETTER.fullmatch(path):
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
                self.pin_contents(tensor, is_shared=role is not None)
            return self._on_device(name, leaves, tracked) if tracked else None
        invocation = Invocation(function, tuple(args), kwargs, role)
        arrays = [x for x in leaves if isinstance(x, np.ndarray)]
        if tensors or name in _FROM_DATA:
            return self._live(invocation, name, hosts + arrays)
        self.check()
        on_device = self._on_device(name, leaves, tracked)

        def after_factory(result: Any) -> Any:
            """Only its result shows where it ran."""
            if kinds.is_host_tensor(result):
                return self._finish(LiveCall(recorder, invocation), name, [], [], result)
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
        may_follow, takes_ints = _FOLLOWING.fullmatch(name), not _ONLY_FLOATS.fullmatch(name)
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

    def _live(self, invocation: Invocation, name: str, hosts: list[Any]) -> After:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in hosts):
            raise NotReplayableError("it computes gradients on the CPU")
        self.check()
        before, live = list(map(_state_of, hosts)), LiveCall(self._recorder, invocation)

        def fail() -> None:
            raise NotReplayableError("an op on the CPU, or a read, raised an error")

        return After(functools.partial(self._finish, live, name, hosts, before), fail)

    def _finish(
        self, live: LiveCall, name: str, hosts: list[Any], before: list[Any], result: Any
    ) -> Any:
        """A call goes into the prologue unless it must come after one that does not."""
        recorder, statement = self._recorder, live.statement
        if live.role is Role.UPLOAD and len(state.tape.entries) != live.tape_length:
            raise NotReplayableError(f"it mixes the CPU and the device in `{name}`")
        changed = [
            (x, old) for x, old in zip(hosts, before, strict=True) if _is_written(x, old, name)
        ]
        made = [x for x in leaves_of(result) if isinstance(x, torch.Tensor)]
        read, written = set(map(_memory, hosts)), {_memory(x) for x, _ in changed}
        given_memory = {_memory(node.value) for node in self._guards.on_host} if changed else ()
        given = [(x, old) for x, old in changed if _memory(x) in given_memory]
        commits = any(
            x.nbytes > _MOST_UNDONE_BYTES or old[1:] != _state_of(x)[1:] for x, old in given
        )
        commits |= (
            name == "copy_"
            and isinstance(result, LazyTPUTensor)
            and bool(self._guards.storages.get(id(weakref.ref(ref_of(result)[0]))))
        )
        saved = [self._registry.code_for(x) for x, _ in given if id(x) not in self._in_snapshots]
        if draws := self._pass_over():
            read, written = read | {_GENERATOR}, written | {_GENERATOR}
        is_late = live.is_late or self._is_late(read) or not written.isdisjoint(self._read)
        is_in_order = (
            is_late
            or commits
            or live.role is not Role.UPLOAD
            or not all(map(kinds.is_host_tensor, made))
        )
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
        self._recorder.randomness.check()
        for node, version in self._guards.host_versions.items():
            if node.value._version != version:
                raise NotReplayableError(f"a function in C writes to {describe(node.path)}")

    def _pass_over(self) -> bool:
        """For what a live call has changed. It says whether that drew from the generator."""
        versions = self._guards.host_versions
        versions.update({node: node.value._version for node in versions})
        return self._recorder.randomness.pass_over()

    def _is_late(self, memory: set[Hashable]) -> bool:
        return self._is_all_late or not memory.isdisjoint(self._written)

    def note_in_order(self, read: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        self._read.update(map(_memory, read))
        self._written.update(map(_memory, made))

    def after_update(self, may_change_all: bool) -> None:
        self._is_all_late |= may_change_all
        self._written.update([_GENERATOR] * self._pass_over())

    def note_snapshot(self, optimizer: torch.optim.Optimizer) -> None:
        held = (
            x for entry in optimizer.state.values() if type(entry) is dict for x in entry.values()
        )
        self._in_snapshots |= {id(x) for x in held if type(x) is torch.Tensor and not x.ndim}

    def pin_contents(self, tensor: torch.Tensor, is_shared: bool = False) -> None:
        """For a CPU tensor whose values go where they cannot be followed."""
        if is_shared:
            self._recorder.natives.keep_as_it_is(tensor.detach().numpy(), "a tensor through NumPy")
        if register := self._registry.find(tensor):
            is_late = self._is_late({_memory(tensor)})
            check = Code("{} == {}", call(kinds.packed, register), kinds.packed(tensor))
            subject = "the values of a CPU tensor"
            self._recorder.add(
                Statement(Code("pass"), check, subject=subject, may_differ=is_late), is_late
            )


def _answer(args: Args, getter: Any) -> Any:
    """One about CUDA raises where there is no driver, and its caller expects that."""
    try:
        return getter(*args)
    except RuntimeError as error:
        return type(error)


def _restoring(tensors: tuple[torch.Tensor, ...], draws: bool) -> list[Callable[[], Any]]:
    undoings: list[Any] = [functools.partial(x.data.copy_, x.detach().clone()) for x in tensors]
    return undoings + [functools.partial(torch.set_rng_state, torch.get_rng_state())] * draws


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
    is_special = name.endswith("__") and not name.startswith(("__i", "__set"))
    return _state_of(value) != before or (
        before[0] is None and name.endswith("_") and not is_special
    )
