"""The calls that a replay makes again: live functions, ops on CPU tensors, and copies.

One that depends on nothing from the device moves into the prologue, unless it would pass a call
that uses the same memory.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch.optim import ASGD, Adafactor, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from lazytpu.ir import source
from lazytpu.ir.installed import package_of
from lazytpu.record.sparse import entries
from lazytpu.record.tensor import LazyTPUTensor, ref_of
from lazytpu.replay import frames, kinds, modes, refuse
from lazytpu.replay.observing.registers import After, Part, Tracked
from lazytpu.replay.plans.code import Code, Statement, as_tuple, call, lines, same_value
from lazytpu.tape.listener import Role
from lazytpu.tape.tape import state

#: The names of other libraries' live methods, by class. Tracing one must be right too.
METHODS: dict[type, str] = {LRScheduler: "step", Optimizer: "step"}
METHODS[AveragedModel] = "update_parameters"
#: The shapes of their results depend on values.
_SELECTING = (
    *("__getitem__", "argwhere", "bincount", "masked_select", "nonzero", "repeat_interleave"),
    *("unique", "_unique", "where", "_pack", "arange", "range"),
)
#: A write on the host to more than this cannot be undone.
_MOST_UNDONE_BYTES = 2**16
_GENERATOR = "the CPU's generator"


def is_live_method(name: str, instance: Any) -> bool:
    """An optimizer that reads no tensor is traced, so that a replay only computes its numbers."""
    if not any(name == x and isinstance(instance, cls) for cls, x in METHODS.items()):
        return False
    if not isinstance(instance, Optimizer) or isinstance(instance, ASGD | Adafactor):
        return True
    groups = instance.param_groups
    return any(torch.is_tensor(x) for g in groups for x in (g.get("lr"), *g.get("betas", ())))


def _changed_by(instance: Any) -> list[Any]:
    """The dictionaries in which a live method is known to set values."""
    if isinstance(instance, Optimizer):
        return list(instance.state.values())
    if not isinstance(instance, LRScheduler):
        return []
    inner = [x for each in getattr(instance, "_schedulers", ()) for x in _changed_by(each)]
    return [vars(instance), *instance.optimizer.param_groups, *inner]


class LiveCall:
    """Make it just before the function runs. Nothing is traced until it has ended."""

    def __init__(self, r: Part, role: Role, invocation: Any, is_direct: bool = True) -> None:
        function, args, kwargs = invocation
        self._r, self.role, code = r, role, getattr(function, "__code__", None)
        self._package = package_of(code.co_filename) if code else "torch"
        self.owner, self.name = type(args and args[0]), getattr(function, "__qualname__", "a call")
        if role is Role.UPDATE:
            r.host.check()
        if role not in (Role.UPLOAD, Role.OUTPUT):
            r.recorder.cut(with_writes=role is not Role.PLACE)
        given = tuple(args), kwargs
        self._call = Code("{}(*{}, **{})", function, *map(r.registry.argument, given))
        self.leaves, now = [r.variables.find(x) for x in leaves_of(given)], modes.local()
        needs_grad = any(torch.is_tensor(x) and x.requires_grad for x in self.leaves)
        start = role is Role.UPLOAD and not needs_grad  # grad mode then makes no difference
        # A call that is not direct is the runtime's, whose modes are none of the function's.
        if is_direct and now[start:] != r.recorder.modes[start:]:
            self._call = Code("{}({}, lambda: {})", modes.call_under, now, self._call)
        self._changed = _changed_by(args[0]) if role is Role.UPDATE and args else []
        self._epoch, self.tape_length = state.tape.epoch, len(state.tape.entries)
        made = r.registry.storages.values() if role in (Role.LAUNCH, Role.READ, Role.UPDATE) else ()
        self._alive = frozenset(register for storage, register in made if storage())
        self._foreign: str | None = None
        self.statement = Statement(self._call, site=source.here(), is_output=role is Role.OUTPUT)
        self.statement.needs_tape = role is not Role.OUTPUT
        r.recorder.live_call = self

    def after(self, finish: Callable[[Any], Any]) -> After:
        return After(finish, lambda: refuse(f"`{self.name}` raised an error"))

    def note_frame(self, frame: Any) -> None:
        """For each Python function that it runs. A framework's method may use any library."""
        code, origin = frame.f_code, frames.origin_of(frame)
        is_foreign, passed = origin is frames.USER, (frames.LIBRARY, frames.SUPPORT)
        if origin is frames.LIBRARY and self._package == "torch" != package_of(code.co_filename):
            while frames.origin_of(frame) in passed and not frame.f_trace:
                frame = frame.f_back
            is_foreign = frames.origin_of(frame) is not frames.RUNTIME
        self._foreign = code.co_qualname if is_foreign else self._foreign

    def end_function(self, result: Any) -> None:
        """For a live function or method."""
        r, is_foreign, self._foreign = self._r, self._foreign is not None, None
        hosts, made = ([*filter(kinds.is_host_tensor, x)] for x in (self.leaves, leaves_of(result)))
        self.end(result, is_late=False, is_in_order=True, may_track=False)
        r.host.read.update(map(_memory, hosts))
        r.host.written.update(map(_memory, made))
        for tensor in made if self.role is Role.READ else ():
            r.host.pin_contents(tensor)
        if self.role is Role.UPDATE:
            r.recorder.is_committed = True
            r.state.pass_over(self._changed, is_foreign, self)
            r.host.is_all_late |= is_foreign
            r.host.written.update([_GENERATOR] * r.host.pass_over())

    def end(self, result: Any, is_late: bool, is_in_order: bool, may_track: bool = True) -> Any:
        """Gives the result's `Tracked`, if any. `is_late` says that it depends on the device."""
        r, statement, tracked = self._r, self.statement, None
        r.recorder.live_call, self.leaves = None, []
        if self._foreign is not None:
            refuse(f"a call on the CPU runs the Python of `{self._foreign}`")
        if may_track and type(result) in (float, int, bool):
            tracked = Tracked(result, r.registry.allocate(), is_late=is_in_order)
            statement.code = Code("{} = {}", tracked.register, self._call)
            statement.check = Code("type({}) is {}", tracked.register, type(result))
        else:
            leaves, first = list(leaves_of(result)), Code("x = [*{}]", call(leaves_of, self._call))
            statement.code = lines([first, *(y for x in enumerate(leaves) for y in self._bind(*x))])
            found = Code("tuple(map({}, x))", _form_of)
            statement.check = call(same_value, found, tuple(map(_form_of, leaves)))
            statement.may_differ |= is_late and any(map(kinds.is_value, leaves[len(leaves) > 1 :]))
        statement.alive = None if state.tape.epoch is self._epoch else self._alive
        r.recorder.add(statement, is_in_order)
        if self.role is not Role.UPLOAD:
            r.cutter.begin()
        return tracked

    def _bind(self, position: int, leaf: Any) -> Iterator[Code]:
        """It takes the leaf by a slice, so that a result of another length reaches the check."""
        registry, taken = self._r.registry, Code("(x[{}:] or [None])[0]", position)
        if isinstance(leaf, torch.Tensor | torch._C.Generator):
            if not registry.find(leaf):
                yield Code("{} = {}", registry.add(leaf), taken)
            for place, (storage, _, _) in enumerate(_windows(leaf)):
                if not registry.find_storage(weakref.ref(storage)):
                    found = call(_windows, taken)
                    yield Code("{} = {}[{}][0]", registry.add_storage(storage), found, place)
        elif not (kinds.is_constant(leaf) or kinds.is_value(leaf)):
            refuse(f"it takes a {type(leaf).__name__} from `{self.name}`")


def leaves_of(result: Any) -> Iterator[Any]:
    """With the length of each container, ahead of its items."""
    contents = kinds.contents_of(result) if kinds.base_of(result) else None
    yield result if contents is None else len(contents)
    for item in contents or ():
        yield from leaves_of(item)


def _windows(leaf: Any) -> list[Any]:
    if isinstance(leaf, LazyTPUTensor):
        return [ref_of(leaf)]
    return list(map(ref_of, kinds.members_of(leaf))) if entries.is_ours(leaf) else []


def _form_of(leaf: Any) -> Any:
    """All that the rest of the function may depend on."""
    if isinstance(leaf, LazyTPUTensor):
        return ref_of(leaf)[0].layout, *ref_of(leaf)[1:]
    if entries.is_ours(leaf):
        return kinds.form_of(leaf), *map(_form_of, kinds.members_of(leaf))
    is_generator = isinstance(leaf, torch._C.Generator)
    return kinds.form_of(leaf) if torch.is_tensor(leaf) else type(leaf) if is_generator else leaf


class HostCalls(Part):
    def __init__(self) -> None:
        #: The host memory that calls outside the prologue have written, and that they have read.
        self.written, self.read = set[Hashable](), set[Hashable]()
        #: Whether such a call may have written any of the host's memory.
        self.is_all_late = False
        #: The ids of the tensors that a snapshot of their optimizer has saved.
        self.in_snapshots: set[int] = set()
        #: The CPU's generator, as the last live call left it.
        self._random_state = torch.get_rng_state()

    def begin(self, start: Callable[[], LiveCall], name: str, hosts: list[Any]) -> After:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in hosts):
            refuse("it computes gradients on the CPU")
        self.check()
        before, live = [(x, _state_of(x)) for x in hosts], start()
        return live.after(functools.partial(self.finish, live, name, before))

    def finish(self, live: LiveCall, name: str, before: list[Any], result: Any) -> Any:
        """`before` has each argument on the host, with its state before the call."""
        recorder, statement = self.recorder, live.statement
        if live.role is Role.UPLOAD and len(state.tape.entries) != live.tape_length:
            refuse(f"it mixes the CPU and the device in `{name}`")
        changed = [(x, old) for x, old in before if _is_written(x, old, name)]
        made = [x for x in leaves_of(result) if isinstance(x, torch.Tensor)]
        read, written = {_memory(x) for x, _ in before}, {_memory(x) for x, _ in changed}
        given_memory = set(map(_memory, self.guards.on_host if changed else ()))
        given = [(x, old) for x, old in changed if _memory(x) in given_memory]
        commits = any(x.nbytes > _MOST_UNDONE_BYTES or y[1:] != _state_of(x)[1:] for x, y in given)
        if name == "copy_" and isinstance(result, LazyTPUTensor):
            commits |= id(weakref.ref(ref_of(result)[0])) in self.guards.storages
        saved = [self.registry.code_for(x) for x, _ in given if id(x) not in self.in_snapshots]
        if draws := self.pass_over():
            read, written = read | {_GENERATOR}, written | {_GENERATOR}
        is_late = self._is_late(read) or not written.isdisjoint(self.read)
        is_late |= any(type(x) is Tracked and x.is_late for x in live.leaves)
        is_late |= any(isinstance(x, torch.Generator) for x in live.leaves)
        is_on_host = live.role is Role.UPLOAD and all(map(kinds.is_host_tensor, made))
        is_in_order = is_late or commits or not is_on_host
        if draws or (saved and not is_in_order):
            statement.undo = call(_restoring, as_tuple(() if is_in_order else saved), draws)
        if is_in_order:
            self.read |= read
            self.written |= written | (set(map(_memory, made)) - read)
        is_late |= live.role is Role.READ
        statement.may_differ = is_late and name.startswith(_SELECTING) and not recorder.is_committed
        tracked = live.end(result, is_late, is_in_order)
        recorder.is_committed |= commits or (is_in_order and bool(given))
        return tracked

    def check(self) -> None:
        """That only live calls have changed the CPU's generator, and the given tensors there."""
        if not torch.get_rng_state().equal(self._random_state):
            refuse("it sets the state of the CPU's generator", "Do that outside the function.")
        for key, version in self.guards.host_versions.items():
            if (node := self.guards.objects[key]).value._version != version:
                refuse(f"a function in C writes to {node}")

    def pass_over(self) -> bool:
        """Accepts what a live call has changed, and says whether it drew from the generator."""
        versions, objects = self.guards.host_versions, self.guards.objects
        versions.update({key: objects[key].value._version for key in versions})
        before, self._random_state = self._random_state, torch.get_rng_state()
        return not before.equal(self._random_state)

    def _is_late(self, memory: set[Hashable]) -> bool:
        return self.is_all_late or not memory.isdisjoint(self.written)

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
    return kinds.version_of(value), kinds.form_of(value), value.requires_grad, _memory(value)


def _is_written(value: Any, before: tuple[Any, ...], name: str) -> bool:
    """An inference tensor has no version, so there only the op's name tells."""
    is_in_place = name.startswith(("__i", "__set")) if name.endswith("__") else name.endswith("_")
    return _state_of(value) != before or (before[0] is None and is_in_place)
