"""Follows the numbers and strings that a run reads, so that a replay can take other values.

The program gets the plain values. The tracer keeps a `Tracked` beside the slot that holds one, and
a float is also known by its identity. A use that cannot be followed pins the value.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lazytpu.replay.guards import places
from lazytpu.replay.guards.builder import Node
from lazytpu.replay.guards.guard_set import describe
from lazytpu.replay.observing.part import Part
from lazytpu.replay.plans.code import Code, Register, Statement, call, same_value
from lazytpu.replay.plans.trace import Variable


@dataclass(eq=False, slots=True)
class Tracked:
    value: Any
    register: Register
    path: str = ""
    """That of the variable that it is, or is computed from."""
    node: Node | None = None
    """If it was there as the call began."""
    is_late: bool = False
    """Whether it depends on a read from the device."""
    is_pinned: bool = False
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
        self.given: dict[int, Tracked] = {}
        #: The variables that the tape's numbers may follow.
        self.passed: dict[Register, Variable] = {}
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
        first = (
            self._floats.setdefault(id(value.value), value) if value.alias is None else value.alias
        )
        if first is not value:
            self._expect(value, first)
        return value.value if first is value else self.release(first)

    def release_all(self, values: Iterable[Any]) -> Any:
        for value in values:
            self.release(value)

    def gather(self, parts: list[Any]) -> After | None:
        """For a container that is made of these, such as the record `(step, loss)`."""

        def track(made: Any) -> Tracked | None:
            is_whole = len(places.contents_of(made)) == len(parts)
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

    def note_passed(self, tracked: Tracked, is_exact: bool, is_offset: bool = False) -> None:
        """To an op on the device. `is_exact` says that its number on the tape is known."""
        is_exact &= tracked.register not in self.passed or self.passed[tracked.register].is_exact
        self.passed[tracked.register] = Variable(tracked.value, tracked.label, is_exact, is_offset)
