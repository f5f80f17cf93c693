"""Guards what a run reads from the objects that were there before it, and finds what it writes.

Equal reads give equal writes, so a replay needs only the difference that the run has made.
"""

import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from lazytpu.record.tensor import LazyTPUTensor, ref_of
from lazytpu.replay import kinds, refuse
from lazytpu.replay.kinds import FIELD, IN_CLASS, ITEM, MISSING, Place
from lazytpu.replay.observing.registers import GRAD, REQUIRES_GRAD, Part, raw
from lazytpu.replay.plans.code import Register, Statement, as_tuple, call, lines

CELL = vars(types.CellType)["cell_contents"]
#: A longer container of plain values is compared as one string of bytes.
_LONGEST_UNPACKED = 256
#: More than this would take longer to compare than most steps take to record.
_MOST_BYTES = 2**22
_BY_IDENTITY = (object.__hash__, torch.Tensor.__hash__)
_STOCK = (dict, list, tuple, set, frozenset, OrderedDict, defaultdict, deque)
_OTHER_VALUE = "{0} is not {1} and (type({0}) is not type({1}) or {0} != {1})"


@dataclass(eq=False, slots=True)
class _Watch:
    holder: Any
    register: Register
    node: Any
    """`None` for an object that the run has made, and has already stored."""
    place: Place
    #: Once it is guarded whole, its contents at the last `collect`.
    last: list[Any] | None = None
    #: A container's contents before the run's first write.
    first: list[Any] | None = None
    #: What each key that has been read or written holds.
    seen: dict[Any, Any] = field(default_factory=dict)
    #: The keys that have been written since the last `collect`.
    stored: dict[Any, None] = field(default_factory=dict)
    #: All that has been appended, and how much of that has been collected.
    appended: list[Any] = field(default_factory=list)
    collected: int = 0
    #: Whether C code may write what has been read.
    may_change: bool = False

    def before_change(self) -> None:
        if self.first is None and self.place is ITEM:
            self.first = kinds.contents_of(self.holder)

    def is_appended(self, key: Any) -> bool:
        """Whether it is an index past the end of the list as the run found it."""
        is_list = self.place is ITEM and isinstance(self.holder, list)
        return is_list and self.first is not None and key >= len(self.first)


class PythonState(Part):
    def __init__(self) -> None:
        self._watches: dict[tuple[int, Place], _Watch] = {}
        self._windows: dict[int, Any] = {}
        #: By id, what a live call may have changed, and that call. 0 stands for everything.
        self._volatile: dict[int, Any] = {}

    def watch(self, holder: Any, place: Place = ITEM) -> _Watch | None:
        if (name := (id(holder), place)) not in self._watches and (x := self.guards.node(holder)):
            self._watches[name] = _Watch(holder, x.register, x, place)
        return self._watches.get(name)

    def _by_key(self, holder: Any, place: Place = ITEM) -> _Watch | None:
        """Its watch, unless it is unknown or guarded whole."""
        return watch if (watch := self.watch(holder, place)) and watch.last is None else None

    def read(self, place: Place, holder: Any, key: Any, label: str = "") -> Any:
        """What the place holds, or its `Tracked`."""
        if (watch := self._by_key(holder, place)) is None:
            return place.read(holder, key)
        if key not in watch.seen:
            if watch.is_appended(key):
                self.guard_whole(holder)
            if not watch.node or watch.last is not None or (x := self._key(watch, key)) is MISSING:
                return place.read(holder, key)
            watch.seen[key] = self._guard(watch, key, x, label or _label(key))
        watch.may_change |= key is GRAD or key is REQUIRES_GRAD or place is kinds.IN_CONTEXT
        # A scheduler sets a group's rates, and leaves its parameters.
        if self._volatile and watch.seen[key] is not MISSING and key != "params":
            self._refuse_if_volatile(watch, watch.seen[key])
        return watch.seen[key]

    def _guard(self, watch: _Watch, key: Any, operand: Any, label: str) -> Any:
        holder, place, value = watch.holder, watch.place, watch.place.read(watch.holder, key)
        if value is MISSING and place is IN_CLASS:  # the class's guard counts its members
            return value
        if value is MISSING and place is ITEM and isinstance(holder, dict):
            has_key = "{1} in {0}" if type(holder) in _STOCK else "dict.__contains__({0}, {1})"
            self.guards.check(watch.node, has_key, operand)
            return value
        if place is FIELD:
            is_getter = type(key) is types.GetSetDescriptorType and value is not MISSING
            source = f"{{0}}.{key.__name__}" if is_getter else "field({0}, {1})"
        elif place is not ITEM:
            source = "vars({0})[{1}]" if place is IN_CLASS else "{0}.get(MISSING)"
        elif type(holder) in (dict, list, OrderedDict):
            source = "{0}[{1}]"
        else:
            source = ("dict" if isinstance(holder, dict) else "list") + ".__getitem__({0}, {1})"
        found = self.guards.read(watch.node, source, value, label, operand)
        is_variable = type(value) in kinds.VARIABLE and key is not REQUIRES_GRAD
        return self.variables.of(found) if is_variable else value

    def _key(self, watch: _Watch, key: Any) -> Any:
        """What stands for the key in a guard. If nothing can, all the container is guarded."""
        if watch.place is ITEM and type(key) is int and (node := self.guards.objects.get(key)):
            self.guards.check(node, "id({0}) != {1}", key)
        if watch.place is not ITEM or _is_plain_key(key):
            return key
        if (node := self.guards.node(key)) and type(key).__hash__ in _BY_IDENTITY:
            return node.register
        self.natives.inspect([key, *dict.keys(watch.holder)], reads_tensors=False)
        self.guard_whole(watch.holder)
        return MISSING

    def contains(self, holder: dict[Any, Any], key: Any) -> None:
        if (watch := self._by_key(holder)) and key not in watch.seen:
            if type(key) is str and type(holder) in _STOCK and key in holder:
                return self.guards.check(watch.node, "{1} not in {0}", key)
            self.read(ITEM, holder, key)

    def test_truth(self, container: Any) -> None:
        if watch := self._by_key(container):
            if watch.first is not None or type(container) not in _STOCK:
                return self.guard_whole(container)
            self._refuse_if_volatile(watch)
            self.guards.check(watch.node, "not {0}" if container else "{0}")

    def length(self, container: Any) -> Any:
        """A list's length is a variable, so that a log that grows is no obstacle."""
        if (watch := self._by_key(container)) is None:
            return None
        kind, first = type(container), watch.first
        if kind not in _STOCK or (first is not None and kind is not list):
            return self.guard_whole(container)
        self._refuse_if_volatile(watch)
        size, now = len(container if first is None else first), len(container)
        if isinstance(container, dict | tuple):
            return self.guards.check(watch.node, "len({0}) != {1}", size)
        found = self.variables.of(self.guards.read(watch.node, "len({0})", size, ".__len__()"))
        added = now - size
        return self.variables.compute(operator.add, (found, added), now) if added else found

    def guard_keys(self, mapping: dict[str, Any]) -> None:
        if watch := self._by_key(mapping):
            if watch.first is not None or type(mapping) is not dict:
                return self.guard_whole(mapping)
            self.guards.check(watch.node, "[*{0}] != {1}", list(mapping))

    def write(self, place: Place, holder: Any, key: Any, value: Any) -> None:
        """Call it before the run does so."""
        if watch := self._by_key(holder, place):
            watch.before_change()
            if place is ITEM and (watch.is_appended(key) or value is MISSING):
                self.guard_whole(holder)
            elif self._key(watch, key) is not MISSING:
                if place is ITEM and isinstance(holder, list):
                    self.guards.check(watch.node, "list.__len__({0}) <= {1}", key)
                watch.seen[key], watch.stored[key] = value, None
                return
        self.variables.release(value)

    def append(self, holder: Any, *values: Any) -> None:
        if (watch := self._by_key(holder)) is None:
            return self.variables.release_all(values)
        watch.before_change()
        watch.appended += values

    def guard_whole(self, container: Any) -> None:
        """Before code that is not followed reads or changes it."""
        if (watch := self.watch(container)) is None or (node := watch.node) is None:
            return
        self._refuse_if_volatile(watch)
        if watch.last is not None:
            return
        guards, variables, base = self.guards, self.variables, kinds.base_of(container)
        first = kinds.contents_of(container) if watch.first is None else watch.first
        # A write that is still to be collected may have stored what was there, and must be made.
        is_written = watch.stored or watch.appended[watch.collected :]
        watch.last = [MISSING] if is_written else kinds.contents_of(container)
        variables.release_all((*watch.seen.values(), *watch.appended))
        if base is deque:
            guards.check(node, "{0}.maxlen != {1}", container.maxlen)
        if len(first) > _LONGEST_UNPACKED and {*map(type, first)} <= {float, int, str, bool}:
            return self.guard_bytes(node, "packed(contents_of({0})) != {1}", first)
        is_direct, is_mapping = type(container) in (list, tuple), issubclass(base, dict)
        listed = node if is_direct else guards.step(node, "contents_of({0})", first)
        guards.check(listed, "len({0}) != {1}", len(first))
        for i, value in enumerate(first):
            read = listed, "{0}[{1}]", value, _label(first[i - 1] if is_mapping and i % 2 else i), i
            if type(value) is str or type(value) is int:
                guards.check(guards.step(*read), _OTHER_VALUE, value)
            elif (item := guards.read(*read)) and type(value) in kinds.VARIABLE:
                is_key = issubclass(base, set | frozenset) or (is_mapping and not i % 2)
                (variables.pin if is_key else variables.release)(variables.of(item))

    def guard_bytes(self, node: Any, source: str, value: Any) -> None:
        if getattr(value, "nbytes", 0) > _MOST_BYTES or len(x := kinds.packed(value)) > _MOST_BYTES:
            advice = "Make it a tensor, or pass the part that the step uses as one."
            refuse(f"{node} is too large to compare on each call", advice)
        self.guards.check(node, source, x)

    def _refuse_if_volatile(self, watch: _Watch, value: Any = None) -> None:
        """The guards hold as the call begins, and say nothing of what a live call does later."""
        is_code = callable(value) or isinstance(value, types.ModuleType | property)
        is_fixed = is_code or isinstance(watch.holder, tuple)
        live = self._volatile.get(id(watch.holder)) or (None if is_fixed else self._volatile.get(0))
        if live is not None and watch.node is not None:
            self.recorder.opened.add(live.owner)
            refuse(f"it reads from {watch.node} what `{live.name}` may have set")

    def note_gradient(self, tensor: torch.Tensor) -> None:
        """A backward pass is about to call this leaf's hooks, and to add to its gradient."""
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if (hooks := self.read(FIELD, tensor, vars(torch._C.TensorBase)[name])) is not None:
                self.guard_whole(hooks)
        self.read(FIELD, tensor, GRAD)

    def pass_over(self, changed: Iterable[Any], may_change_all: bool, live_call: Any) -> None:
        """Forgets what a live call has changed, since it will do so again."""
        self._volatile |= dict.fromkeys([*map(id, changed), *[0] * may_change_all], live_call)
        deque(self._changes(), maxlen=0)

    def collect(self) -> Statement | None:
        """The writes since the last time."""
        registry, undoings, changes = self.registry, [], list(self._changes())
        leaves, setting = registry.gradients({x: new for x, _, key, new in changes if key is GRAD})
        writes = [setting] if leaves else []
        for home, place, key, value in changes:
            if not _is_plain_key(key) and (node := self.guards.node(key)):
                key = node.register
            undoings += [call(place.undoing, home, key)] * (home >= 0)
            if place is kinds.CONTENTS or place is kinds.TAIL:
                writes.append(call(place.write, home, key, as_tuple(map(registry.code_for, value))))
            elif not (key is GRAD and home in leaves):
                writes.append(call(place.write, home, key, registry.code_for(value)))
        for made in registry.new_objects:  # a later write to one of these is then an event too
            home: Any = registry.find(made)  # type: ignore[no-redef]
            self._watches[id(made), FIELD] = _Watch(made, home, None, FIELD)
            if kinds.base_of(made):
                last = kinds.contents_of(made)
                self._watches[id(made), ITEM] = _Watch(made, home, None, ITEM, last)
        registry.new_objects.clear()
        has_data = any(x[1] is kinds.DATA for x in changes)  # that is a transaction on the tape
        statement = Statement(lines(writes), undo=as_tuple(undoings), needs_tape=has_data)
        return statement if writes else None

    def _changes(self) -> Iterator[tuple[Register, Place, Any, Any]]:
        for watch in list(self._watches.values()):
            holder, home = watch.holder, watch.register
            if watch.last is not None:
                if not kinds.are_identical(now := kinds.contents_of(holder), watch.last):
                    watch.last = now
                    yield home, kinds.CONTENTS, None, now
                continue
            for key in {**watch.seen} if watch.may_change else watch.stored:
                now, before = watch.place.read(holder, key), watch.seen[key]
                if now is not raw(before):  # as the engine sets `grad`, or a `defaultdict` an item
                    watch.seen[key] = now
                if key in watch.stored or now is not raw(before):
                    yield home, watch.place, key, watch.seen[key]
            watch.stored.clear()
            if appended := watch.appended[watch.collected :]:
                watch.collected = len(watch.appended)
                yield home, kinds.TAIL, None, appended
        for node in (x for x, old, _, _ in self.guards.holders if kinds.state_of(x.value) != old):
            refuse(f"it gives other placements, entries or a history to {node}")
        for home, (node, window, _, history) in list(self.guards.tensors.items()):
            if not isinstance(tensor := node.value, LazyTPUTensor):
                refuse(f"it moves {node} off the device")
            if tensor.grad_fn is not history:
                refuse(f"it gives a history to {node}")
            if ref_of(tensor) != self._windows.get(home, window):
                self._windows[home] = ref_of(tensor)
                yield home, kinds.DATA, None, tensor.detach()


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return type(key) in kinds.PLAIN or kinds.is_constant(key)


def _label(key: Any) -> str:
    if isinstance(key, types.GetSetDescriptorType | types.MemberDescriptorType):
        return f".{key.__name__}"
    return f"[{key!r}]" if type(key) in (str, int) else "[...]"
