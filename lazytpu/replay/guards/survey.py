"""Finds every object that a call may read, before it runs.

It starts from the arguments, the function and the globals that its lines name, and follows each
attribute, item and closure that they mention. Whatever they could reach, it reaches.
"""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from lazytpu.execute import barrier
from lazytpu.record.tensor import (
    REF_ATTRIBUTE,
    LazyTPUTensor,
    has_attributes,
    instance_dict,
    ref_of,
)
from lazytpu.replay import origins
from lazytpu.replay.guards import bytecode, opaque, places
from lazytpu.replay.guards.bytecode import End
from lazytpu.replay.guards.checks import VARIABLE, Check, Guards, Node
from lazytpu.replay.guards.mentions import WHOLE, Mentions, Use
from lazytpu.replay.guards.tree import Slot, Tree

#: A longer container of plain values is compared as one string of bytes.
_LONGEST_UNPACKED = 64
#: An optimizer's groups are read by key, and only the optimizer reads its rates.
_GROUPS, _GROUP = Use({End.READ}), Use({End.READ})
_STEPPED = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_IMMUTABLE_TYPE = 1 << 8
_CELL = vars(types.CellType)["cell_contents"]
_attribute = functools.cache(operator.attrgetter)
_first, _second, _third = map(operator.itemgetter, range(3))


@dataclass
class Movement:
    """Which floats and offsets have been seen to change between calls, by their paths."""

    paths: set[str] = field(default_factory=set)
    latest: dict[str, str] | None = field(default_factory=dict)
    """Their last values. `None` keeps `paths` as it is."""

    def includes(self, node: Node) -> bool:
        path, value = node.path, repr(node.value)
        if self.latest is not None:
            if self.latest.get(path, value) != value:
                self.paths.add(path)
            self.latest[path] = value
        return path in self.paths


class Survey(Tree):
    def __init__(
        self, given: Sequence[Any], mentions: Mentions, movement: Movement, unused: Container[Any]
    ) -> None:
        """`given` is a list of arguments, a dictionary of them, and the function."""
        self._mentions, self._movement = mentions, movement
        super().__init__(given)
        #: The dictionaries that may gain keys.
        self.namespaces: list[Node] = []
        #: What the call must leave as it is, since a replay could not change it.
        self.probes: list[Node] = []
        #: The floats and offsets that are inputs of a replay, and not guarded.
        self.floats: list[Node] = []
        self.offsets: list[Node] = []

        for root, keys in zip(self.nodes[:2], (range(len(given[0])), given[1]), strict=True):
            self._leaf(root, tuple if keys is given[1] else len, Check.EQUAL)
            for key in keys:
                if key not in unused:
                    self._item(root, key, WHOLE, f"[{key!r}]")
        self._queue.append((self.nodes[2], WHOLE))
        for namespace, uses in mentions.globals.values():
            root = self._root(namespace, str(namespace.get("__name__")))
            for name, use in uses.items():
                self._item(root, name, use, VARIABLE + name)
        for name in mentions.imports & sys.modules.keys():
            self._queue.append((self._root(sys.modules[name], name), WHOLE))
        while self._queue:
            self._visit(*self._queue.popleft())
        self.guards = Guards(self.nodes, len(given))

    def _visit(self, node: Node, use: Use) -> None:
        value, kind = node.value, type(node.value)
        if kind is operator.attrgetter or value is getattr:
            self._mentions.add_reader(value)
        if kind is int and use.is_only(End.ADD, End.COUNT):
            self._leaf(node, type)
        elif issubclass(kind, float) and opaque.is_value(value):
            self._float(node)
        elif opaque.is_constant(value) or opaque.is_value(value):
            node.check = Check.SAME if opaque.is_constant(value) else Check.EQUAL
            if node.check is Check.EQUAL:
                self._leaf(node, type)
        elif issubclass(kind, type | types.ModuleType):
            node.check = Check.SAME
            if issubclass(kind, type):
                self._class(value)
            elif not origins.is_muted(value.__name__) and self._is_new(value, use):
                self._module(value, use)
        elif node.depth <= 2 and node.label[0:1] != "[" and opaque.is_plain_function(value):
            node.check = Check.SAME  # a member of a module or class
        elif origins.is_muted(kind.__module__):
            self._leaf(node, type)
        else:
            self._object(node, use)

    def _float(self, node: Node) -> None:
        if self._is_new(node):
            self._leaf(node, type)
            if self._movement.includes(node):
                self.floats.append(node)
            elif node.value == 0 or node.value != node.value:
                self._leaf(node, repr, Check.EQUAL)
            else:
                node.check = Check.EQUAL

    def _module(self, module: types.ModuleType, use: Use) -> None:
        namespace = vars(module)
        root, uses = self._root(namespace, module.__name__), dict(use.attributes)
        if End.READ in use.ends:
            is_users = origins.of_file(namespace.get("__file__") or "") is origins.Origin.USER
            uses |= self._wanted(namespace, is_users and object in self._mentions.reflected)
        for name, inner in uses.items() if module is not sys else ():
            self._item(root, name, inner, f".{name}")

    def _wanted(self, namespace: Any, wants_all: bool) -> dict[str, Use]:
        if wants_all:
            return {name: WHOLE for name in namespace if not str(name).startswith("__")}
        known = self._mentions.attributes
        return {
            name: use
            for name, value in list(namespace.items())
            if (use := known.get(name)) and (not use.is_only(End.CALL) or opaque.may_call(value))
        }

    def _class(self, cls: type) -> None:
        for base in cls.__mro__:
            is_fixed = base.__flags__ & _IMMUTABLE_TYPE or origins.is_muted(base.__module__)
            if is_fixed or not self._is_new(base):
                continue
            root, members = self._root(base, base.__name__), vars(base)
            namespace = self._edge(root, vars)
            self._leaf(namespace, len, Check.EQUAL)
            has_run = {k: WHOLE for k, v in members.items() if self._has_run(v)}
            wants_all = object in self._mentions.reflected and opaque.is_users(base)
            for name, use in (self._wanted(members, wants_all) | has_run).items():
                node = self._edge(namespace, operator.getitem, f".{name}", name)
                self._slot(root, places.IN_CLASS, name, use, node)

    def _has_run(self, function: Any) -> bool:
        """Methods such as `__call__` run without being named."""
        while type(function) is types.FunctionType:
            if id(function.__code__) in self._mentions.code:
                return True
            function = vars(function).get("__wrapped__")
        return False

    def _object(self, node: Node, use: Use) -> None:
        value = node.value
        if type(value) in (dict, OrderedDict) and not value and End.READ in use.ends:
            return self._empty(node)
        if not opaque.is_transient(value):
            node = self._first(node)
        if self._is_new(node):
            self._leaf(node, type)
            self._class(type(value))
            if isinstance(value, torch.Tensor):
                self._tensor(node)
            elif type(value) is types.FunctionType:
                self._function(node)
            else:
                for reader, label in opaque.parts(value):
                    self._follow(node, reader, label)
                for reader, check in opaque.probes(value, node.path):
                    self.probes.append(self._leaf(node, reader, check))
            self._attributes(node)
        if places.base_of(value) and self._is_new(node, use):
            self._container(node, use)

    def _empty(self, node: Node) -> None:
        """Half of a model's objects are empty tables of hooks, so one check must do for each."""
        first = self.objects.setdefault(id(node.value), node)
        if first is not node:
            node.check = first
        elif self._is_new(node, WHOLE):
            self._leaf(node, len)
            self.namespaces.append(node)

    def _attributes(self, node: Node) -> None:
        value, reflected = node.value, self._mentions.reflected
        wants_all = type(value) in reflected or object in reflected
        wants_all = wants_all and not isinstance(value, (*_STEPPED, torch.Tensor))
        for descriptor in opaque.fields_of(type(value)):
            name = descriptor.__name__
            if use := WHOLE if wants_all else self._mentions.attributes.get(name):
                self._field(node, descriptor, use, f".{name}")
        if (reader := opaque.namespace_reader(value)) is None:
            return
        if isinstance(value, LazyTPUTensor):
            if node.reader is _attribute("grad") and not has_attributes(value):
                return
            reader = instance_dict
        namespace = self._edge(node, reader)
        if (first := self.objects.setdefault(id(namespace.value), namespace)) is not namespace:
            namespace.check, namespace = first, first
        self._leaf(namespace, tuple, Check.EQUAL, ".__dict__")
        self.namespaces.append(namespace)
        wanted = self._wanted(namespace.value, wants_all)
        if "__wrapped__" in namespace.value:
            wanted["__wrapped__"] = WHOLE
        for name, use in wanted.items():
            is_groups = name == "param_groups" and isinstance(value, torch.optim.Optimizer)
            if name != REF_ATTRIBUTE or not isinstance(value, LazyTPUTensor):
                self._item(namespace, name, _GROUPS if is_groups else use, f".{name}")

    def _function(self, node: Node) -> None:
        function, code = node.value, self._leaf(node, _attribute("__code__")).value
        if id(code) not in self._mentions.code:
            return
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._follow(node, _attribute(name), f".{name}")
        uses = self._mentions.cells.get(code.co_filename, {})
        for position, name in enumerate(code.co_freevars):
            if name in uses:
                closure = self._edge(node, _attribute("__closure__"))
                cell = self._first(self._edge(closure, operator.getitem, "", position))
                self._field(cell, _CELL, uses[name], VARIABLE + name)

    def _tensor(self, node: Node) -> None:
        tensor = node.value
        self._described(node, "requires_grad")
        if "_version" in self._mentions.attributes and not tensor.is_inference():
            self._leaf(node, _attribute("_version"), Check.EQUAL, "._version")
        if not isinstance(tensor, LazyTPUTensor):
            self._leaf(node, opaque.form_of, Check.EQUAL)
            return
        if tensor.requires_grad:
            self._leaf(node, _attribute("is_leaf"), label=".is_leaf")
        if tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None):
            for name in ("grad", "_backward_hooks", "_post_accumulate_grad_hooks"):
                self._described(node, name)
        ref = self._edge(node, ref_of)
        self.slots[id(node)] = Slot(node, places.DATA, None, ref)
        layout = self._leaf(ref, _second).value
        storage = self._first(self._edge(ref, _first, ".untyped_storage()"))
        self._leaf(storage, _attribute("layout"))
        if barrier.executor.shards:
            self._leaf(storage, opaque.mark_of, Check.EQUAL, ".sharding")
        if layout is not storage.value.layout:
            offset = self._edge(ref, _third, ".storage_offset()")
            if self._movement.includes(offset):
                self.offsets.append(offset)
            else:
                offset.check = Check.EQUAL

    def _described(self, tensor: Node, name: str) -> None:
        node = self._edge(tensor, _attribute(name), f".{name}")
        self._slot(tensor, places.FIELD, vars(torch._C.TensorBase)[name], WHOLE, node)

    def _container(self, node: Node, use: Use) -> None:
        value, base = node.value, places.base_of(node.value)
        if base is list and use.is_only(End.APPEND):
            self.slots[id(node), places.TAIL] = Slot(node, places.TAIL, None)
            return
        is_keyed = base is list or issubclass(base, dict)
        is_by_key = is_keyed and opaque.is_stock(value) and not (use.ends or use.attributes)
        if use is _GROUP and base is dict:
            uses = dict.fromkeys(self._mentions.strings & value.keys(), WHOLE)
            self.namespaces.append(node)
        elif is_by_key and bytecode.ANY not in use.items:
            uses = {k: v for k, v in use.items.items() if base is not list or type(k) is int}
        else:
            is_alike = is_by_key and len(use.items) == 1
            inner = _GROUP if use is _GROUPS else use.items[bytecode.ANY] if is_alike else WHOLE
            return self._contents(node, inner)
        for key, inner in uses.items():
            self._item(node, key, inner, f"[{key!r}]")

    def _contents(self, node: Node, use: Use) -> None:
        value, base = node.value, places.base_of(node.value)
        size = base.__len__(value)
        if size > _LONGEST_UNPACKED and opaque.packed(value):
            self.probes.append(self._leaf(node, opaque.packed, Check.EQUAL))
        elif issubclass(base, dict) and all(type(key) in (str, int) for key in base.keys(value)):
            keys = self._leaf(node, opaque.keys_reader(value) if size else len, Check.EQUAL).value
            self.namespaces.append(node)
            for key in keys or ():
                self._item(node, key, use, f"[{key!r}]")
        else:
            listed = node if base in (list, tuple) else self._edge(node, places.contents_of)
            self._leaf(listed, (list if listed is not node else base).__len__, Check.EQUAL)
            if base not in (tuple, frozenset):
                self.slots[id(node), places.CONTENTS] = Slot(node, places.CONTENTS, None)
            use = use if listed is node else WHOLE
            for i in range(2 * size if issubclass(base, dict) else size):
                reader = tuple.__getitem__ if base is tuple else list.__getitem__
                self._queue.append((self._edge(listed, reader, f"[{i}]", i), use))
