"""A run's guards, which follow its reads again from a new call.

Each object that was there before the call is a node, with the read that first led to it. Only
constants are held by identity, so a new batch, layer or optimizer state of the same form passes.
"""

import collections
import functools
import gc
import re
import types
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lazytpu.execute import barrier
from lazytpu.ir import Layout, locations
from lazytpu.record.objects import dtensors
from lazytpu.record.objects.storages import freed_layout
from lazytpu.record.sparse import entries
from lazytpu.record.tensor import REF_ATTRIBUTE, LazyTPUTensor, ref_of
from lazytpu.replay import frames, kinds, refuse
from lazytpu.replay.plans.code import Code, Register, define, lines

#: In a path, what follows this starts from a variable. What precedes it only led to its function.
VARIABLE = "\0"
HELPERS = {
    **{"dereference": weakref.ref.__call__, "referents": gc.get_referents},
    **{"MISSING": kinds.MISSING, "contents_of": kinds.contents_of, "field": kinds.FIELD.read},
    **{"form_of": kinds.form_of, "namespace_of": kinds.namespace_of, "packed": kinds.packed},
    "members_of": kinds.members_of,
}
_IN_MODULE = re.compile(r"(?:\._\w+s|\['_\w+s'\])\['(\w+)'\]")
MOST_NODES = 300_000
#: It is chance if two paths lead to the same one of these, and nothing can tell.
_TRANSIENT = (tuple, frozenset, slice, types.MethodType, types.BuiltinMethodType)
IS_OTHER, DIFFERS, _OTHER_TYPE = "{0} is not {1}", "{0} != {1}", "type({0}) is not {1}"
_LOOKUPS = ("{0}[{1}]", "{1} in {0}", "{1} not in {0}")
_HOST_SCALAR = "{0}.dtype is not {1} or {0}.ndim or not {0}.is_cpu"
Guard = tuple[str, int, Any, int | None]
"""A source in which `{0}` is a node's object and `{1}` an operand, that node, that operand, and the
node that gets the source's value. Without the last, the guard fails if the value is true."""


class GuardSet:
    """Its first three nodes are the call's arguments, its keywords, and the function."""

    def __init__(self) -> None:
        self.guards, self.paths = list[Guard](), list[str]()
        #: The nodes whose objects must all differ, and those whose objects `check` returns.
        self.distinct, self.wanted = set[Register](), list[Register]()

    def check(self, given: Sequence[Any]) -> dict[int, Any] | None:
        """The wanted objects, by their nodes, if all guards hold."""
        try:
            with torch._C.DisableTorchFunctionSubclass():  # or each getter would look for it
                return dict(zip(self.wanted, self._function(*given), strict=True))
        except Exception:  # a guard has returned nothing, or met an object of another kind
            return None

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        """All the guards as one function. A read that one guard uses is written into that guard."""
        named = {*self.wanted, *(x for _, _, x, _ in self.guards if type(x) is Register)}
        # Half of a model's objects are tables of hooks, which only have to be empty.
        tables = {node for _, node, x, _ in self.guards if x is collections.OrderedDict} - named
        tables &= {node for source, node, _, _ in self.guards if source == "{0}"}
        tables -= {node for source, node, _, _ in self.guards if source not in ("{0}", _OTHER_TYPE)}
        unique = {(x[0], x[1], id(x[2]), x[3]): x for x in self.guards}
        for _, node, key, _ in (x for x in self.guards if x[0] == "{0}[{1}]"):
            unique.pop(("{1} not in {0}", node, id(key), None), None)  # the read shows that
        guards = [x for x in unique.values() if x[1] not in tables or x[0] == "{0}"]
        distinct, body = [node for node in sorted(self.distinct) if node not in tables], []
        uses = collections.Counter(x[1] for x in guards for _ in range(x[0].count("{0}")))
        uses.update([*named, *distinct] * 2)
        inlined: dict[int, Code] = {}
        for source, node, operand, target in guards:
            if type(operand) is Register:
                operand = Code(f"n{operand}")
            elif source in _LOOKUPS and type(operand) is str and operand.isidentifier():
                operand = Code(repr(operand))  # a literal takes a sixth of a global's bytecode
            code = Code(source, inlined.get(node) or Code(f"n{node}"), operand)
            if target is not None and uses[target] == 1 and node not in inlined:
                inlined[target] = code
            else:
                body.append(Code("if {}: return" if target is None else f"n{target} = {{}}", code))
        ids, found = ("".join(f"n{x}, " for x in nodes) for nodes in (distinct, self.wanted))
        body.append(Code(f"if len(set(map(id, ({ids})))) == {len(distinct)}: return ({found})"))
        return define("n0, n1, n2", lines(body), **HELPERS)

    def failure(self, given: Sequence[Any]) -> tuple[int, str]:
        """How many guards hold, in the order of the run's reads, and what the next one finds."""
        found, names = dict(enumerate(given)), functools.cache(lambda x: describe(self.paths[x]))
        for i, (source, node, operand, target) in enumerate(self.guards):
            is_alias = type(operand) is Register
            try:
                value = _evaluator(source)(found.get(node), found[operand] if is_alias else operand)
            except Exception:
                return i, f"{names(node)} changed" if target is None else f"{names(target)} is gone"
            if target is not None:
                found[target] = value
            elif value and is_alias and " is not " in source:
                return i, f"{names(node)} is no longer {names(operand)}"
            elif value and source.startswith("{1}") and type(operand) is str:
                return i, f"{describe(f'{self.paths[node]}.{operand}')} came or went"
            elif value:
                return i, f"{names(node)} changed{_transition(source, operand, found[node])}"
        first: dict[int, int] = {}
        for node in sorted(self.distinct):
            if (other := first.setdefault(id(found[node]), node)) != node:
                return len(self.guards), f"{names(node)} is now {names(other)} too"
        return 0, "what it reads changed"


@functools.cache
def _evaluator(source: str) -> Callable[[Any, Any], Any]:
    return eval(f"lambda a, b: {source.format('a', 'b')}", dict(HELPERS))


def describe(path: str) -> str:
    path = _IN_MODULE.sub(r".\1", path.rpartition(VARIABLE)[2])
    return f"`{locations.clipped(locations.printable(path), 120)}`"


def _transition(source: str, expected: Any, found: Any) -> str:
    """For a guard that compares a plain value, a type or a layout."""
    if not source.startswith(("{0} is", "{0} !=", "type(", "{0}[1]")):
        return ""
    shown = []
    for x in expected, _evaluator(source.split()[0])(found, None):
        if isinstance(x, type | Layout) or type(x) in (type(None), bool, int, float, str):
            text = str(x.type) if isinstance(x, Layout) else getattr(x, "__name__", repr(x))
            shown.append(locations.clipped(locations.printable(text), 40))
    return " from {} to {}".format(*shown) if shown[1:] else ""


class Node(NamedTuple):
    register: Register
    value: Any
    path: str

    def __str__(self) -> str:
        return describe(self.path)


class GuardBuilder:
    def __init__(self, given: Sequence[Any]) -> None:
        """`given` is a list of arguments, a dictionary of them, and the function."""
        self.built, self._reads, self._classes = GuardSet(), dict[Any, Node](), set[type]()
        #: By id. Constants and plain values are among them only once something is read from them.
        self.objects: dict[int, Node] = {}
        #: The tensors on the device, each with its window, version and `grad_fn` as it was found.
        self.tensors: dict[Register, tuple[Node, Any, int | None, Any]] = {}
        #: The same for each `DTensor` and sparse tensor, with its state in place of a window.
        self.holders: list[tuple[Node, Any, int | None, Any]] = []
        #: The registers of each storage and of its first tensor, by the id of its weak reference.
        self.storages: dict[int, tuple[Register, Register, weakref.ref[Any]]] = {}
        #: The arrays and the tensors on the CPU, and the versions of those that have one.
        self.on_host: list[Any] = []
        self.host_versions: dict[int, int] = {}
        self.offsets: list[Node] = []
        roots = list(map(self._node, given, ("args", "kwargs", "fn")))
        self.objects.update({id(node.value): node for node in roots[:2]})
        self._identify(roots[2])

    def node(self, value: Any) -> Node | None:
        return self.objects.get(id(value))

    def hold(self, value: Any, if_known: bool = False) -> None:
        """For what a cache or the runtime may know by its identity."""
        if node := self.node(value):
            self.check(node, DIFFERS if type(value) is tuple else IS_OTHER, value)
        elif type(value) is tuple:
            for item in value:
                self.hold(item)
        elif type(value).__name__ == "DTensorSpec":  # a cache compares it by its fields
            self.hold(value.mesh, if_known=True)
        elif not (if_known or kinds.is_value(value) or kinds.is_constant(value)):
            refuse(f"it asks a cache for a new {type(value).__name__}")

    def check(self, node: Node, source: str, operand: Any = None) -> None:
        """The guard fails if `source` is true."""
        self.built.guards.append((source, node.register, operand, None))

    def check_value(self, node: Node) -> None:
        if kinds.is_zero_or_nan(node.value):
            return self.check(node, "repr({0}) != {1}", repr(node.value))
        self.check(node, DIFFERS, node.value)

    def root(self, value: Any, path: str) -> Node:
        """For what a new call reaches as surely as this one: a module's globals, or a class."""
        if (node := self._reads.get(id(value))) is None:
            node = self._reads[id(value)] = self._node(value, path)
            self.built.guards.append(("{1}", node.register, value, node.register))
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
        node = self.read(parent, source, _evaluator(source)(parent.value, None))
        if type(node.value) in kinds.VARIABLE:
            self.check_value(node)
        return node.value

    def step(self, parent: Node, source: str, value: Any, label: str = "", key: Any = None) -> Node:
        """A node on the way to others, of which nothing is checked."""
        if len(self.built.paths) > MOST_NODES:
            refuse(f"it reaches too many objects, by {parent}")
        node = self._node(value, parent.path + label)
        self.built.guards.append((source, parent.register, key, node.register))
        return node

    def _node(self, value: Any, path: str) -> Node:
        self.built.paths.append(path)
        return Node(Register(len(self.built.paths) - 1), value, path)

    def _identify(self, node: Node, is_root: bool = False) -> None:
        value = node.value
        kind: Any = type(value)
        if kind in kinds.VARIABLE:
            return self.check(node, _OTHER_TYPE, kind)
        if kinds.is_constant(value):
            return None if is_root else self.check(node, IS_OTHER, value)
        if frames.is_runtime_class(kind) and not issubclass(kind, torch.Tensor):
            return None
        if first := self.node(value):
            return self.check(node, IS_OTHER, first.register)
        self.check(node, _OTHER_TYPE, kind)
        if kinds.is_value(value):
            self.check_value(node)
            if not kind.__dictoffset__:
                return None
        elif kind not in _TRANSIENT and not issubclass(kind, LazyTPUTensor):  # its storage is
            self.built.distinct.add(node.register)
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
        if frames.is_runtime_class(cls):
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
        version = kinds.version_of(tensor)
        if tensor.requires_grad:
            self.check(node, "not {0}.is_leaf" if tensor.is_leaf else "{0}.is_leaf")
        if dtensors.is_dtensor(tensor):  # its ops look inside it unseen
            self.read(node, "{0}._local_tensor", tensor._local_tensor, ".to_local()")
        elif entries.is_ours(tensor):
            members = self.step(node, "members_of({0})", kinds.members_of(tensor))
            for place, member in enumerate(members.value):
                self.read(members, "{0}[{1}]", member, f" (its part {place})", place)
        if dtensors.is_dtensor(tensor) or entries.is_ours(tensor):
            self.holders.append((node, kinds.state_of(tensor), version, tensor.grad_fn))
        if not isinstance(tensor, LazyTPUTensor):
            if kinds.is_host_tensor(tensor) and version is not None:
                self.host_versions[id(tensor)] = version
            if tensor.is_cpu and not tensor.dim():  # an optimizer has one for each parameter
                return self.check(node, _HOST_SCALAR, tensor.dtype)
            return self.check(node, "form_of({0}) != {1}", kinds.form_of(tensor))
        storage, layout, offset = window = ref_of(tensor)
        self.tensors[node.register] = node, window, version, tensor.grad_fn
        ref = self.step(node, f"{{0}}.{REF_ATTRIBUTE}", window)
        self.check(ref, "{0}[1] is not {1}", layout)
        self.guard_storage(self.step(ref, "{0}[0]", storage, ".untyped_storage()"), node.register)
        if layout is not storage.layout:
            self.offsets.append(self.step(ref, "{0}[2]", offset, ".storage_offset()"))

    def guard_storage(self, node: Node, tensor: Register) -> None:
        """Tensors are distinct if their storages are, so only those that share one are compared."""
        storage, reference = node.value, weakref.ref(node.value)
        own = node.register, tensor, reference
        first, owner, _ = self.storages.setdefault(id(reference), own)
        if first != node.register:
            self.built.distinct |= {owner, tensor}
            return self.check(node, IS_OTHER, first)
        self.built.distinct.add(node.register)
        self.check(node, "{0}.layout is not {1}", storage.layout)
        if layout := freed_layout(storage):
            self.check(node, "{0}.buffer.layout is not {1}", layout)
        if not storage.is_checked:  # or the tape would keep what the step overwrites
            self.check(node, "{0}.is_checked")
        if barrier.executor.shards:
            self.check(node, "getattr({0}, 'mark', None) != {1}", getattr(storage, "mark", None))

    def tensors_written(self, storages: Container[int]) -> list[Register]:
        """The given tensors on these storages whose versions have moved."""
        ids = {id(x()) for register, _, x in self.storages.values() if register in storages}
        written = [x for x in self.tensors.values() if id(x[1][0]) in ids] + self.holders
        return [x[0] for x, _, old, _ in written if old not in (None, kinds.version_of(x.value))]
