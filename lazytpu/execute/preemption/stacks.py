"""Finds the script's training loop on the call stack, and calls back when a frame moves on."""

import dis
import functools
import inspect
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from lazytpu.ir import source
from lazytpu.untraced import untraced

Stack = list[tuple[CodeType, int]]
"""Each frame's code and offset, innermost first. A frame itself would keep its tensors alive."""

_OWN = os.path.dirname(os.path.dirname(source.__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_BUSY = (_OWN, *(_TORCH + x for x in ("autograd", "optim", "serialization", "distributed/checkp")))
#: These call the script, or a framework's loop.
_CALLERS = tuple(_OWN + x for x in ("__main__", "demo", "integrations", "patching", "runner"))
#: The instructions that are not followed by the next.
_LEAVES = re.compile(r"JUMP_(FORWARD|BACKWARD).*|RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE")
_MODULE_CALL = torch.nn.Module._call_impl.__code__


class Loop(NamedTuple):
    code: CodeType
    offsets: range

    def frame_in(self, frame: FrameType) -> FrameType | None:
        """This frame or a caller, if it is in the loop."""
        inside = (x for x in _frames(frame) if x.f_code is self.code and x.f_lasti in self.offsets)
        return next(inside, None)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def capture(frame: FrameType) -> Stack:
    return [(each.f_code, each.f_lasti) for each in _frames(frame)]


def _is_busy(code: CodeType) -> bool:
    """Whether it may hold state that is half changed. A generator only hands on batches."""
    name, is_generator = code.co_filename, code.co_flags & inspect.CO_GENERATOR
    return name.startswith(_BUSY) and not (name.startswith(_CALLERS) or is_generator)


def outside_runtime(frame: FrameType) -> FrameType:
    """The innermost frame that is not part of an op, a barrier, backward, an update or a save."""
    return _caller_of(frame, _is_busy)


def outside_modules(frame: FrameType) -> FrameType:
    return _caller_of(frame, lambda code: code is _MODULE_CALL)


def _caller_of(frame: FrameType, is_inside: Callable[[CodeType], bool]) -> FrameType:
    inside = [each for each in _frames(frame) if is_inside(each.f_code)]
    return (inside[-1].f_back or inside[-1]) if inside else frame


def loop_around(*stacks: Stack) -> Loop | None:
    """The innermost that holds all of these calls. One that runs the user's code, as a test
    runner's or a notebook's does, is not the script's."""
    first, *others = map(_outside_runtime, stacks)
    is_in_script = False
    for code, offset in first.items():
        offsets = [offset, *(other.get(code, -1) for other in others)]
        for span in _loops_in(code):
            if all(each in span for each in offsets):
                return None if is_in_script and not source.is_users(code) else Loop(code, span)
        is_in_script |= source.is_users(code)
    return None


def is_in_users_loop(frame: FrameType) -> bool:
    own = (x for x in _frames(frame) if source.is_users(x.f_code))
    return any(x.f_lasti in span for x in own for span in _loops_in(x.f_code))


def _outside_runtime(stack: Stack) -> dict[CodeType, int]:
    busy = [index for index, (code, _) in enumerate(stack) if _is_busy(code)]
    return dict(stack[busy[-1] + 1 if busy else 0 :])


@functools.lru_cache(maxsize=256)
def _loops_in(code: CodeType) -> list[range]:
    """Shortest first. An exception's handler may jump back too, but no jump leads to it."""
    instructions = [*dis.get_instructions(code)]
    following = {a.offset: [b.offset] for a, b in itertools.pairwise(instructions)}
    for each in instructions:
        onward = [] if _LEAVES.fullmatch(each.opname) else following.get(each.offset, [])
        following[each.offset] = [*onward, *[each.argval] * (each.opcode in dis.hasjrel)]

    def end_of(start: int) -> int:
        reached, todo = set(), [start]
        while todo:
            if (offset := todo.pop()) not in reached and offset >= start:
                reached.add(offset)
                todo += following[offset]
        return max((offset for offset in reached if start in following[offset]), default=-1)

    starts = {each.argval for each in instructions if "JUMP_BACKWARD" in each.opname}
    return sorted((range(start, end_of(start) + 1) for start in starts), key=len)


class Watch:
    """Calls back at each new line of some frames. It sets a debugger's tracing aside meanwhile."""

    def __init__(self, on_line: Callable[[FrameType], None]) -> None:
        self._on_line = on_line
        self._outer: Any = None
        self._frames: dict[FrameType, Any] = {}

    def add(self, frames: Iterable[FrameType]) -> None:
        if sys.gettrace() is not _ignore:
            self._outer = sys.gettrace()
        for frame in frames:
            self._frames.setdefault(frame, frame.f_trace)
            frame.f_trace = self._trace
        sys.settrace(_ignore)

    def clear(self) -> None:
        if sys.gettrace() is _ignore:
            sys.settrace(self._outer)
        while self._frames:
            frame, before = self._frames.popitem()
            frame.f_trace = before

    @untraced
    def _trace(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "line":
            sys.call_tracing(self._on_line, (frame,))
        elif event == "return" and frame.f_back is not None:
            frame.f_trace = self._frames.pop(frame, None)
            self.add([frame.f_back])


@untraced
def _ignore(*_: Any) -> None:
    """Python calls a frame's own trace function only while the thread has one."""
