"""Where in the user's program an op was called.

Capturing keeps a frame's code and offset. Files and lines are looked up only when someone asks.
"""

from __future__ import annotations

import linecache
import os
import sys
import weakref
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch

from lazytpu.ir import installed

FORWARD, BACKWARD, OPTIMIZER = "forward", "backward", "optimizer"
#: The file of the code that `jit` generates. Its global `site` is the line that it stands for.
REPLAY_FILE = "<lazytpu replay>"

#: The user's code and offset, the innermost library's code and offset, the module, the phase.
RawSource = tuple[CodeType, int, CodeType | None, int, "weakref.ref[torch.nn.Module] | None", str]

_HIDDEN, _MODULE_CALL, _OPTIMIZER, _LIBRARY, _USER, _REPLAY = range(6)
_FRAMES_FROM_LINE_TO_MODULE = 5
_MOST_REMEMBERED = 50_000

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = (_TORCH, _OWN, "<frozen", "<eval_with_key")
# Not `_call_impl`: before Python 3.13, `f_locals` is slow for a frame with unset variables.
_MODULE_ENTRY = torch.nn.Module._wrapped_call_impl.__code__
RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_autograd_node = torch._C._current_autograd_node  # type: ignore[attr-defined]
_next_sequence_nr = torch._C._autograd._get_sequence_nr  # type: ignore[attr-defined]


class _FileKinds(dict[str, int]):
    def __missing__(self, filename: str) -> int:
        if filename == _MODULE_ENTRY.co_filename:
            kind = _MODULE_CALL
        elif filename.startswith(os.path.join(_TORCH, "optim", "")):
            kind = _OPTIMIZER
        elif filename.startswith(os.path.join(_OWN, "demo", "")):
            kind = _USER
        elif filename.startswith(_PLUMBING) or installed.is_launcher(filename):
            kind = _HIDDEN
        else:
            kind = _LIBRARY if installed.library_path(filename) else _USER
        self[filename] = kind
        return kind


_kinds = _FileKinds({REPLAY_FILE: _REPLAY})
_forward_sources: dict[int, RawSource] = {}
#: One object for each place, because a new one for each op would keep the garbage collector busy.
_places: dict[tuple[Any, ...], RawSource] = {}
_in_backward: dict[int, tuple[RawSource, RawSource]] = {}
#: Each module that was running at the first op of some place, by id. A module does not know its
#: parent, so the diagnostics look for that among these.
running_modules: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()


def capture(frame: FrameType | None) -> RawSource | None:
    """The source of an op that `frame` called. A backward op gets the line of its forward op."""
    node = _autograd_node()
    if node is None:
        source = _walk(frame, FORWARD)
        if source is not None and torch.is_grad_enabled():
            if len(_forward_sources) > _MOST_REMEMBERED:
                _forward_sources.clear()
            # Autograd made this op's node just before it dispatched to us.
            _forward_sources.setdefault(_next_sequence_nr() - 1, source)
        return source
    if frame is not None and frame.f_code is RUN_BACKWARD:
        source = _forward_sources.get(node._sequence_nr())
        if source is not None:
            pair = _in_backward.get(id(source))
            return (pair or _remember(_in_backward, id(source), (source, _backward_of(source))))[1]
    return _walk(frame, BACKWARD)


def _backward_of(source: RawSource) -> RawSource:
    return (*source[:5], BACKWARD)


def _remember(table: dict[Any, Any], key: Any, value: Any) -> Any:
    """`value` must hold the objects whose ids are in `key`."""
    if len(table) > _MOST_REMEMBERED:
        table.clear()
    table[key] = value
    return value


def _walk(frame: FrameType | None, phase: str) -> RawSource | None:
    library, library_offset, module = None, 0, None
    while frame is not None:
        code = frame.f_code
        kind = _kinds[code.co_filename]
        if kind == _USER:
            module, offset = module or _calling_module(frame), frame.f_lasti
            key = (id(code), offset, id(library), library_offset, id(module), phase)
            return _places.get(key) or _new_place(
                key, (code, offset, library, library_offset, module, phase)
            )
        if kind == _MODULE_CALL:
            if module is None and code is _MODULE_ENTRY:
                module = weakref.ref(frame.f_locals["self"])
        elif kind == _LIBRARY:
            if library is None:
                library, library_offset = code, frame.f_lasti
        elif kind == _OPTIMIZER and library is None and module is None and phase is FORWARD:
            phase = OPTIMIZER
        elif kind == _REPLAY and (site := frame.f_globals.get("site")):
            return site
        frame = frame.f_back
    return None if library is None else (library, library_offset, None, 0, module, phase)


def _new_place(key: Any, place: RawSource) -> RawSource:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _MODULE_ENTRY:
            module = frame.f_locals["self"]
            running_modules[id(module)] = module
        frame = frame.f_back
    return _remember(_places, key, place)


def _calling_module(line: FrameType) -> weakref.ref[torch.nn.Module] | None:
    frame = line.f_back
    for _ in range(_FRAMES_FROM_LINE_TO_MODULE):
        if frame is None:
            break
        if frame.f_code is _MODULE_ENTRY:
            return weakref.ref(frame.f_locals["self"])
        frame = frame.f_back
    return None


def places_with_grad() -> set[int]:
    """The ids of the sources that have lately recorded an op with gradients on."""
    return set(map(id, _forward_sources.values()))


def is_users(code: CodeType) -> bool:
    return _kinds[code.co_filename] == _USER


def library_of(raw: RawSource | None) -> str | None:
    """The installed package that made the call, if the user's code did not make it itself."""
    if raw is None or (raw[2] is None and is_users(raw[0])):
        return None
    return installed.package_of((raw[2] or raw[0]).co_filename)


def here() -> RawSource | None:
    """The user's line that led to the caller."""
    return _walk(sys._getframe(1), FORWARD if _autograd_node() is None else BACKWARD)


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    function: str

    @classmethod
    def at(cls, code: CodeType, offset: int) -> Line:
        lines = (line for start, end, line in code.co_lines() if start <= offset < end)
        return cls(code.co_filename, next(lines, None) or code.co_firstlineno, code.co_name)

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


@dataclass(frozen=True)
class Source:
    line: Line
    """The innermost line of the user's own code, or a library's if the stack had none."""
    library_line: Line | None
    """The line that called the op, where that is in an installed package."""
    module: torch.nn.Module | None
    phase: str

    @classmethod
    def resolve(cls, raw: RawSource) -> Source:
        code, offset, library, library_offset, module, phase = raw
        library_line = Line.at(library, library_offset) if library else None
        return cls(Line.at(code, offset), library_line, module() if module else None, phase)


def describe(raw: RawSource | None) -> str:
    """The place, as a phrase for a message."""
    if raw is None:
        return "an unknown line"
    source = Source.resolve(raw)
    text = f" (`{source.line.text}`)" if source.line.text else ""
    return f"{source.line}{text}" + (", in backward" if source.phase == BACKWARD else "")
