"""Reads from bytecode which names each line uses, and what it does with their values.

It may find more than a line does, but never less: an unfamiliar sequence is a `READ`.
"""

import dis
import enum
import functools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

GLOBAL, CELL, ATTRIBUTE, ITEM, IMPORT = "global", "cell", "attribute", "item", "import"
#: The key of an item that a variable chooses.
ANY = ...

_FILLERS = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME", "SWAP"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_SCOPES = {
    GLOBAL: ("GLOBAL", "GLOBALS", "_NAME"),
    CELL: ("DEREF",),
    ATTRIBUTE: ("_ATTR", "LOAD_METHOD", "IMPORT_FROM"),
}
#: The ways to reach an attribute by a computed name, and which argument is the name, if just one.
_POSITION_OF_NAME: dict[str, int | None] = {
    **dict.fromkeys(("getattr", "hasattr", "setattr", "delattr"), 1),
    **dict.fromkeys(("vars", "__dict__", "__getstate__", "attrgetter")),
    **{"methodcaller": 0, "__getattribute__": -1, "__setattr__": -2},
}


class End(enum.Enum):
    """What becomes of a value."""

    READ = enum.auto()
    CALL = enum.auto()
    APPEND = enum.auto()
    ADD = enum.auto()
    """`+=`, so its value goes nowhere but into its next."""
    COUNT = enum.auto()
    """`+= 1`."""


class Mention(NamedTuple):
    """`a.b["c"] += 1` is a path of three steps, each a scope and a name, and `End.COUNT`."""

    path: tuple[tuple[str, Hashable], ...]
    end: End


@dataclass
class Line:
    mentions: list[Mention] = field(default_factory=list)
    strings: set[str] = field(default_factory=set)
    naming: list[str] = field(default_factory=list)
    """The local variables whose values it takes as the names of attributes."""
    reflects: bool = False
    """Whether it gets at attributes under names that it computes."""


@functools.lru_cache(maxsize=4096)
def lines_of(code: CodeType) -> dict[int, Line]:
    instructions, additions = _without_additions(list(_instructions(code)))
    lines: dict[int, Line] = defaultdict(Line)
    for i, x in enumerate(instructions):
        line = lines[(x.positions and x.positions.lineno) or code.co_firstlineno]
        if x.opname in _CONSTANTS:
            constants = x.argval if isinstance(x.argval, tuple | frozenset) else [x.argval]
            line.strings.update(each for each in constants if type(each) is str)
        elif x.opname == "MATCH_CLASS":
            line.reflects = True
        elif scope := _scope(x):
            line.mentions.append(_mention(instructions, i, scope, additions))
            if x.argval in _POSITION_OF_NAME:
                _note_reflection(line, x.argval, instructions[i + 1 : i + 16])
    return dict(lines)


def unused_parameters(code: CodeType) -> set[str]:
    used = {*code.co_cellvars, *(x.argval for x in _instructions(code) if "FAST" in x.opname)}
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return set() if {"locals", "vars", "super"} & {*code.co_names} else set(parameters) - used


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """From Python 3.13, two uses of local variables may share an instruction. These do not."""
    for x in dis.get_instructions(code):
        if "FAST" in x.opname and isinstance(x.argval, tuple):
            for opname, name in zip(re.findall("[A-Z]+_FAST", x.opname), x.argval, strict=True):
                yield x._replace(opname=opname, argval=name)
        elif x.opname not in _FILLERS:
            yield x


def _scope(x: dis.Instruction) -> str | None:
    if x.opname == "IMPORT_NAME":
        return IMPORT
    return next((scope for scope, ends in _SCOPES.items() if x.opname.endswith(ends)), None)


def _is_subscript(x: dis.Instruction) -> bool:
    return x.opname.endswith("_SUBSCR") or (x.opname == "BINARY_OP" and x.argrepr == "[]")


def _is_variable(x: dis.Instruction) -> bool:
    is_one = x.opname.startswith("LOAD_") and isinstance(x.argval, str)
    return is_one and ("FAST" in x.opname or _scope(x) in (GLOBAL, CELL))


def _without_additions(
    listed: list[dis.Instruction],
) -> tuple[list[dis.Instruction], dict[int, End]]:
    """Leaves only the load of each `x += y`, and says by its offset what is added."""
    additions: dict[int, End] = {}
    dropped: set[int] = set()
    for i, store in enumerate(listed):
        if not store.opname.startswith("STORE_") or listed[i - 1].opname != "BINARY_OP":
            continue
        load = _load_behind(listed, i)
        if load is not None:
            one = listed[i - 2]
            is_one = load == i - 3 and one.opname in _CONSTANTS and one.argrepr in ("1", "")
            additions[listed[load].offset] = End.COUNT if is_one and one.argval == 1 else End.ADD
            dropped.add(i)
            while listed[load := load - 1].opname == "COPY":
                dropped.add(load)
    return [x for i, x in enumerate(listed) if i not in dropped], additions


def _load_behind(listed: list[dis.Instruction], i: int) -> int | None:
    store, sign = listed[i], listed[i - 1].argrepr
    if sign == "+" and _is_variable(first := listed[i - 3]) and listed[i - 2].opname in _CONSTANTS:
        return i - 3 if (first.argval, _scope(first)) == (store.argval, _scope(store)) else None
    if sign != "+=" or not store.positions or store.positions.col_offset is None:
        return None
    # The target's load and its store come from the same span of the source.
    same = (j for j in range(i - 2, -1, -1) if listed[j].positions == store.positions)
    return next(same, None)


def _mention(
    instructions: Sequence[dis.Instruction], i: int, scope: str, additions: dict[int, End]
) -> Mention:
    path: list[tuple[str, Hashable]] = [(scope, instructions[i].argval)]
    by_variable = None
    while (last := instructions[i]).opname.startswith("LOAD_") or _is_loaded_item(last):
        if last.offset in additions:
            return Mention(tuple(path), additions[last.offset])
        first, second, third = (*instructions[i + 1 : i + 4], last, last, last)[:3]
        if _is_method(last):
            if len(path) > 1 and last.argval == "append":
                return Mention(tuple(path[:-1]), End.APPEND)
            if last.argval == "get" and len(path) > 1 and _is_key(first) and third is not last:
                has_default = second.opname in _CONSTANTS and third.opname == "CALL"
                if second.opname == "CALL" or has_default:
                    return Mention((*path[:-1], (ITEM, first.argval)), End.READ)
            return Mention(tuple(path[:by_variable]), End.READ if by_variable else End.CALL)
        if _scope(first) == ATTRIBUTE and first.opname != "LOAD_SUPER_ATTR":
            path.append((ATTRIBUTE, first.argval))
            i += 1
        elif _is_subscript(second) and (_is_key(first) or _is_variable(first)):
            by_variable = by_variable or (None if _is_key(first) else len(path))
            path.append((ITEM, first.argval if _is_key(first) else ANY))
            i += 2
        else:
            break
    return Mention(tuple(path[:by_variable]), End.READ)


def _is_loaded_item(x: dis.Instruction) -> bool:
    return _is_subscript(x) and x.opname.startswith("BINARY_")


def _is_key(x: dis.Instruction) -> bool:
    return x.opname in _CONSTANTS and type(x.argval) in (int, str)


def _is_method(x: dis.Instruction) -> bool:
    return x.opname == "LOAD_METHOD" or (x.opname.endswith("_ATTR") and "NULL|self" in x.argrepr)


def _note_reflection(line: Line, how: str, following: Sequence[dis.Instruction]) -> None:
    """`following` comes after `getattr` or the like."""
    if how == "__dict__" and following and following[0].opname == "CONTAINS_OP":
        return  # the names that an object has are always guarded
    name = _name_asked_for(how, following)
    if name is not None and _is_key(name) and isinstance(name.argval, str):
        line.mentions.append(Mention(((ATTRIBUTE, name.argval),), End.READ))
    elif name is not None and _is_variable(name) and _scope(name) != GLOBAL:
        line.naming.append(name.argval)
    else:
        line.reflects = True


def _name_asked_for(how: str, following: Sequence[dis.Instruction]) -> dis.Instruction | None:
    position = _POSITION_OF_NAME[how]
    if how == "__dict__" and len(following) > 1:
        if _is_subscript(following[1]):
            return following[0]
        if _is_method(following[0]) and following[0].argval == "get":
            position, following = 0, following[1:]
    arguments = _arguments(following)
    if position is None or not -len(arguments) <= position < len(arguments):
        return None
    return arguments[position]


def _arguments(following: Sequence[dis.Instruction]) -> list[dis.Instruction]:
    """The last instruction of each argument of a call. Empty if one calls or branches."""
    stack: list[dis.Instruction] = []
    for x in following:
        is_empty = x.opname in ("BUILD_LIST", "BUILD_MAP") and not x.arg
        if x.opname in _CONSTANTS or _is_variable(x) or is_empty:
            stack.append(x)
        elif stack and x.opname == "LOAD_ATTR" and not _is_method(x):
            stack[-1] = x
        elif len(stack) > 1 and x.opname in ("BINARY_OP", "BINARY_SUBSCR"):
            stack[-2:] = [x]
        else:
            return stack if x.opname == "CALL" and x.arg == len(stack) else []
    return []
