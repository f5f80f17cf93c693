"""Guards what a run reads from the objects that were there before it, and finds what it writes.

Equal reads give equal writes, so a replay needs only the difference that the run has made.
"""

from __future__ import annotations

import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from lazytpu.record.tensor import LazyTPUTensor, ref_of
from lazytpu.replay.guards import kinds, places
from lazytpu.replay.guards.builder import Node
from lazytpu.replay.guards.guard_set import describe
from lazytpu.replay.guards.places import FIELD, IN_CLASS, ITEM, MISSING, Place
from lazytpu.replay.observing.variables import Tracked, raw
from lazytpu.replay.plans.code import Register, Statement, as_tuple, call, lines
from lazytpu.replay.plans.gradients import set_gradient
from lazytpu.replay.refusal import NotReplayableError

if TYPE_CHECKING:
    from lazytpu.replay.observing.recorder import Recorder

GRAD, REQUIRES_GRAD = (vars(torch._C.TensorBase)[name] for name in ("grad", "requires_grad"))
CELL = vars(types.CellType)["cell_contents"]
#: A longer container of plain values is compared as one string of bytes.
_LONGEST_UNPACKED = 256
#: More than this would take longer to compare than most steps take to record.
MOST_BYTES = 2**22
_BY_IDENTITY = (object.__hash__, torch.Tensor.__hash__)


@dataclass(eq=False, slots=True)
class _Watch:
    holder: Any
    register: Register
    node: Node | None
    """A container that the run has made, and has already stored, has none."""
    place: Place
    #: What each key that has been read or written holds.
    seen: dict[Any, Any] = field(default_factory=dict)
    #: The keys that have been written since the last `collect`.
    stored: dict[Any, None] = field(default_factory=dict)
    #: All that has been appended, and how much of that has been collected.
    appended: list[Any] = field(default_factory=list)
    collected: int = 0
    #: A container's contents before the run's first write.
    first: list[Any] | None = None
    #: Once it is guarded whole, its contents at the last `collect`.
    last: list[Any] | None = None
    may_change: bool = False


class PythonState:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._guards = recorder, recorder.guards
        self._variables, self._registry = recorder.variables, recorder.registry
        self._watches: dict[tuple[int, Place], _Watch] = {}
        self._windows: dict[int, Any] = {}
        #: By id, what a live call may have changed, and that call's code. 0 stands for everything.
        self._volatile: dict[int, Any] = {}

    def _watch(self, holder: Any, place: Place) -> _Watch | None:
        watch = self._watches.get(name := (id(holder), place))
        if watch is None and (node := self._guards.objects.get(id(holder))):
            watch = self._watches[name] = _Watch(holder, node.register, node, place)
        return watch

    def is_known(self, container: Any) -> bool:
        return self._watch(container, ITEM) is not None

    def read(
        self,
        place: Place,
        holder: Any,
        key: Any,
        label: str | None = None,
        may_change: bool = False,
    ) -> Any:
        """What the place holds, or its `Tracked`. With `may_change`, C code may write it."""
        watch = self._watch(holder, place)
        if watch is None or watch.last is not None:
            return place.read(holder, key)
        if key not in watch.seen:
            if (
                place is ITEM
                and isinstance(holder, list)
                and watch.first is not None
                and key >= len(watch.first)
            ):
                self.guard_whole(holder)
            is_open = watch.node is not None and watch.last is None
            if not is_open or (operand := self._operand(watch, key)) is MISSING:
                return place.read(holder, key)
            watch.seen[key] = self._guard(watch, key, operand, label or _label(key))
        watch.may_change |= may_change
        # A scheduler sets a group's rates, and leaves its parameters.
        if self._volatile and watch.seen[key] is not MISSING and key != "params":
            self._refuse_if_volatile(watch, watch.seen[key])
        return watch.seen[key]

    def _guard(self, watch: _Watch, key: Any, operand: Any, label: str) -> Any:
        guards, node, value = self._guards, watch.node, watch.place.read(watch.holder, key)
        assert node is not None
        if watch.place is IN_CLASS:  # the class's guard counts its members
            if value is MISSING:
                return value
            source = "vars({0})[{1}]"
        elif watch.place is places.IN_CONTEXT:
            source = "{0}.get(MISSING)"
        elif watch.place is FIELD:
            is_getter = type(key) is types.GetSetDescriptorType and value is not MISSING
            source = f"{{0}}.{key.__name__}" if is_getter else "field({0}, {1})"
        elif value is MISSING and isinstance(watch.holder, dict):
            guards.check(node, "{1} in {0}" if _is_stock(watch) else _HAS_KEY, operand)
            return value
        else:
            base = "dict" if isinstance(watch.holder, dict) else "list"
            is_direct = type(watch.holder) in (dict, list, OrderedDict)
            source = "{0}[{1}]" if is_direct else f"{base}.__getitem__({{0}}, {{1}})"
        found = guards.read(node, source, value, label, operand)
        is_variable = type(value) in kinds.VARIABLE and key is not REQUIRES_GRAD
        return self._variables.of(found) if is_variable else value

    def _operand(self, watch: _Watch, key: Any) -> Any:
        """What stands for the key in a guard. If nothing can, all the container is guarded."""
        if watch.place is not ITEM:
            return key
        if type(key) is int and (node := self._guards.objects.get(key)):
            self._guards.check(node, "id({0}) != {1}", key)
        if _is_plain_key(key):
            return key
        if (node := self._guards.objects.get(id(key))) and type(key).__hash__ in _BY_IDENTITY:
            return node.register
        self._recorder.natives.inspect([key, *dict.keys(watch.holder)], reads_tensors=False)
        self.guard_whole(watch.holder)
        return MISSING

    def contains(self, holder: dict[Any, Any], key: Any) -> None:
        watch = self._watch(holder, ITEM)
        if watch is None or watch.node is None or watch.last is not None or key in watch.seen:
            return
        if type(key) is str and dict.__contains__(holder, key) and _is_stock(watch):
            return self._guards.check(watch.node, "{1} not in {0}", key)
        self.read(ITEM, holder, key)

    def test_truth(self, container: Any) -> None:
        watch = self._watch(container, ITEM)
        if watch is None or watch.node is None or watch.last is not None:
            return
        if watch.first is not None or not _is_stock(watch):
            return self.guard_whole(container)
        self._refuse_if_volatile(watch)
        self._guards.check(watch.node, "not {0}" if container else "{0}")

    def length(self, container: Any) -> Tracked | None:
        """A log that grows is then no obstacle."""
        watch = self._watch(container, ITEM)
        if watch is None or watch.node is None or watch.last is not None:
            return None
        is_appended = type(container) is list and watch.first is not None
        if not _is_stock(watch) or (watch.first is not None and not is_appended):
            return self.guard_whole(container)  # type: ignore[func-returns-value]
        self._refuse_if_volatile(watch)
        size = len(container if watch.first is None else watch.first)
        if isinstance(container, dict | tuple):
            return self._guards.check(watch.node, "len({0}) != {1}", size)  # type: ignore[func-returns-value]
        tracked = self._variables.of(self._guards.read(watch.node, "len({0})", size, ".__len__()"))
        added = len(container) - size
        return (
            self._variables.compute(operator.add, (tracked, added), size + added)
            if added
            else tracked
        )

    def write(self, place: Place, holder: Any, key: Any, value: Any) -> None:
        """Call it before the run does so."""
        watch = self._watch(holder, place)
        if watch is not None and watch.last is None:
            self._before_change(watch)
            is_past_end = (
                place is ITEM and isinstance(holder, list) and key >= len(watch.first or ())
            )
            if place is ITEM and (is_past_end or value is MISSING):
                self.guard_whole(holder)
            elif self._operand(watch, key) is not MISSING:
                if place is ITEM and isinstance(holder, list):
                    self._guards.check(watch.node, "list.__len__({0}) <= {1}", key)  # type: ignore[arg-type]
                watch.seen[key], watch.stored[key] = value, None
                return
        self._variables.release(value)

    def append(self, holder: Any, values: Iterable[Any]) -> None:
        watch = self._watch(holder, ITEM)
        if watch is None or watch.last is not None:
            self._variables.release_all(values)
        else:
            self._before_change(watch)
            watch.appended += values

    def _before_change(self, watch: _Watch) -> None:
        if watch.first is None and watch.place is ITEM:
            watch.first = places.contents_of(watch.holder)

    def guard_whole(self, container: Any) -> None:
        """Before code that is not followed reads or changes it."""
        watch = self._watch(container, ITEM)
        if watch is None or (node := watch.node) is None:
            return
        self._refuse_if_volatile(watch)
        if watch.last is not None:
            return
        guards, base = self._guards, places.base_of(container)
        first = places.contents_of(container) if watch.first is None else watch.first
        # A write that is still to be collected may have stored what was there, and must be made.
        is_written = watch.stored or watch.appended[watch.collected :]
        watch.last = [MISSING] if is_written else places.contents_of(container)
        self._variables.release_all((*watch.seen.values(), *watch.appended))
        if base is deque:
            guards.check(node, "{0}.maxlen != {1}", container.maxlen)
        if len(first) > _LONGEST_UNPACKED and {*map(type, first)} <= {float, int, str, bool}:
            if len(packed := kinds.packed(first)) > MOST_BYTES:
                raise too_large(node)
            return guards.check(node, "packed(contents_of({0})) != {1}", packed)
        is_direct = type(container) in (list, tuple)
        listed = node if is_direct else guards.step(node, "contents_of({0})", first)
        guards.check(listed, "len({0}) != {1}", len(first))
        for i, value in enumerate(first):
            label = _label(first[i - 1] if issubclass(base, dict) and i % 2 else i)
            if type(value) is str or type(value) is int:
                guards.check(guards.step(listed, "{0}[{1}]", value, label, i), _DIFFERS, value)
                continue
            item = guards.read(listed, "{0}[{1}]", value, label, i)
            if type(value) in kinds.VARIABLE:
                is_key = issubclass(base, set | frozenset) or (issubclass(base, dict) and not i % 2)
                (self._variables.pin if is_key else self._variables.release)(
                    self._variables.of(item)
                )

    def _refuse_if_volatile(self, watch: _Watch, value: Any = None) -> None:
        """The guards hold as the call begins, and say nothing of what a live call does later."""
        is_code = callable(value) or isinstance(value, types.ModuleType | property)
        is_fixed = is_code or isinstance(watch.holder, tuple)
        code = self._volatile.get(id(watch.holder)) or (None if is_fixed else self._volatile.get(0))
        if code is not None and watch.node is not None:
            self._recorder.unsafe_call = code
            raise NotReplayableError(
                f"it reads from {describe(watch.node.path)} what `{code.co_qualname}` may have set"
            )

    def note_gradient(self, tensor: torch.Tensor) -> None:
        """A backward pass is about to call this leaf's hooks, and to add to its gradient."""
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            hooks = self.read(FIELD, tensor, vars(torch._C.TensorBase)[name], f".{name}")
            self.guard_whole(hooks) if hooks is not None else None
        self.read(FIELD, tensor, GRAD, may_change=True)

    def watch_requires_grad(self, tensor: torch.Tensor) -> None:
        self.read(FIELD, tensor, REQUIRES_GRAD, may_change=True)

    def guard_keys(self, mapping: dict[str, Any]) -> None:
        if (watch := self._watch(mapping, ITEM)) and watch.node and watch.last is None:
            if watch.first is not None or type(mapping) is not dict:
                return self.guard_whole(mapping)
            self._guards.check(watch.node, "[*{0}] != {1}", list(mapping))

    def pass_over(self, changed: Iterable[Any], may_change_all: bool, code: Any) -> None:
        """For what a live call has changed, since it will do so again."""
        self._volatile |= dict.fromkeys([*map(id, changed), *[0] * may_change_all], code)
        for _ in self._changes():
            pass

    def collect(self) -> Statement | None:
        """The writes since the last time."""
        registry, writes, undoings, has_data = self._registry, [], [], False
        for home, place, key, value in self._changes():
            if not _is_plain_key(key) and id(key) in self._guards.objects:
                key = self._guards.objects[id(key)].register
            undoings += [call(place.undoing, home, key)] * home.is_given
            has_data |= place is places.DATA  # that assignment is a transaction on the tape
            if key is GRAD and registry.is_plain_and_new(value):
                writes.append(registry.window_for(value, set_gradient, home))
            elif place in (places.CONTENTS, places.TAIL, places.DEQUE_TAIL):
                writes.append(call(place.write, home, key, as_tuple(map(registry.code_for, value))))
            else:
                writes.append(call(place.write, home, key, registry.code_for(value)))
        while registry.new_objects:
            self._watch_new(registry.new_objects.pop())
        return (
            Statement(lines(writes), undo=as_tuple(undoings), needs_tape=has_data)
            if writes
            else None
        )

    def _watch_new(self, value: Any) -> None:
        """A later write to an object that an earlier event makes is then an event too."""
        home = self._registry.find(value)
        assert home is not None
        self._watches[id(value), FIELD] = _Watch(value, home, None, FIELD)
        if places.base_of(value):
            last = places.contents_of(value)
            self._watches[id(value), ITEM] = _Watch(value, home, None, ITEM, last=last)

    def _changes(self) -> Iterator[tuple[Register, Place, Any, Any]]:
        for watch in list(self._watches.values()):
            holder, home = watch.holder, watch.register
            if watch.last is not None:
                if not places.are_identical(now := places.contents_of(holder), watch.last):
                    watch.last = now
                    yield home, places.CONTENTS, None, now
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
                tail = places.TAIL if isinstance(holder, list) else places.DEQUE_TAIL
                yield home, tail, None, appended
        yield from self._changes_of_tensors()

    def _changes_of_tensors(self) -> Iterator[tuple[Register, Place, Any, Any]]:
        for node, window, _, history in self._guards.tensors:
            tensor = node.value
            if not isinstance(tensor, LazyTPUTensor):
                raise NotReplayableError(f"it moves {describe(node.path)} off the device")
            if tensor.grad_fn is not history:
                raise NotReplayableError(f"it gives a history to {describe(node.path)}")
            if ref_of(tensor) != self._windows.get(node.index, window):
                self._windows[node.index] = ref_of(tensor)
                yield node.register, places.DATA, None, tensor.detach()


_HAS_KEY = "dict.__contains__({0}, {1})"
_DIFFERS = "{0} is not {1} and (type({0}) is not type({1}) or {0} != {1})"
_STOCK = (dict, list, tuple, set, frozenset, OrderedDict, defaultdict, deque)


def _is_stock(watch: _Watch) -> bool:
    return type(watch.holder) in _STOCK


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return type(key) in kinds.PLAIN or kinds.is_constant(key)


def _label(key: Any) -> str:
    if isinstance(key, types.GetSetDescriptorType | types.MemberDescriptorType):
        return f".{key.__name__}"
    return f"[{key!r}]" if type(key) in (str, int) else "[...]"


def too_large(node: Node) -> NotReplayableError:
    return NotReplayableError(
        f"{describe(node.path)} is too large to compare on each call",
        "Make it a tensor, or pass the part that the step uses as one.",
    )
