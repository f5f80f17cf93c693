"""What the tracer needs to know of a running frame: whose code it runs, and its operands.

Python's trace hook stops before each instruction, but shows no value stack. Its depth follows from
the bytecode, and its address from CPython's `_PyInterpreterFrame`. Nothing is ever written there.
"""

import _ctypes
import ctypes
import dis
import functools
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from lazytpu.ir import installed

_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
#: What these packages do shows on the tape, or is told to its listener.
_RUNTIME = (
    *("counters", "diagnostics", "execute", "hlo", "inspection", "interrupts", "ir", "lowering"),
    *("padding", "passes", "pieces", "record", "runtime", "settings", "tape"),
)
JAX = ("jax", "jaxlib")
#: The user's code and libraries are followed, whoever calls them.
USER, LIBRARY = FOLLOWED_ANYWHERE = "user", "library"
#: PyTorch's, NumPy's or Python's own code, which is not followed where the runtime calls it.
SUPPORT = "support"
#: lazytpu's patches are followed where Python calls them, and its runtime never is.
PATCH, RUNTIME = "patch", "runtime"
#: The words of `_PyInterpreterFrame` at which `f_funcobj` and `localsplus` lie.
_LAYOUTS = {(3, 11): (0, 9), (3, 12): (2, 9), (3, 13): (2, 9), (3, 14): (2, 10)}
_FUNCTION, _SLOTS = _LAYOUTS.get(sys.version_info[:2], (0, 0))
FUNCTION_SLOT = _FUNCTION - _SLOTS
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


def origin_of(frame: FrameType) -> str:
    """Generated code, such as a dataclass's, is its module's."""
    filename, name = frame.f_code.co_filename, frame.f_code.co_qualname
    if filename == "<string>":
        if str(frame.f_globals.get("__name__")).startswith("namedtuple_"):
            return SUPPORT
        filename = frame.f_globals.get("__file__") or filename
    if filename == torch.__file__ and name == "compile":
        return RUNTIME  # `torch.cond` calls it, through Lightning's wrapper if there is one
    origin = origin_of_file(filename)
    return PATCH if origin is RUNTIME and name.startswith("LazyTPUTensor.") else origin


@functools.lru_cache(maxsize=8192)
def origin_of_file(filename: str) -> str:
    if filename.startswith(_OWN):
        part = filename.removeprefix(_OWN).partition(os.sep)[0].removesuffix(".py")
        return RUNTIME if part in _RUNTIME else USER if part == "demo" else PATCH
    if filename.startswith((f"{_TORCH}_higher_order_ops", f"{_TORCH}_ops.py", "<lazytpu")):
        return RUNTIME
    if filename.startswith(os.path.join(_TORCH, "nn", "modules", "")):
        return LIBRARY
    if filename.startswith((_TORCH, "<frozen ")):
        return RUNTIME if filename.startswith("<frozen importlib") else SUPPORT
    if (package := installed.package_of(filename)) in (None, "importlib", *JAX):
        return RUNTIME if package else USER
    is_standard = filename.removeprefix(_STANDARD).startswith(str(package))
    return SUPPORT if is_standard or package in ("numpy", "ml_dtypes") else LIBRARY


def is_runtime_module(name: object) -> bool:
    top, _, rest = str(name).partition(".")
    return top == "lazytpu" and rest.partition(".")[0] in _RUNTIME


def is_runtime_class(cls: type) -> bool:
    """Its instances hold nothing of the function's. Dynamo's stance is ours while we observe."""
    is_jax = cls.__module__.partition(".")[0] in JAX
    return is_runtime_module(cls.__module__) or is_jax or cls.__name__ == "DynamoStance"


def is_in_call_jax() -> bool:
    """There JAX only traces. Elsewhere it would run programs, which may have effects."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "lazytpu.record.composites.jax_calls" in modules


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


@functools.lru_cache(maxsize=4096)
def instructions_of(code: CodeType) -> dict[int, Instruction]:
    """By offset. An `EXTENDED_ARG` stands for the instruction that it extends."""
    bytecode = dis.Bytecode(code)
    listed = list(bytecode)
    first = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    depths, found = dict(_depths(listed, bytecode.exception_entries)), {}  # type: ignore[attr-defined]
    prefixes, keywords = list[int](), tuple[str, ...]()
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
