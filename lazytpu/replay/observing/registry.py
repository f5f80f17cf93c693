"""Gives a register to each object that a run's events refer to, and makes templates of the rest."""

import collections
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from lazytpu.record.tensor import LazyTPUTensor, has_attributes, ref_of
from lazytpu.replay.guards import opaque, places
from lazytpu.replay.guards.survey import Survey
from lazytpu.replay.observing.floats import Tracked
from lazytpu.replay.plans.templates import (
    Constant,
    Frozen,
    HostCopy,
    NewLeaf,
    NewObject,
    NewTensor,
    Register,
    Template,
)
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape.storage import Storage

_FACTORY = vars(collections.defaultdict)["default_factory"]
_REBUILT: tuple[type, ...] = (
    *(object, types.SimpleNamespace, dict, list, set),
    *(collections.deque, collections.OrderedDict, collections.defaultdict),
)


class Registry:
    """It keeps no new tensor alive, as that would change the outputs of the step."""

    def __init__(self, survey: Survey) -> None:
        self.given = self.size = survey.guards.size
        self._known: dict[int, tuple[Callable[[], Any], Register]] = {
            key: (functools.partial(getattr, node, "value"), Register(node.index))
            for key, node in survey.objects.items()
        }
        #: By the id of a storage's weak reference, which outlasts the storage on the tape.
        self._storages: dict[int, tuple[weakref.ref[Storage], Register]] = {}
        for node in survey.objects.values():
            if type(node.value) is Storage:
                self.add_storage(node.value, Register(node.index))
        #: The new containers that templates have been made of.
        self.containers: list[Any] = []
        #: The new tensors of which a replay makes copies that have no history.
        self.attached: list[weakref.ref[torch.Tensor]] = []

    def allocate(self) -> Register:
        self.size += 1
        return Register(self.size - 1)

    def add(self, value: Any) -> Register:
        hold = weakref.ref(value) if isinstance(value, torch.Tensor) else lambda: value
        self._known[id(value)] = hold, (register := self.allocate())
        return register

    def find(self, value: Any) -> Register | None:
        hold, register = self._known.get(id(value), (None, None))
        return register if hold is not None and hold() is value else None

    def find_generator(self, generator: Any) -> Register | None:
        """An op gets another Python object for the same generator."""
        held = ((hold(), register) for hold, register in self._known.values())
        same = (r for x, r in held if is_generator(x) and x._cdata == generator._cdata)
        return next(same, None)

    def add_storage(self, storage: Storage, register: Register | None = None) -> Register:
        reference = weakref.ref(storage)
        self._storages[id(reference)] = reference, (register := register or self.allocate())
        return register

    def find_storage(self, reference: weakref.ref[Storage]) -> Register | None:
        return self._storages.get(id(reference), (None, None))[1]

    def storage(self, reference: weakref.ref[Storage]) -> Register:
        if (register := self.find_storage(reference)) is None:
            raise unknown_tensor()
        return register

    def live_storages(self) -> frozenset[int]:
        """Of those that the run has made."""
        made = (x for x in self._storages.values() if x[1].index >= self.given)
        return frozenset(register.index for reference, register in made if reference())

    def let_go(self) -> None:
        self._known.clear()
        self.containers.clear()

    def argument(self, value: Any) -> Template:
        """For a live call. A container is taken as it is now, since the run may yet change it."""
        kind, known = type(value), len(self.containers)
        if kind in (list, tuple, dict):
            items = tuple(map(self.argument, places.contents_of(value)))
            if kind is tuple:
                return Frozen(kind, items)
            return NewObject(self.allocate(), kind, items, (), (), None)
        size, template = self.size, self.template(value)
        if len(self.containers) > known:
            del self.containers[known:]
            self._known = {
                key: (hold, register)
                for key, (hold, register) in self._known.items()
                if register.index < size or isinstance(hold, weakref.ref)
            }
        return template

    def template(self, value: Any) -> Template:
        kind: Any = type(value)
        if kind is Tracked:
            return value.register if value.is_open else Constant(value.raw)
        if opaque.is_constant(value) or opaque.is_value(value):
            return Constant(value)
        if issubclass(kind, type | types.ModuleType):
            return Constant(value)
        if kind is Storage:
            return self.storage(weakref.ref(value))
        if register := self.find(value):
            return register
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if kind is slice:
            return Frozen(kind, tuple(map(self.template, (value.start, value.stop, value.step))))
        if issubclass(kind, tuple | frozenset) and not getattr(value, "__dict__", None):
            return Frozen(kind, tuple(map(self.template, places.contents_of(value))))
        if opaque.native_base(kind) in _REBUILT and not getattr(value, "maxlen", None):
            return self._object(value)
        raise NotReplayableError(
            f"it passes on a new {kind.__name__}, which a replay cannot make again"
        )

    def _tensor(self, tensor: torch.Tensor) -> Template:
        if type(tensor) is torch.Tensor and not tensor.requires_grad:
            return HostCopy(self.add(tensor), tensor.clone())
        if type(tensor) is not LazyTPUTensor or has_attributes(tensor):
            raise NotReplayableError(
                "it passes on a new tensor that has a subclass, attributes or gradients on the CPU"
            )
        storage, layout, offset = ref_of(tensor)
        made = NewTensor(self.add(tensor), self.storage(weakref.ref(storage)), layout, offset)
        if not tensor.is_leaf:
            self.attached.append(weakref.ref(tensor))
        elif tensor.requires_grad:
            return NewLeaf(made, self.template(tensor.grad))
        return made

    def _object(self, value: Any) -> Template:
        kind: Any = type(value)
        register = self.add(value)
        descriptors = opaque.fields_of(kind) + [_FACTORY] * issubclass(
            kind, collections.defaultdict
        )
        fields = tuple(
            (each, self.template(places.FIELD.read(value, each))) for each in descriptors
        )
        contents: tuple[Template, ...] = ()
        if places.base_of(value):
            self.containers.append(value)
            contents = tuple(map(self.template, places.contents_of(value)))
        if (reader := opaque.namespace_reader(value)) is None:
            return NewObject(register, kind, contents, (), fields, None)
        self.containers.append(namespace := reader(value))
        home = self.add(namespace)
        attributes = tuple((name, self.template(each)) for name, each in namespace.items())
        return NewObject(register, kind, contents, attributes, fields, home)


def unknown_tensor(site: Any = None) -> NotReplayableError:
    return NotReplayableError(
        "it uses a tensor that no argument, closure or global leads to",
        "Pass that tensor as an argument.",
        site,
    )


def is_generator(value: Any) -> bool:
    return issubclass(type(value), torch._C.Generator)
