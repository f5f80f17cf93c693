"""Gives a register to each object that a run's events refer to, and code that makes the rest."""

import collections
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from lazytpu.record.tensor import LazyTPUTensor, has_attributes, ref_of, wrap
from lazytpu.replay.guards import kinds, places
from lazytpu.replay.observing.part import Part
from lazytpu.replay.observing.variables import Tracked
from lazytpu.replay.plans.code import Code, Register, as_tuple, call, kept_in
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape.storage import Storage

_FACTORY = vars(collections.defaultdict)["default_factory"]
_REBUILT: tuple[type, ...] = (
    *(object, types.SimpleNamespace, dict, list, set),
    *(collections.deque, collections.OrderedDict, collections.defaultdict),
)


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
            raise NotReplayableError(reason, "Pass that tensor as an argument.", site)
        return register

    def argument(self, value: Any) -> Any:
        """For a live call. A container is taken as it is now, since the run may yet change it."""
        if (kind := type(value)) in (list, tuple, dict):
            self.state.guard_whole(value)
            items = as_tuple(map(self.argument, places.contents_of(value)))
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
            items = map(self.code_for, parts or places.contents_of(value))
            return call(native.__new__, kind, as_tuple(items))
        if native in _REBUILT and not getattr(value, "maxlen", None):
            return self._object(value, kept_in(self.add(value), call(native.__new__, kind)), parts)
        raise NotReplayableError(f"it passes on a new {kind.__name__}, which a replay cannot make")

    def is_plain_and_new(self, x: Any) -> bool:
        is_plain = type(x) is LazyTPUTensor and not (x.requires_grad or has_attributes(x))
        return is_plain and not self.find(x)

    def window_for(self, tensor: torch.Tensor, make: Callable[..., Any], *others: Any) -> Code:
        """For a new tensor on the device, which `make` gives for its storage, layout and offset."""
        window = as_tuple(map(self.code_for, ref_of(tensor)))
        return kept_in(self.add(tensor), call(make, window, *others))

    def _tensor(self, tensor: torch.Tensor) -> Code:
        if type(tensor) is torch.Tensor and not (tensor.requires_grad or vars(tensor)):
            return kept_in(self.add(tensor), call(torch.clone, tensor.clone()))
        if type(tensor) is not LazyTPUTensor or has_attributes(tensor):
            what = "a subclass, attributes or gradients on the CPU"
            raise NotReplayableError(f"it passes on a new tensor that has {what}")
        made = self.window_for(tensor, wrap)
        if not tensor.is_leaf:
            self.attached.append(weakref.ref(tensor))
        elif tensor.requires_grad:
            return call(_with_gradient, made, self.code_for(tensor.grad))
        return made

    def _object(self, value: Any, made: Code, items: list[Any] | None = None) -> Code:
        """A container, or an instance of a class that is written in Python. No `__init__` runs."""
        self.new_objects.append(value)
        kind, namespace = type(value), kinds.namespace_of(value)
        descriptors = kinds.fields_of(kind) + [_FACTORY] * issubclass(kind, collections.defaultdict)
        contents = items or (places.contents_of(value) if places.base_of(value) else ())
        parts = [made, as_tuple(map(self.code_for, contents))]
        parts += [as_tuple((x, self.code_for(places.FIELD.read(value, x)))) for x in descriptors]
        if namespace is None:
            return call(_filled, *parts)
        home = kept_in(self.add(namespace), call(kinds.namespace_of, self.find(value)))
        return Code("({}, {})[0]", call(_filled, *parts), self._object(namespace, home))


def _filled(made: Any, contents: Sequence[Any], *fields: tuple[Any, Any]) -> Any:
    for descriptor, value in fields:
        places.FIELD.write(made, descriptor, value)
    if contents:
        places.fill(made, contents)
    return made


def _with_gradient(tensor: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
    tensor.requires_grad_().grad = gradient
    return tensor
