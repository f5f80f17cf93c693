"""Builds a run's guards as the run reads.

Each object that was there before the call is a node, with the read that first led to it. Only
constants are held by identity, so a new batch, layer or optimizer state of the same form passes.
"""

import types
import weakref
from collections.abc import Container, Sequence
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

MOST_NODES = 300_000
#: It is chance if two paths lead to the same one of these, and nothing can tell.
_TRANSIENT = (tuple, frozenset, slice, types.MethodType, types.BuiltinMethodType)
IS_OTHER, DIFFERS = "{0} is not {1}", "{0} != {1}"
_HOST_SCALAR = "{0}.dtype is not {1} or {0}.ndim or not {0}.is_cpu"


class Node(NamedTuple):
    register: Register
    value: Any
    path: str

    def __str__(self) -> str:
        return describe(self.path)


class GuardBuilder:
    def __init__(self, given: Sequence[Any]) -> None:
        """`given` is a list of arguments, a dictionary of them, and the function."""
        self._guards: list[Guard] = []
        self._paths: list[str] = []
        self._distinct: list[Register] = []
        self._reads: dict[Any, Node] = {}
        self._classes: set[type] = set()
        #: By id. Constants and plain values are among them only once something is read from them.
        self.objects: dict[int, Node] = {}
        #: The tensors on the device, each with its window, version and `grad_fn` as it was found.
        self.tensors: dict[Register, tuple[Node, Any, int | None, Any]] = {}
        #: The registers of each storage and of its first tensor, by the id of its weak reference.
        self.storages: dict[int, tuple[Register, Register, weakref.ref[Any]]] = {}
        #: The arrays and the tensors on the CPU, and the versions of those that have one.
        self.on_host: list[Any] = []
        self.host_versions: dict[int, int] = {}
        self.offsets: list[Node] = []
        roots = list(map(self._node, given, ("args", "kwargs", "fn")))
        self.objects.update({id(node.value): node for node in roots[:2]})
        self._identify(roots[2])

    def finish(self) -> GuardSet:
        return GuardSet(self._guards, self._paths, [*dict.fromkeys(self._distinct)])

    def node(self, value: Any) -> Node | None:
        return self.objects.get(id(value))

    def hold(self, value: Any, if_known: bool = False) -> None:
        """For what a cache or the runtime may know by its identity."""
        if node := self.node(value):
            self.check(node, DIFFERS if type(value) is tuple else IS_OTHER, value)
        elif type(value) is tuple:
            for item in value:
                self.hold(item)
        elif not (if_known or kinds.is_value(value) or kinds.is_constant(value)):
            raise NotReplayableError(f"it asks a cache for a new {type(value).__name__}")

    def check(self, node: Node, source: str, operand: Any = None) -> None:
        """The guard fails if `source` is true."""
        self._guards.append(Guard(source, node.register, operand, None))

    def check_value(self, node: Node) -> None:
        if kinds.is_zero_or_nan(node.value):
            return self.check(node, "repr({0}) != {1}", repr(node.value))
        self.check(node, DIFFERS, node.value)

    def check_version(self, node: Node) -> None:
        first = self.tensors[node.register][2] if node.register in self.tensors else None
        self.check(node, "{0}._version != {1}", node.value._version if first is None else first)

    def root(self, value: Any, path: str) -> Node:
        """For what a new call reaches as surely as this one: a module's globals, or a class."""
        if (node := self._reads.get(id(value))) is None:
            node = self._reads[id(value)] = self._node(value, path)
            self._guards.append(Guard("{1}", node.register, value, node.register))
            self._identify(node, is_root=True)
            node = self._reads[id(value)] = self.objects.setdefault(id(value), node)
        return node

    def read(self, parent: Node, source: str, value: Any, label: str = "", key: Any = None) -> Node:
        """Guards the form of `value`, which `source` gives. A variable's value is left open."""
        if (node := self._reads.get(name := (parent.register, source, key, type(key)))) is None:
            node = self._reads[name] = self.step(parent, source, value, label, key)
            self._identify(node)
        return self.node(node.value) or node

    def follow(self, parent: Node, source: str) -> Any:
        """`read`, for an object that C code takes out of another, and so with its value pinned."""
        node = self.read(parent, source, eval(source.format("x"), {**HELPERS, "x": parent.value}))
        if type(node.value) in kinds.VARIABLE:
            self.check_value(node)
        return node.value

    def step(self, parent: Node, source: str, value: Any, label: str = "", key: Any = None) -> Node:
        """A node on the way to others, of which nothing is checked."""
        if len(self._paths) > MOST_NODES:
            raise NotReplayableError(f"it reaches too many objects, by {parent}")
        node = self._node(value, parent.path + label)
        self._guards.append(Guard(source, parent.register, key, node.register))
        return node

    def _node(self, value: Any, path: str) -> Node:
        self._paths.append(path)
        return Node(Register(len(self._paths) - 1), value, path)

    def _identify(self, node: Node, is_root: bool = False) -> None:
        value = node.value
        kind: Any = type(value)
        if kind in kinds.VARIABLE:
            return self.check(node, "type({0}) is not {1}", kind)
        if kinds.is_constant(value):
            return None if is_root else self.check(node, IS_OTHER, value)
        if origins.is_runtime_class(kind) and not issubclass(kind, torch.Tensor):
            return None
        if first := self.node(value):
            return self.check(node, IS_OTHER, first.register)
        self.check(node, "type({0}) is not {1}", kind)
        if kinds.is_value(value):
            self.check_value(node)
            if not kind.__dictoffset__:
                return None
        elif kind not in _TRANSIENT and not issubclass(kind, LazyTPUTensor):  # see `_storage`
            self._distinct.append(node.register)
        self.objects[id(value)] = node
        self.guard_class(kind)
        if kind is np.ndarray or kinds.is_host_tensor(value):
            self.on_host.append(value)
        if issubclass(kind, torch.Tensor):
            self._tensor(node)
        elif kind is types.MethodType:
            self.read(node, "{0}.__func__", value.__func__)
            self.read(node, "{0}.__self__", value.__self__)
        elif kind in (types.BuiltinMethodType, types.MethodWrapperType):
            self.check(node, "{0}.__name__ != {1}", value.__name__)
            self.read(node, "{0}.__self__", value.__self__)

    def guard_class(self, cls: type) -> None:
        """Guards the special methods, which C code calls with no instruction naming them."""
        if cls in self._classes or cls.__flags__ & kinds.IMMUTABLE_TYPE:
            return
        self._classes.add(cls)
        self.check(node := self.root(cls, cls.__name__), "{0}.__bases__ != {1}", cls.__bases__)
        if origins.is_runtime_class(cls):
            return
        members = self.step(node, "vars({0})", vars(cls))
        self.check(members, "len({0}) != {1}", len(vars(cls)))
        for name, member in list(vars(cls).items()):
            if name.startswith("__") and (callable(member) or hasattr(type(member), "__get__")):
                found = self.step(members, "{0}[{1}]", member, f".{name}", name)
                self.check(found, IS_OTHER, member)
                if not (type(member) is types.FunctionType or kinds.is_constant(member)):
                    self.root(member, f"{cls.__name__}.{name}")
        for base in cls.__bases__:
            self.guard_class(base)

    def _tensor(self, node: Node) -> None:
        tensor = node.value
        self.check(node, "not {0}.requires_grad" if tensor.requires_grad else "{0}.requires_grad")
        version = None if tensor.is_inference() else tensor._version
        if not isinstance(tensor, LazyTPUTensor):
            if kinds.is_host_tensor(tensor) and version is not None:
                self.host_versions[id(tensor)] = version
            if tensor.is_cpu and not tensor.dim():  # an optimizer has one for each parameter
                return self.check(node, _HOST_SCALAR, tensor.dtype)
            return self.check(node, "form_of({0}) != {1}", kinds.form_of(tensor))
        if tensor.requires_grad:
            self.check(node, "not {0}.is_leaf" if tensor.is_leaf else "{0}.is_leaf")
        storage, layout, offset = window = ref_of(tensor)
        self.tensors[node.register] = node, window, version, tensor.grad_fn
        ref = self.step(node, f"{{0}}.{REF_ATTRIBUTE}", window)
        self.check(ref, "{0}[1] is not {1}", layout)
        self._storage(self.step(ref, "{0}[0]", storage, ".untyped_storage()"), node.register)
        if layout is not storage.layout:
            self.offsets.append(self.step(ref, "{0}[2]", offset, ".storage_offset()"))

    def _storage(self, node: Node, tensor: Register) -> None:
        """Tensors are distinct if their storages are, so only those that share one are compared."""
        storage, reference = node.value, weakref.ref(node.value)
        first, owner, _ = self.storages.setdefault(
            id(reference), (node.register, tensor, reference)
        )
        if first != node.register:
            self._distinct += [owner, tensor]
            return self.check(node, IS_OTHER, first)
        self._distinct.append(node.register)
        self.check(node, "{0}.layout is not {1}", storage.layout)
        if not storage.is_checked:  # or the tape would keep what the step overwrites
            self.check(node, "{0}.is_checked")
        if barrier.executor.shards:
            self.check(node, "getattr({0}, 'mark', None) != {1}", getattr(storage, "mark", None))

    def tensors_written(self, storages: Container[int]) -> list[Register]:
        """The given tensors on these storages whose versions have moved."""
        return [
            node.register
            for node, window, version, _ in self.tensors.values()
            if self.storages[id(weakref.ref(window[0]))][0] in storages
            and version not in (None, node.value._version)
        ]
