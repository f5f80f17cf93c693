"""All that the lines which a function has run say of its state, gathered by name."""

from __future__ import annotations

import importlib.util
import operator
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from lazytpu.replay import origins
from lazytpu.replay.guards import bytecode
from lazytpu.replay.guards.bytecode import ATTRIBUTE, CELL, GLOBAL, IMPORT, End, Line, Mention
from lazytpu.replay.origins import Origin

#: A library's counters and logs are part of how it works, so a replay must keep them.
_IN_A_LIBRARY = {End.COUNT: End.ADD, End.APPEND: End.READ}
_RELAYS = ("__getattr__", "__getattribute__", "__setattr__")


@dataclass(eq=False)
class Use:
    """What is done with the values that go by one name."""

    ends: set[End] = field(default_factory=set)
    attributes: dict[Any, Use] = field(default_factory=dict)
    items: dict[Any, Use] = field(default_factory=dict)

    def is_only(self, *ends: End) -> bool:
        return not (self.attributes or self.items) and self.ends.issubset(ends)

    def add(self, path: Iterable[tuple[str, Hashable]], end: End) -> bool:
        """Says whether that is news."""
        use = self
        for scope, name in path:
            if End.READ in use.ends and scope != ATTRIBUTE:
                return False
            use = (use.attributes if scope == ATTRIBUTE else use.items).setdefault(name, Use())
        is_new = use.ends.isdisjoint((end, End.READ))
        use.ends.add(end)
        return is_new


WHOLE = Use({End.READ})


class Mentions:
    """An attribute's name stands for that attribute of every object, as its owner is not known."""

    def __init__(self) -> None:
        #: It grows whenever a survey could find more.
        self.version = 0
        self.attributes: dict[str, Use] = {}
        #: By the id of the namespace, which is kept beside its names.
        self.globals: dict[int, tuple[dict[str, Any], dict[str, Use]]] = {}
        #: By file, and then by name.
        self.cells: dict[str, dict[str, Use]] = {}
        self.imports: set[str] = set()
        self.strings: set[str] = set()
        #: The code that has run, by its id.
        self.code: dict[int, CodeType] = {}
        #: The classes of which any attribute may be read. `object` stands for all.
        self.reflected: set[type] = set()
        #: The names that the user's code reads, in lines that have run or not.
        self.readable: set[Hashable] = set()
        self._relayed: set[str] = set()
        self._lines: set[tuple[int, int, int]] = set()

    def add_lines(self, code: CodeType, namespace: dict[str, Any], numbers: Iterable[int]) -> None:
        lines, is_users = bytecode.lines_of(code), _is_users(code)
        if id(code) not in self.code:
            self.code[id(code)] = code
            self.version += 1
            for line in lines.values() if is_users else ():
                read = (path for path, end in line.mentions if end is End.READ)
                self.readable.update(step for path in read for step in path[-1:])
        for number in numbers:
            if (key := (id(code), id(namespace), number)) not in self._lines and number in lines:
                self._lines.add(key)
                self._grow(self.strings, lines[number].strings)
                for path, end in lines[number].mentions:
                    end = end if is_users else _IN_A_LIBRARY.get(end, end)
                    self._add(Mention(path, end), code, namespace)

    def add_reflection(self, code: CodeType, line: Line, variables: Mapping[str, Any]) -> None:
        """For a line that takes names from its variables, each time that it runs."""
        for variable in line.naming:
            if type(name := variables.get(variable)) is not str:
                continue
            if code.co_name in _RELAYS:
                self._relayed.add(name)
            else:
                self._read_attribute(name)
        if line.reflects:
            kinds = {object} if _is_users(code) else set(map(type, variables.values())) - {object}
            self._grow(self.reflected, kinds)

    def add_reader(self, reader: Any) -> None:
        """For an `attrgetter`, or `getattr` under another name, which a survey has come upon."""
        if type(reader) is not operator.attrgetter:
            return self._grow(self.reflected, {object})
        for name in ".".join(reader.__reduce__()[1]).split("."):
            self._read_attribute(name)

    def add_relayed_names(self) -> None:
        """Those that a line has mentioned say more there of what is done with them."""
        for name in self._relayed - self.attributes.keys():
            self._read_attribute(name)

    def _read_attribute(self, name: str) -> None:
        self.version += self.attributes.setdefault(name, Use()).add((), End.READ)

    def _add(self, mention: Mention, code: CodeType, namespace: dict[str, Any]) -> None:
        (scope, name), *rest = mention.path
        assert isinstance(name, str)
        if scope == IMPORT:
            return self._grow(self.imports, _modules_meant(name, namespace.get("__package__")))
        if scope == GLOBAL:
            uses = self.globals.setdefault(id(namespace), (namespace, {}))[1]
        else:
            uses = self.cells.setdefault(code.co_filename, {}) if scope == CELL else self.attributes
        self.version += uses.setdefault(name, Use()).add(rest, mention.end)

    def _grow(self, known: set[Any], found: set[Any]) -> None:
        if not found <= known:
            known |= found
            self.version += 1


def _is_users(code: CodeType) -> bool:
    return origins.of_file(code.co_filename) is Origin.USER


def _modules_meant(name: str, package: str | None) -> set[str]:
    """An import's level is not known here, so each is tried."""
    levels = range(1, package.count(".") + 2) if package else ()
    relative = {importlib.util.resolve_name("." * level + name, package) for level in levels}
    return {name, name.partition(".")[0], *relative}
