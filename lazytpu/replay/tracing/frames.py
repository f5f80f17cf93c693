"""Reads the operands of a running frame's next instruction.

Python's trace hook stops before each instruction, but shows no value stack. Its depth follows from
the bytecode, and its address from CPython's `_PyInterpreterFrame`. Nothing is ever written there.
"""

import _ctypes
import ctypes
import dis
import functools
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

#: The words of `_PyInterpreterFrame` at which `f_funcobj` and `localsplus` lie.
_LAYOUTS = {(3, 11): (0, 9), (3, 12): (2, 9), (3, 13): (2, 9), (3, 14): (2, 10)}
_FUNCTION, _SLOTS = _LAYOUTS.get(sys.version_info[:2], (0, 0))
_WORD = ctypes.sizeof(ctypes.c_void_p)
#: On any other interpreter, `jit` always runs the function.
ARE_READABLE = (
    sys.implementation.name == "cpython"
    and (_SLOTS > 0 and _WORD == 8 and object.__basicsize__ == 2 * _WORD)
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)

#: An empty slot, such as the `self` of a call that is not a method's.
NULL: Any = object()
_TAG_BITS = 3  # from Python 3.14, they say whether a reference is counted
_object_at = _ctypes.PyObj_FromPtr
_ENDS = ("JUMP_FORWARD", "JUMP_BACKWARD", "RAISE", "RERAISE", "RETURN_CONST", "RETURN_VALUE")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Instruction(NamedTuple):
    name: str
    arg: Any
    value: Any
    """What `arg` stands for, such as a name."""
    text: str
    top: int
    """The first free slot. Slots count from the first local variable."""
    keywords: tuple[str, ...]
    """Those of a call, before Python 3.13."""


class Slots:
    """A frame's local variables, cells and value stack. Use it only while the frame is stopped."""

    def __init__(self, frame: FrameType) -> None:
        address = ctypes.c_size_t.from_address(id(frame) + 3 * _WORD).value  # `f_frame`
        self._words = ctypes.cast(address + _SLOTS * _WORD, ctypes.POINTER(ctypes.c_size_t))

    def __getitem__(self, slot: int) -> Any:
        address = self._words[slot] & ~_TAG_BITS
        return _object_at(address) if address else NULL

    @property
    def function(self) -> Any:
        return self[_FUNCTION - _SLOTS]


@functools.lru_cache(maxsize=4096)
def instructions_of(code: CodeType) -> dict[int, Instruction]:
    """By offset. An `EXTENDED_ARG` stands for the instruction that it extends."""
    bytecode = dis.Bytecode(code)
    listed = list(bytecode)
    first = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    depths, found = dict(_depths(listed, bytecode.exception_entries)), {}  # type: ignore[attr-defined]
    prefixes: list[int] = []
    keywords: tuple[str, ...] = ()
    for x in listed:
        prefixes.append(x.offset)
        if x.opname == "KW_NAMES":
            keywords = code.co_consts[x.arg]  # type: ignore[index]
        if x.opname == "EXTENDED_ARG":
            continue
        if 0 <= depths.get(x.offset, -1) <= code.co_stacksize:
            top = first + depths[x.offset]
            made = Instruction(x.opname, x.arg, x.argval, x.argrepr, top, keywords)
            found.update(dict.fromkeys(prefixes, made))
        prefixes, keywords = [], () if x.opname == "CALL" else keywords
    return found


def _depths(listed: list[dis.Instruction], handlers: list[Any]) -> Iterator[tuple[int, int]]:
    """The depth of the value stack before each instruction that can be reached."""
    positions = {x.offset: i for i, x in enumerate(listed)}
    waiting = [(0, 0), *((x.target, x.depth + 1 + x.lasti) for x in handlers)]
    while waiting:
        offset, depth = waiting.pop()
        for x in listed[positions.get(offset, len(listed)) :]:
            if positions.pop(x.offset, None) is None:
                break
            yield x.offset, depth
            if x.opcode in _JUMPS:
                waiting.append((x.argval, depth + _effect(x, jump=True)))
            if x.opname.startswith(_ENDS):
                break
            depth += _effect(x, jump=False)


def _effect(x: dis.Instruction, jump: bool) -> int:
    """`dis` leaves out the value that starts a generator, and in 3.11 pops arguments early."""
    known = {"RETURN_GENERATOR": 1, "PRECALL": 0, "CALL": -1 - (x.arg or 0)}.get(x.opname)
    return dis.stack_effect(x.opcode, x.arg, jump=jump) if known is None else known
