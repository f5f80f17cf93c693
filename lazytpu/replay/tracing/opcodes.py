"""What each of Python's instructions reads and calls. One that is not here ends the trace."""

from __future__ import annotations

import builtins
import collections
import functools
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lazytpu.replay.guards import kinds, places
from lazytpu.replay.guards.guard_set import VARIABLE
from lazytpu.replay.guards.places import FIELD, ITEM, MISSING
from lazytpu.replay.observing.python_state import CELL
from lazytpu.replay.observing.variables import After, Tracked, raw
from lazytpu.replay.tracing.frames import NULL, Instruction

if TYPE_CHECKING:
    from lazytpu.replay.observing.recorder import Recorder
    from lazytpu.replay.tracing.watches import FrameWatch

Handler = Callable[["Recorder", "FrameWatch", Instruction], Any]
#: Each gives what `Calls.call` does. `None` is for an instruction that at most drops values.
HANDLERS: dict[str, Handler | None] = {}
#: They only move values between slots, and so matter only in a frame that has tagged ones.
MOVES: dict[str, Handler] = {}

_IDLE = """
    CHECK_EXC_MATCH CLEANUP_THROW COPY_FREE_VARS END_FOR END_SEND JUMP_BACKWARD JUMP_FORWARD
    JUMP_BACKWARD_NO_INTERRUPT KW_NAMES LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_COMMON_CONSTANT
    LOAD_CONST LOAD_SMALL_INT MAKE_CELL MATCH_MAPPING MATCH_SEQUENCE NOP NOT_TAKEN POP_EXCEPT
    POP_ITER POP_TOP POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE PRECALL PUSH_NULL
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    PUSH_EXC_INFO RAISE_VARARGS RERAISE RESUME RETURN_CONST RETURN_GENERATOR
    WITH_EXCEPT_START
"""
HANDLERS.update(dict.fromkeys(_IDLE.split()))
_APPENDS = (list.append, collections.deque.append)
_BINARY = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"},
    **{
        "**": "pow",
        "@": "matmul",
        "&": "and",
        "|": "or",
        "^": "xor",
        "<<": "lshift",
        ">>": "rshift",
    },
}
_OPERATORS = {
    **{sign: getattr(operator, f"__{name}__") for sign, name in _BINARY.items()},
    **{f"{sign}=": getattr(operator, f"__i{name}__") for sign, name in _BINARY.items()},
    **{"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne},
    **{">": operator.gt, ">=": operator.ge},
}


def _handles(names: str, table: dict[str, Any] = HANDLERS) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


@_handles("LOAD_FAST LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR", MOVES)
def _load_local(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    f.copy_tag(x.arg, x.top)
    if x.name.endswith("CLEAR"):
        f.tags.pop(x.arg, None)


@_handles("STORE_FAST DELETE_FAST", MOVES)
def _store_local(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    f.copy_tag(x.top - x.name.startswith("STORE"), x.arg)


@_handles("LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW", MOVES)
@_handles("STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST", MOVES)
def _two_locals(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    top = x.top
    for half, slot in zip(x.name.split("FAST"), divmod(x.arg, 16), strict=False):
        if "STORE" in half:
            f.copy_tag(top := top - 1, slot)
        else:
            f.copy_tag(slot, top)
            top += 1


@_handles("COPY", MOVES)
def _copy(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    f.copy_tag(x.top - x.arg, x.top)


@_handles("SWAP", MOVES)
def _swap(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    for source, target in ((-1, 0), (-x.arg, -1), (0, -x.arg)):
        f.copy_tag(x.top + source, x.top + target)


@_handles("BUILD_TUPLE BUILD_LIST", MOVES)
def _build(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    return r.variables.gather(f.take(x, x.arg))


@_handles("BUILD_CONST_KEY_MAP", MOVES)
def _build_record(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    *values, keys = f.take(x, x.arg + 1)
    return r.variables.gather([part for item in zip(keys, values, strict=True) for part in item])


@_handles("BUILD_MAP")
def _build_map(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    items = f.take(x, 2 * x.arg)
    r.natives.inspect(items[::2], reads_tensors=False)
    return r.variables.gather(items)


@_handles("LIST_APPEND MAP_ADD")
def _add_to_new(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    *key, value = f.take(x, 1 + (x.name == "MAP_ADD"))
    r.variables.pin(f.tags.get(x.top - 1 - len(key) - x.arg))
    r.natives.inspect(key, reads_tensors=False)
    r.variables.release(value)


@_handles("BUILD_SET BUILD_SLICE SET_ADD SET_UPDATE")
def _build_from_keys(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    r.natives.inspect(f.take(x, x.arg if x.name.startswith("BUILD") else 1), reads_tensors=False)


@_handles("LIST_EXTEND DICT_MERGE DICT_UPDATE")
def _extend_new(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    r.variables.pin(f.tags.get(x.top - 1 - x.arg))
    r.natives.move(*f.take(x, 1))


@_handles("GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_TO_TUPLE")
@_handles("BEFORE_WITH LOAD_SPECIAL FOR_ITER GET_LEN")
def _take_apart(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    r.natives.move(*f.take(x, 1))


@_handles("SEND MATCH_KEYS")
def _take_two_apart(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    for value in f.take(x, 2):
        r.natives.move(value)


@_handles("MATCH_CLASS")
def _match_class(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    r.natives.inspect_call(f.take(x, 3), {}, reflects=True)


@_handles("CALL_INTRINSIC_1")
def _intrinsic(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    if x.text == "INTRINSIC_UNARY_POSITIVE":
        return _unary(r, f, x._replace(name="UNARY_POSITIVE"))
    return _take_apart(r, f, x) if x.text == "INTRINSIC_LIST_TO_TUPLE" else None


@_handles("LOAD_GLOBAL")
def _load_global(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    value = r.state.read(ITEM, f.namespace(), x.value, VARIABLE + x.value)
    if value is MISSING:
        r.guards.root(vars(builtins), "builtins")
        return r.state.read(ITEM, vars(builtins), x.value, VARIABLE + x.value)
    return value


@_handles("STORE_GLOBAL DELETE_GLOBAL")
def _store_global(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    r.state.write(ITEM, f.namespace(), x.value, *f.take_stored(x, 0))


@_handles("LOAD_DEREF")
def _load_cell(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    return r.state.read(FIELD, f.slots[x.arg], CELL, VARIABLE + x.value)


@_handles("STORE_DEREF DELETE_DEREF")
def _store_cell(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    r.state.write(FIELD, f.slots[x.arg], CELL, *f.take_stored(x, 0))


@_handles("LOAD_ATTR LOAD_METHOD")
def _load_attribute(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    return r.attributes.get(f.take(x, 1)[0], x.value)


@_handles("LOAD_SUPER_ATTR")
def _load_from_super(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    return r.attributes.get(super(*f.take(x, 3)[1:]), x.value)


@_handles("STORE_ATTR DELETE_ATTR")
def _store_attribute(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    value, holder = f.take_stored(x, 1)
    return r.attributes.set(raw(holder), x.value, value)


@_handles("IMPORT_NAME")
def _import(r: Recorder, f: FrameWatch, x: Instruction) -> After:
    r.guards.root(sys.modules, "sys.modules")
    return After(lambda module: r.state.read(ITEM, sys.modules, getattr(module, "__name__", "")))


@_handles("IMPORT_FROM")
def _import_from(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    return r.attributes.get(f.slots[x.top - 1], x.value)


@_handles("BINARY_SUBSCR")
def _load_item(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    return r.items.load(*f.take(x, 2))


@_handles("BINARY_SLICE")
def _load_slice(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    holder, *bounds = f.take(x, 3)
    return r.items.load(holder, slice(*map(r.variables.pin, bounds)))


@_handles("STORE_SUBSCR DELETE_SUBSCR")
def _store_item(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    value, holder, key = f.take_stored(x, 2)
    return r.items.store(holder, key, value)


@_handles("STORE_SLICE")
def _store_slice(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    value, holder, *bounds = f.take(x, 4)
    return r.items.store(holder, slice(*map(r.variables.pin, bounds)), value)


@_handles("BINARY_OP COMPARE_OP")
def _binary(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    if (sign := x.value if x.name == "COMPARE_OP" else x.text) == "[]":
        return _load_item(r, f, x)
    function, operands = _OPERATORS[sign], f.take(x, 2)
    if x.text.startswith("bool(") and any(map(kinds.is_host_tensor, operands)):  # from Python 3.13
        return r.tensors.call(_is_true, "compare", [function, *operands], {})
    return r.calls.arithmetic(function, operands, {})


def _is_true(comparison: Callable[..., Any], *operands: Any) -> bool:
    return bool(comparison(*operands))


@_handles("UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT")
def _unary(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    function = {"N": operator.neg, "P": operator.pos, "I": operator.invert}[x.name[6]]
    return r.calls.arithmetic(function, f.take(x, 1), {})


@_handles("IS_OP")
def _is(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    """The guards say which objects are the same."""
    first, second = f.take(x, 2)
    if type(raw(first)) is type(raw(second)):
        r.variables.pin(first), r.variables.pin(second)


@_handles("CONTAINS_OP")
def _contains(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    key, holder = f.take(x, 2)
    outcome = r.items.contains(holder, key)
    if type(outcome) is After:  # the result may be negated, and a branch on it follows anyway
        finish = outcome.finish
        return outcome._replace(finish=lambda found: r.variables.pin(finish(found != bool(x.arg))))
    f.inspects = True
    return None


@_handles("POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE")
@_handles("POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE TO_BOOL UNARY_NOT")
@_handles("JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP")
def _branch(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    (value,) = f.take(x, 1)
    if type(value) is not bool:
        r.calls.truth(value)
    if type(value) is Tracked and x.name.endswith("OR_POP"):
        f.tags[x.top - 1] = value


@_handles("FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC")
def _format(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    flags = x.arg if x.name == "FORMAT_VALUE" else 4 * (x.name == "FORMAT_WITH_SPEC")
    values = f.take(x, 1 + bool(flags & 4))
    return (
        r.natives.inspect_call(values, {}) if flags & 3 else r.calls.arithmetic(format, values, {})
    )


@_handles("CONVERT_VALUE")
def _convert(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    r.natives.inspect_call(f.take(x, 1), {})


@_handles("BUILD_STRING", MOVES)
def _join(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    parts = tuple(f.take(x, x.arg))
    if Tracked in map(type, parts):
        return After(functools.partial(r.variables.compute, "".join, [parts]))
    return None


@_handles("CALL CALL_KW")
def _call(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    is_append = x.arg == 1 and any(f.slots[x.top - 3] is each for each in _APPENDS)
    values = [
        each for each in f.take(x, x.arg + 2 + (x.name == "CALL_KW"), is_append) if each is not NULL
    ]
    names = values.pop() if x.name == "CALL_KW" else x.keywords
    split = len(values) - len(names)
    return r.calls.call(values[0], values[1:split], dict(zip(names, values[split:], strict=True)))


@_handles("CALL_FUNCTION_EX")
def _call_spread(r: Recorder, f: FrameWatch, x: Instruction) -> Any:
    count = 4 if x.arg is None else 3 + (x.arg & 1)
    function, args, *rest = (each for each in f.take(x, count) if each is not NULL)
    kwargs = rest[0] if rest else {}
    if places.base_of(args) not in (tuple, list):
        return r.calls.call_with_unknown(function, args, r.calls.spread((), kwargs)[1])
    return r.calls.call(function, *r.calls.spread(args, kwargs))


@_handles("MAKE_FUNCTION")
def _make_function(r: Recorder, f: FrameWatch, x: Instruction) -> After:
    f.take(x, 1 + (x.arg or 0).bit_count())  # its defaults
    return After(r.made_functions.add)


@_handles("SET_FUNCTION_ATTRIBUTE", MOVES)
def _set_defaults(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    f.take(x, 2)


@_handles("RETURN_VALUE YIELD_VALUE")
def _return(r: Recorder, f: FrameWatch, x: Instruction) -> None:
    f.give_back(*f.take(x, 1, keeps_parts=True))
