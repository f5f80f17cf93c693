"""Builds a run's guards as the run reads.

Each object that was there before the call is a node, with the read that first led to it. Only
constants are held by identity, so a new batch, layer or optimizer state of the same form passes.
"""

from __future__ import annotations

import types
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lazytpu.execute import barrier
from lazytpu.record.tensor import REF_ATTRIBUTE, LazyTPUTensor, ref_of
from lazytpu.replay import origins
from lazytpu.replay.guards import kinds
from lazytpu.replay.guards.guard_set import HELPERS, Guard, GuardSet, describe
from lazytpu.replay.plans.code import Register
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape.storage import Ref, Storage

MOST_NODES = 300_000
#: It is chance if two paths lead to the same one of these, and nothing can tell.
_TRANSIENT = (tuple, frozenset, slice, types.MethodType, types.BuiltinMethodType)


class Node:
    __slots__ = ("index", "path", "register", "value")

    def __init__(self, index: int, value: Any, path: str) -> None:
        self.index, self.value, self.path, self.register = index, value, path, Register(index)


class GivenTensor(NamedTuple):
    """On the device, as the run found it."""

    node: Node
    window: Ref
    version: int | None
    history: Any


class GuardBuilder:
    def __init__(self, given: Sequence[Any]) -> None:
        """`given` is a list of arguments, a dictionary of them, and the function."""
        self._guards: list[Guard] = []
        self._paths: list[str] = []
        self._distinct: list[int] = []
        self._reads: dict[Any, Node] = {}
        self._owners: dict[weakref.ref[Storage], Node] = {}
        self._classes: set[type] = set()
        #: By id. Constants and plain values are among them only once something is read from them.
        self.objects: dict[int, Node] = {}
        self.tensors: list[GivenTensor] = []
        #: By the id of a storage's weak reference, which outlasts the storage on the tape.
        self.storages: dict[int, Node] = {}
        self.on_host: list[Node] = []
        self.host_versions: dict[Node, int] = {}
        self.offsets: list[Node] = []
        roots = list(map(self._node, given, ("args", "kwargs", "fn")))
        self.objects.update({id(node.value): node for node in roots[:2]})
        self._identify(roots[2])

    def finish(self) -> GuardSet:
        return GuardSet(self._guards, self._paths, [*dict.fromkeys(self._distinct)])

    def hold(self, value: Any, if_known: bool = False) -> None:
        """For what a cache or the runtime may know by its identity."""
        if node := self.objects.get(id(value)):
            if type(value) is tuple:
                return self.check(node, "{0} != {1}", value)
            self.check(node, _IS, value)
        elif type(value) is tuple:
            for item in value:
                self.hold(item)
        elif not (if_known or kinds.is_value(value) or kinds.is_constant(value)):
            raise NotReplayableError(f"it asks a cache for a new {type(value).__name__}")

    def check(self, node: Node, source: str, operand: Any = None) -> None:
        """The guard fails if `source` is true."""
        self._guards.append(Guard(source, node.index, operand, None))

    def check_value(self, node: Node) -> None:
        value = node.value
        if isinstance(value, float | complex) and (not value or value != value):
            return self.check(node, "repr({0}) != {1}", repr(value))
        self.check(node, "{0} != {1}", value)

    def root(self, value: Any, path: str) -> Node:
        """For what a new call reaches as surely as this one: a module's globals, or a class."""
        if (node := self._reads.get(id(value))) is None:
            node = self._reads[id(value)] = self._node(value, path)
            self._guards.append(Guard("{1}", node.index, value, node.index))
            self._identify(node, is_root=True)
            node = self._reads[id(value)] = self.objects.setdefault(id(value), node)
        return node

    def read(self, parent: Node, source: str, value: Any, label: str, key: Any = None) -> Node:
        """Guards the form of `value`, which `source` gives. A variable's value is left open."""
        if (node := self._reads.get(name := (parent.index, source, key))) is None:
            node = self._reads[name] = self.step(parent, source, value, label, key)
            self._identify(node)
        return self.objects.get(id(node.value), node)

    def follow(self, parent: Node, source: str) -> Any:
        """`read`, for an object that C code takes out of another, and so with its value pinned."""
        value = eval(source.format("parent"), dict(HELPERS), {"parent": parent.value})
        node = self.read(parent, source, value, "")
        if type(value) in kinds.VARIABLE:
            self.check_value(node)
        return node.value

    def check_version(self, node: Node) -> None:
        first = next((x.version for x in self.tensors if x.node is node), node.value._version)
        self.check(node, "{0}._version != {1}", first)

    def step(self, parent: Node, source: str, value: Any, label: str = "", key: Any = None) -> Node:
        """A node on the way to others, of which nothing is checked."""
        if len(self._paths) > MOST_NODES:
            raise NotReplayableError(f"it reaches too many objects, by {describe(parent.path)}")
        node = self._node(value, parent.path + label)
        self._guards.append(Guard(source, parent.index, key, node.index))
        return node

    def _node(self, value: Any, path: str) -> Node:
        self._paths.append(path)
        return Node(len(self._paths) - 1, value, path)

    def _identify(self, node: Node, is_root: bool = False) -> None:
        value = node.value
        kind: Any = type(value)
        if kind in kinds.VARIABLE:
            return self.check(node, "type({0}) is not {1}", kind)
        if kinds.is_constant(value):
            return None if is_root else self.check(node, "{0} is not {1}", value)
        if origins.is_runtime_class(kind) and not issubclass(kind, torch.Tensor):
            return None
        if (first := self.objects.get(id(value))) is not None:
            return self.check(node, "{0} is not {1}", first.register)
        self.check(node, "type({0}) is not {1}", kind)
        if kinds.is_value(value):
            self.check_value(node)
            if not kind.__dictoffset__:
                return None
        elif kind not in _TRANSIENT and not issubclass(kind, LazyTPUTensor):  # see `_storage`
            self._distinct.append(node.index)
        self.objects[id(value)] = node
        self.guard_class(kind)
        if kind is np.ndarray or kinds.is_host_tensor(value):
            self.on_host.append(node)
        if issubclass(kind, torch.Tensor):
            self._tensor(node)
        elif kind is types.MethodType:
            self.read(node, "{0}.__func__", value.__func__, "")
            self.read(node, "{0}.__self__", value.__self__, "")
        elif kind in (types.BuiltinMethodType, types.MethodWrapperType):
            self.check(node, "{0}.__name__ != {1}", value.__name__)
            self.read(node, "{0}.__self__", value.__self__, "")

    def guard_class(self, cls: type) -> None:
        """Guards the special methods, which C code calls with no instruction naming them."""
        if cls in self._classes or cls.__flags__ & kinds.IMMUTABLE_TYPE:
            return
        self._classes.add(cls)
        node = self.root(cls, cls.__name__)
        self.check(node, "{0}.__bases__ != {1}", cls.__bases__)
        if origins.is_runtime_class(cls):
            return
        members = self.step(node, "vars({0})", vars(cls))
        self.check(members, "len({0}) != {1}", len(vars(cls)))
        for name, member in list(vars(cls).items()):
            if name.startswith("__") and (callable(member) or hasattr(type(member), "__get__")):
                self.check(self.step(members, "{0}[{1}]", member, f".{name}", name), _IS, member)
                if not (type(member) is types.FunctionType or kinds.is_constant(member)):
                    self.root(member, f"{cls.__name__}.{name}")
        for base in cls.__bases__:
            self.guard_class(base)

    def _tensor(self, node: Node) -> None:
        tensor = node.value
        self.check(node, "not {0}.requires_grad" if tensor.requires_grad else "{0}.requires_grad")
        if not isinstance(tensor, LazyTPUTensor):
            if kinds.is_host_tensor(tensor) and not tensor.is_inference():
                self.host_versions[node] = tensor._version
            if tensor.is_cpu and not tensor.dim():  # an optimizer has one for each parameter
                return self.check(node, _HOST_SCALAR, tensor.dtype)
            return self.check(node, "form_of({0}) != {1}", kinds.form_of(tensor))
        if tensor.requires_grad:
            self.check(node, "not {0}.is_leaf" if tensor.is_leaf else "{0}.is_leaf")
        storage, layout, offset = window = ref_of(tensor)
        version = None if tensor.is_inference() else tensor._version
        self.tensors.append(GivenTensor(node, window, version, tensor.grad_fn))
        ref = self.step(node, f"{{0}}.{REF_ATTRIBUTE}", window)
        self.check(ref, "{0}[1] is not {1}", layout)
        self._storage(self.step(ref, "{0}[0]", storage, ".untyped_storage()"), node)
        if layout is not storage.layout:
            self.offsets.append(self.step(ref, "{0}[2]", offset, ".storage_offset()"))

    def _storage(self, node: Node, tensor: Node) -> None:
        """Tensors are distinct if their storages are, so only those that share one are compared."""
        storage = node.value
        reference = weakref.ref(storage)
        first = self.storages.setdefault(id(reference), node)
        owner = self._owners.setdefault(reference, tensor)
        if first is not node:
            self._distinct += [x.index for x in (owner, tensor)]
            return self.check(node, _IS, first.register)
        self._distinct.append(node.index)
        self.check(node, "{0}.layout is not {1}", storage.layout)
        if not storage.is_checked:  # or the tape would keep what the step overwrites
            self.check(node, "{0}.is_checked")
        if barrier.executor.shards:
            self.check(node, "getattr({0}, 'mark', None) != {1}", getattr(storage, "mark", None))


_IS = "{0} is not {1}"
_HOST_SCALAR = "{0}.dtype is not {1} or {0}.ndim or not {0}.is_cpu"
