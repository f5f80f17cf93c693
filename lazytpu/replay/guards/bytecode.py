"""Reads from bytecode which names each line uses, and what it does with their values.

It may find more than a line does, but never less: an unfamiliar sequence is a `READ`.
"""

import dis
import enum
import functools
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
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "attrgetter", "methodcaller"}
_WHOLESALE = {"vars", "__dict__", "__getattribute__", "__setattr__"}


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
    listed = [x for x in dis.get_instructions(code) if x.opname not in _FILLERS]
    instructions, additions = _without_additions(listed)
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
            if x.argval in _BY_NAME or x.argval in _WHOLESALE:
                _note_reflection(line, x.argval, instructions[i + 1 : i + 12])
    return dict(lines)


def unused_parameters(code: CodeType) -> set[str]:
    used = set(code.co_cellvars)
    for x in dis.get_instructions(code):
        if "FAST" in x.opname:
            used.update(x.argval if isinstance(x.argval, tuple) else [x.argval])
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return set() if {"locals", "vars", "super"} & {*code.co_names} else set(parameters) - used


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
    return x.opname == "LOAD_METHOD" or (x.opname == "LOAD_ATTR" and "NULL|self" in x.argrepr)


def _note_reflection(line: Line, how: str, following: Sequence[dis.Instruction]) -> None:
    """`following` comes after `getattr` or the like, so it is the object and then the name."""
    operands = list(_after_object(how, following))
    name, taker = (*operands, None, None)[:2]
    is_final = taker is not None and (
        taker.opname in ("CALL", "CONTAINS_OP")
        or _is_subscript(taker)
        or (how in _BY_NAME and not any(map(_builds_text, operands[1:])))
    )
    if name is not None and is_final and _is_key(name):
        line.mentions.append(Mention(((ATTRIBUTE, name.argval),), End.READ))
    elif name is not None and is_final and _is_variable(name) and _scope(name) != GLOBAL:
        line.naming.append(name.argval)
    elif name is not None and name.opname == "CONTAINS_OP":
        pass  # the names that an object has are always guarded
    else:
        line.reflects = True


def _after_object(how: str, following: Sequence[dis.Instruction]) -> Iterator[dis.Instruction]:
    rest = list(following)
    if how in ("getattr", "hasattr", "setattr", "delattr"):
        if not rest or not _is_variable(rest.pop(0)):
            return
        while rest and rest[0].opname == "LOAD_ATTR":
            del rest[0]
    elif how == "__dict__" and rest and rest[0].argval == "get":
        del rest[0]
    elif how in ("__getattribute__", "__setattr__") and len(rest) > 2:
        is_unbound = rest[0].argval == "self" and _is_variable(rest[0])
        yield rest[is_unbound]
        yield rest[is_unbound + 1]._replace(opname="CALL")
        return
    for x in rest:
        yield x
        if x.opname == "CALL":
            return


def _builds_text(x: dis.Instruction) -> bool:
    """Whether it may make another name out of the one before it, or choose another."""
    plain = x.opname in _CONSTANTS or x.opname in ("CALL", "BUILD_LIST", "BUILD_MAP")
    return not (plain or _is_variable(x))
