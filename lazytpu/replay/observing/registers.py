"""Gives registers to a run's variables and objects, so that a replay can take others.

The program gets the plain numbers and strings. The tracer keeps a `Tracked` beside the slot that
holds one, and a float is also known by its identity. A use that cannot be followed pins the value.
"""

import collections
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from lazytpu.record import tracing
from lazytpu.record.objects import dtensors, gradients
from lazytpu.record.sparse import entries
from lazytpu.record.tensor import LazyTPUTensor, has_attributes, ref_of, wrap
from lazytpu.replay import kinds, refuse
from lazytpu.replay.guards import GuardBuilder, Node, describe
from lazytpu.replay.plans.code import Code, Register, Statement, as_tuple, call, kept_in, same_value
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

if TYPE_CHECKING:
    from lazytpu.replay.observing import live_calls, python_state
    from lazytpu.replay.observing.recorder import Cutter, Recorder
    from lazytpu.replay.observing.tensor_calls import TensorCalls
    from lazytpu.replay.tracing import access, calls, natives
GRAD, REQUIRES_GRAD = (vars(torch._C.TensorBase)[name] for name in ("grad", "requires_grad"))
_FACTORY = vars(collections.defaultdict)["default_factory"]
_REBUILT: tuple[type, ...] = (
    *(object, types.SimpleNamespace, dict, list, set),
    *(collections.deque, collections.OrderedDict, collections.defaultdict),
)


class Part:
    """It handles one concern of an observed run. The recorder gives each part all the others."""

    recorder: "Recorder"
    guards: GuardBuilder
    variables: "Variables"
    registry: "Registry"
    state: "python_state.PythonState"
    cutter: "Cutter"
    host: "live_calls.HostCalls"
    tensors: "TensorCalls"
    access: "access.Access"
    calls: "calls.Calls"
    natives: "natives.Natives"


@dataclass(eq=False)
class Tracked:
    value: Any
    register: Register
    path: str = ""
    """That of the variable that it is, or is computed from."""
    node: Node | None = None
    """If it was there as the call began."""
    is_late: bool = False
    """Whether it depends on a read from the device."""
    is_pinned = is_offset = False
    is_exact = False
    """If ops were given it, whether each number on the tape that follows it is known."""
    alias: Any = None
    """The operand that is the same object, as with `max`."""
    parts: list[Any] | None = None
    """Those of a new tuple, list or dictionary. It can only be appended or returned as it is."""

    @property
    def label(self) -> str:
        if not self.path:
            return "a number from a tensor"
        return describe(self.path) if self.node else f"a value computed from {describe(self.path)}"


class After(NamedTuple):
    """What is left to do once an instruction has its result, or has raised."""

    finish: Callable[[Any], Any]
    fail: Callable[[], Any] = lambda: None


def raw(value: Any) -> Any:
    return value.value if type(value) is Tracked else value


def flattened(operands: Iterable[Any]) -> list[Any]:
    return [x for each in operands for x in (each if type(each) is tuple else (each,))]


class Variables(Part):
    def __init__(self) -> None:
        self.given: dict[Register, Tracked] = {}
        #: The variables that the tape's numbers may follow.
        self.passed: dict[Register, Tracked] = {}
        #: The floats that have left their slots, by id.
        self._floats: dict[int, Tracked] = {}
        #: The ids of the floats in the code that has run, which no instruction tells apart.
        self._constants: set[int] = set()

    def of(self, node: Node) -> Tracked:
        tracked = Tracked(node.value, node.register, node.path, node)
        return self.given.setdefault(node.register, tracked)

    def find(self, value: Any) -> Any:
        """Its `Tracked` if it is one that can still change, and otherwise the plain value."""
        tracked = value if type(value) is Tracked else self._floats.get(id(value))
        return raw(value) if tracked is None or tracked.is_pinned else tracked

    def pin(self, value: Any) -> Any:
        """Guards its exact value, and gives that."""
        if type(tracked := self.find(value)) is Tracked:
            tracked.is_pinned = True
            if tracked.parts is not None:
                self.release_all(tracked.parts)
            elif tracked.node is not None:
                self.guards.check_value(tracked.node)
            else:
                self._expect(tracked, tracked.value)
        return raw(value)

    def release(self, value: Any) -> Any:
        """For a value that goes where no slot is followed. Only a float is found again."""
        if type(value) is not Tracked or value.is_pinned:
            return raw(value)
        if not isinstance(value.value, float) or id(value.value) in self._constants:
            return self.pin(value)
        if (first := value.alias) is None:
            first = self._floats.setdefault(id(value.value), value)
        if first is not value:
            self._expect(value, first)
        return value.value if first is value else self.release(first)

    def release_all(self, values: Iterable[Any]) -> Any:
        for value in values:
            self.release(value)

    def gather(self, parts: list[Any]) -> After | None:
        """For a container that is made of these, such as the record `(step, loss)`."""

        def track(made: Any) -> Tracked | None:
            is_whole = len(kinds.contents_of(made)) == len(parts)
            return Tracked(made, Register(), parts=parts) if is_whole else self.release_all(parts)

        return After(track) if Tracked in map(type, parts) else None

    def _expect(self, tracked: Tracked, other: Any) -> None:
        is_late = tracked.is_late or getattr(other, "is_late", False)
        check = call(same_value, tracked.register, getattr(other, "register", other))
        self.recorder.add(Statement(None, check, tracked.label, is_late), is_late)

    def note_constants(self, constants: Iterable[Any]) -> None:
        for constant in constants:
            if type(constant) is float:
                self._constants.add(id(constant))
                self.pin(constant)
            elif type(constant) in (tuple, frozenset):
                self.note_constants(constant)

    def compute(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> Tracked:
        """Each argument is a plain value, a `Tracked`, or a tuple of those."""
        leaves, register = flattened(args), self.registry.allocate()
        sources = [x for x in leaves if type(x) is Tracked]
        sources.sort(key=lambda x: type(x.value) is not int)
        is_late = any(x.is_late for x in sources)
        tracked = Tracked(result, register, sources[0].path if sources else "", None, is_late)
        tracked.alias = next((x for x in leaves if raw(x) is result), None)
        code = Code("{} = {}", register, call(function, *map(self.registry.code_for, args)))
        check = Code("type({}) is {}", register, type(result))
        # `max` and `min` give the type of the argument that wins.
        is_mixed = function in (max, min) and len({type(raw(x)) for x in leaves}) > 1
        self.recorder.add(Statement(code, check, tracked.label, is_mixed and is_late), is_late)
        return tracked


class Registry(Part):
    """It keeps no new tensor alive, as that would change the outputs of the step."""

    def __init__(self) -> None:
        self._size = 0
        self._made: dict[int, tuple[Callable[[], Any], Register]] = {}
        #: The new storages, by the id of a weak reference, which outlasts its storage on the tape.
        self.storages: dict[int, tuple[weakref.ref[Storage], Register]] = {}
        #: The new objects that code has been made for, until they are watched.
        self.new_objects: list[Any] = []
        #: The new tensors of which a replay makes copies that have no history.
        self.attached: list[weakref.ref[torch.Tensor]] = []

    def allocate(self) -> Register:
        self._size += 1
        return Register(-self._size)

    def add(self, value: Any) -> Register:
        hold = weakref.ref(value) if isinstance(value, torch.Tensor) else lambda: value
        self._made[id(value)] = hold, (register := self.allocate())
        return register

    def find(self, value: Any) -> Register | None:
        if node := self.guards.node(value):
            return node.register
        hold, register = self._made.get(id(value), (None, None))
        return register if hold is not None and hold() is value else None

    def generators(self) -> dict[int, Register]:
        """By the address in C++, since an op gets another Python object for the same one."""
        known = [(node.value, node.register) for node in self.guards.objects.values()]
        known += [(hold(), register) for hold, register in self._made.values()]
        return {x._cdata: at for x, at in known if issubclass(type(x), torch._C.Generator)}

    def add_storage(self, storage: Storage) -> Register:
        reference = weakref.ref(storage)
        self.storages[id(reference)] = reference, (register := self.allocate())
        return register

    def find_storage(self, reference: weakref.ref[Storage] | None) -> Register | None:
        given = self.guards.storages.get(id(reference))
        return given[0] if given else self.storages.get(id(reference), (None, None))[1]

    def storage(self, reference: weakref.ref[Storage] | None, site: Any = None) -> Register:
        if (register := self.find_storage(reference)) is None:
            reason = "it uses a tensor that no argument, closure or global leads to"
            refuse(reason, "Pass that tensor as an argument.", site)
        return register

    def argument(self, value: Any) -> Any:
        """For a live call. A container is taken as it is now, since the run may yet change it."""
        if (kind := type(value)) in (list, tuple, dict):
            self.state.guard_whole(value)
            items = as_tuple(map(self.argument, kinds.contents_of(value)))
            return call(_filled, call(dict), items) if kind is dict else call(kind, items)
        known, made = len(self.new_objects), self.code_for(value)
        while len(self.new_objects) > known:
            del self._made[id(self.new_objects.pop())]
        return made

    def code_for(self, value: Any) -> Any:
        value, parts = self.variables.find(value), None
        if type(value) is Tracked:
            if value.parts is None:
                return value.register
            value, parts = value.value, value.parts
        kind: Any = type(value)
        if kinds.is_constant(value) or kinds.is_value(value):
            return value
        if kind is Storage:
            return self.storage(weakref.ref(value))
        if kind is not tuple and (register := self.find(value)):
            return register
        if kind is np.ndarray and not value.dtype.hasobject:
            return call(np.copy, np.copy(value))
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if kind is slice:
            return call(slice, *map(self.code_for, (value.start, value.stop, value.step)))
        native = kinds.native_base(kind)
        if issubclass(kind, tuple | frozenset) and not getattr(value, "__dict__", None):
            self.state.guard_whole(value)
            items = map(self.code_for, parts or kinds.contents_of(value))
            return call(native.__new__, kind, as_tuple(items))
        if native in _REBUILT and not getattr(value, "maxlen", None):
            return self._object(value, kept_in(self.add(value), call(native.__new__, kind)), parts)
        refuse(f"it passes on a new {kind.__name__}, which a replay cannot make")

    def gradients(self, changed: dict[Register, Any]) -> tuple[set[Register], Code]:
        """The leaves whose gradients are plain and new, and the code that sets those."""
        plain = {id(x): (y, x) for y, x in changed.items() if type(x) is LazyTPUTensor}.values()
        new = {y: x for y, x in plain if not (x.requires_grad or has_attributes(x) or self.find(x))}
        windows = as_tuple(as_tuple(map(self.code_for, ref_of(x))) for x in new.values())
        setting = call(gradients.set_gradients, as_tuple(new), windows)
        return set(new), Code("{} = {}", as_tuple(map(self.add, new.values())), setting)

    def _tensor(self, tensor: Any) -> Code:
        if (kind := type(tensor)) is torch.Tensor and not (tensor.requires_grad or vars(tensor)):
            if entries.is_ours(tensor):
                form = tensor.layout, tensor.shape, tensor.is_sparse and tensor.is_coalesced()
                windows = (map(self.code_for, ref_of(x)) for x in entries.members(tensor))
                members = (call(wrap, as_tuple(window)) for window in windows)
                return kept_in(self.add(tensor), call(_sparse, *form, *members))
            return kept_in(self.add(tensor), call(torch.clone, tensor.clone()))
        if not (kind is LazyTPUTensor or dtensors.is_dtensor(tensor)) or has_attributes(tensor):
            refuse("it passes on a new tensor with a subclass, attributes or gradients on the CPU")
        if dtensors.is_dtensor(tensor):
            parts = self.code_for(tensor._local_tensor), self.find(tensor._spec) or tensor._spec
            made = Code("{}({}, {}, requires_grad=False)", kind, *parts)
        else:
            made = call(wrap, as_tuple(map(self.code_for, ref_of(tensor))))
        made = kept_in(self.add(tensor), made)
        if not tensor.is_leaf:
            self.attached.append(weakref.ref(tensor))
        elif tensor.requires_grad:
            gradient = as_tuple((GRAD, self.code_for(tensor.grad)))
            return call(_filled, Code("{}.requires_grad_()", made), (), gradient)
        return made

    def _object(self, value: Any, made: Code, items: list[Any] | None = None) -> Code:
        """A container, or an instance of a class that is written in Python. No `__init__` runs."""
        self.new_objects.append(value)
        kind, namespace = type(value), kinds.namespace_of(value)
        descriptors = kinds.fields_of(kind) + [_FACTORY] * issubclass(kind, collections.defaultdict)
        contents = items or (kinds.contents_of(value) if kinds.base_of(value) else ())
        parts = [made, as_tuple(map(self.code_for, contents))]
        parts += [as_tuple((x, self.code_for(kinds.FIELD.read(value, x)))) for x in descriptors]
        if namespace is None:
            return call(_filled, *parts)
        home = kept_in(self.add(namespace), call(kinds.namespace_of, self.find(value)))
        return Code("({}, {})[0]", call(_filled, *parts), self._object(namespace, home))


def _sparse(*parts: Any) -> torch.Tensor:
    """PyTorch first gives it empty members. Their ops must not move the step on the tape."""
    with state.lock, tracing.scratch():
        return entries.assembled(*parts)


def _filled(made: Any, contents: Sequence[Any], *fields: tuple[Any, Any]) -> Any:
    for descriptor, value in fields:
        kinds.FIELD.write(made, descriptor, value)
    if contents:
        kinds.fill(made, None, contents)
    return made
