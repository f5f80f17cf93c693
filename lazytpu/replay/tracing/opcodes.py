"""What each of Python's instructions reads and calls. One that is not here ends the trace.

A handler takes the recorder, the frame's watch and the instruction, and gives what `Calls` do.
"""

import builtins
import collections
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from lazytpu.replay import kinds
from lazytpu.replay.frames import NULL, Instruction
from lazytpu.replay.guards import VARIABLE
from lazytpu.replay.kinds import FIELD, ITEM, MISSING
from lazytpu.replay.observing.python_state import CELL
from lazytpu.replay.observing.registers import After, Part, Tracked, raw

Handler = Callable[[Part, Any, Instruction], Any]

_UNARY = {"NEGATIVE": operator.neg, "POSITIVE": operator.pos, "INVERT": operator.invert}
_APPENDS = (list.append, collections.deque.append)
_SIGNS = "+ - * / // % ** @ & | ^ << >> < <= == != > >="
_NAMES = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift lt le eq ne gt ge"
_BINARY = dict(zip(_SIGNS.split(), _NAMES.split(), strict=True))
_OPERATORS = {f"{sign}=": getattr(operator, f"__i{x}__", None) for sign, x in _BINARY.items()}
_OPERATORS |= {sign: getattr(operator, f"__{name}__") for sign, name in _BINARY.items()}


def _move_locals(r: Part, f: Any, x: Instruction) -> None:
    """An instruction such as `STORE_FAST_LOAD_FAST` has two halves."""
    top, halves = x.top, x.name.split("FAST")[:-1]
    for half, slot in zip(halves, divmod(x.arg, 16) if halves[1:] else [x.arg], strict=True):
        top -= "STORE" in half
        f.copy_tag(*((slot, top) if "LOAD" in half else (top, slot)))
        top += "LOAD" in half
    if x.name.endswith("CLEAR"):
        f.tags.pop(x.arg, None)


def _swap(r: Part, f: Any, x: Instruction) -> None:
    for source, target in ((-1, 0), (-x.arg, -1), (0, -x.arg)):
        f.copy_tag(x.top + source, x.top + target)


def _build_map(r: Part, f: Any, x: Instruction) -> Any:
    items = f.take(2 * x.arg if x.name == "BUILD_MAP" else x.arg + 1)
    if x.name != "BUILD_MAP":
        items = [part for item in zip(items[-1], items[:-1], strict=True) for part in item]
    r.natives.inspect(items[::2], reads_tensors=False)
    return r.variables.gather(items)


def _add_to_new(r: Part, f: Any, x: Instruction) -> None:
    *key, value = f.take(1 + (x.name == "MAP_ADD"))
    r.variables.pin(f.tags.get(x.top - 1 - len(key) - x.arg))
    r.natives.inspect(key, reads_tensors=False)
    (r.variables.release if x.name.endswith(("APPEND", "ADD")) else r.natives.move)(value)


def _join(r: Part, f: Any, x: Instruction) -> Any:
    parts = tuple(f.take(x.arg))
    return Tracked in map(type, parts) and After(lambda y: r.variables.compute("".join, [parts], y))


def _unary(r: Part, f: Any, x: Instruction) -> Any:
    name = (x.text.removeprefix("INTRINSIC_") or x.name).removeprefix("UNARY_")
    if name in _UNARY:
        return r.calls.arithmetic(_UNARY[name], f.take(1), {})
    return name == "LIST_TO_TUPLE" and r.natives.move(*f.take(1))


def _load_global(r: Part, f: Any, x: Instruction) -> Any:
    if (value := r.state.read(ITEM, f.namespace(), x.value, VARIABLE + x.value)) is not MISSING:
        return value
    r.guards.root(vars(builtins), "builtins")
    return r.state.read(ITEM, vars(builtins), x.value, VARIABLE + x.value)


def _store_variable(r: Part, f: Any, x: Instruction) -> None:
    place = (FIELD, f.slots[x.arg], CELL) if "DEREF" in x.name else (ITEM, f.namespace(), x.value)
    r.state.write(*place, f.take_stored(0)[0])


def _import(r: Part, f: Any, x: Instruction) -> After:
    r.guards.root(sys.modules, "sys.modules")
    return After(lambda module: r.state.read(ITEM, sys.modules, getattr(module, "__name__", "")))


def _slice(r: Part, f: Any, x: Instruction) -> Any:
    holder, start, stop, *value = f.take(3) if x.name == "BINARY_SLICE" else f.take_stored(3)
    key = slice(r.variables.pin(start), r.variables.pin(stop))
    return r.access.store(holder, key, value[0]) if value else r.access.load(holder, key)


def _is_true(comparison: Callable[..., Any], *operands: Any) -> bool:
    return bool(comparison(*operands))


def _binary(r: Part, f: Any, x: Instruction) -> Any:
    sign, operands = x.value if x.name == "COMPARE_OP" else x.text, f.take(2)
    if sign == "[]":
        return r.access.load(*operands)
    if x.text.startswith("bool(") and any(map(kinds.is_host_tensor, operands)):  # from Python 3.13
        return r.tensors.call(_is_true, "compare", [_OPERATORS[sign], *operands], {})
    return r.calls.arithmetic(_OPERATORS[sign], operands, {})


def _is(r: Part, f: Any, x: Instruction) -> Any:
    """The guards say which objects are the same, but not which values are."""
    first, second = f.take(2)
    return type(raw(first)) is type(raw(second)) and [*map(r.variables.pin, (first, second))]


def _contains(r: Part, f: Any, x: Instruction) -> Any:
    outcome = r.access.contains(*reversed(f.take(2)))
    if type(outcome) is After:  # the result may be negated, and a branch on it follows anyway
        finish = outcome.finish
        return outcome._replace(finish=lambda found: r.variables.pin(finish(found != bool(x.arg))))
    f.inspects = True


def _branch(r: Part, f: Any, x: Instruction) -> None:
    if type(value := f.take(1)[0]) is not bool:
        r.calls.truth(value)
    if type(value) is Tracked and x.name.endswith("OR_POP"):
        f.tags[x.top - 1] = value


def _format(r: Part, f: Any, x: Instruction) -> Any:
    flags = x.arg if x.name == "FORMAT_VALUE" else 4 * (x.name == "FORMAT_WITH_SPEC")
    given = f.take(1 + bool(flags & 4))
    return r.natives.inspect_call(given) if flags & 3 else r.calls.arithmetic(format, given, {})


def _call(r: Part, f: Any, x: Instruction) -> Any:
    is_append = x.arg == 1 and any(f.slots[x.top - 3] is each for each in _APPENDS)
    given = [y for y in f.take(x.arg + 2 + (x.name == "CALL_KW"), is_append) if y is not NULL]
    names = given.pop() if x.name == "CALL_KW" else x.keywords
    split = len(given) - len(names)
    return r.calls.call(given[0], given[1:split], dict(zip(names, given[split:], strict=True)))


def _call_spread(r: Part, f: Any, x: Instruction) -> Any:
    given = f.take(4 if x.arg is None else 3 + (x.arg & 1))
    function, args, kwargs, *_ = *(each for each in given if each is not NULL), {}
    if kinds.base_of(args) in (tuple, list):
        return r.calls.call(function, *r.calls.spread(args, kwargs))
    named = [*map(r.variables.release, r.calls.spread((), kwargs)[1].values())]
    r.natives.move(args)  # an iterator, whose items show only to a function in Python
    if not isinstance(getattr(function, "__func__", function), types.FunctionType):
        r.natives.inspect_call([function, args, *named])


def _make_function(r: Part, f: Any, x: Instruction) -> After:
    f.take(1 + (x.arg or 0).bit_count())  # its defaults
    return After(r.recorder.made_functions.add)


#: These at most drop values.
_IDLE = """
    CHECK_EXC_MATCH CLEANUP_THROW COPY_FREE_VARS END_FOR END_SEND JUMP_BACKWARD JUMP_FORWARD
    JUMP_BACKWARD_NO_INTERRUPT KW_NAMES LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_COMMON_CONSTANT
    LOAD_CONST LOAD_SMALL_INT MAKE_CELL MATCH_MAPPING MATCH_SEQUENCE NOP NOT_TAKEN POP_EXCEPT
    POP_ITER POP_TOP POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE PRECALL PUSH_NULL
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    PUSH_EXC_INFO RAISE_VARARGS RERAISE RESUME RETURN_CONST RETURN_GENERATOR WITH_EXCEPT_START
"""
#: These only move values between slots, and so matter only in a frame that has tagged ones.
_MOVES: dict[str, Handler | None] = {
    _IDLE: None,
    "LOAD_FAST LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR DELETE_FAST": _move_locals,
    "LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW": _move_locals,
    "STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST": _move_locals,
    "COPY": lambda r, f, x: f.copy_tag(x.top - x.arg, x.top),
    "SWAP": _swap,
    "BUILD_TUPLE BUILD_LIST": lambda r, f, x: r.variables.gather(f.take(x.arg)),
    "BUILD_CONST_KEY_MAP": _build_map,
    "BUILD_STRING": _join,
    "SET_FUNCTION_ATTRIBUTE": lambda r, f, x: f.take(2),
}
_OTHERS: dict[str, Handler | None] = {
    "BUILD_MAP": _build_map,
    "LIST_APPEND MAP_ADD LIST_EXTEND DICT_MERGE DICT_UPDATE": _add_to_new,
    "BUILD_SET BUILD_SLICE": lambda r, f, x: r.natives.inspect(f.take(x.arg), reads_tensors=False),
    "SET_ADD SET_UPDATE": lambda r, f, x: r.natives.inspect(f.take(1), reads_tensors=False),
    "GET_ITER GET_YIELD_FROM_ITER FOR_ITER GET_LEN": lambda r, f, x: r.natives.move(*f.take(1)),
    "UNPACK_SEQUENCE UNPACK_EX LIST_TO_TUPLE": lambda r, f, x: r.natives.move(*f.take(1)),
    "BEFORE_WITH LOAD_SPECIAL": lambda r, f, x: r.natives.move(*f.take(1)),
    "SEND MATCH_KEYS": lambda r, f, x: [*map(r.natives.move, f.take(2))],
    "MATCH_CLASS": lambda r, f, x: r.natives.inspect_call(f.take(3), reflects=True),
    "LOAD_GLOBAL": _load_global,
    "STORE_GLOBAL DELETE_GLOBAL STORE_DEREF DELETE_DEREF": _store_variable,
    "LOAD_DEREF": lambda r, f, x: r.state.read(FIELD, f.slots[x.arg], CELL, VARIABLE + x.value),
    "LOAD_ATTR LOAD_METHOD": lambda r, f, x: r.access.get(f.take(1)[0], x.value),
    "LOAD_SUPER_ATTR": lambda r, f, x: r.access.get(super(*f.take(3)[1:]), x.value),
    "STORE_ATTR DELETE_ATTR": lambda r, f, x: r.access.set(*f.take_stored(1, x.value)),
    "IMPORT_NAME": _import,
    "IMPORT_FROM": lambda r, f, x: r.access.get(f.slots[x.top - 1], x.value),
    "BINARY_SUBSCR": lambda r, f, x: r.access.load(*f.take(2)),
    "BINARY_SLICE STORE_SLICE": _slice,
    "STORE_SUBSCR DELETE_SUBSCR": lambda r, f, x: r.access.store(*f.take_stored(2)),
    "BINARY_OP COMPARE_OP": _binary,
    "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT CALL_INTRINSIC_1": _unary,
    "IS_OP": _is,
    "CONTAINS_OP": _contains,
    "POP_JUMP_IF_TRUE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_BACKWARD_IF_TRUE TO_BOOL": _branch,
    "POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_FALSE UNARY_NOT": _branch,
    "JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP": _branch,
    "FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC": _format,
    "CONVERT_VALUE": lambda r, f, x: r.natives.inspect_call(f.take(1)),
    "CALL CALL_KW": _call,
    "CALL_FUNCTION_EX": _call_spread,
    "MAKE_FUNCTION": _make_function,
    "RETURN_VALUE YIELD_VALUE": lambda r, f, x: f.give_back(*f.take(1, keeps_parts=True)),
}
#: Each instruction's handler, and whether it only moves values.
HANDLERS = {x: (h, xs in _MOVES) for xs, h in (_MOVES | _OTHERS).items() for x in xs.split()}
