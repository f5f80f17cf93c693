"""The trace function of one frame, which gives each instruction to its handler."""

from __future__ import annotations

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

from lazytpu.replay import origins
from lazytpu.replay.guards.places import MISSING
from lazytpu.replay.observing.variables import After, Tracked
from lazytpu.replay.origins import Origin
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.replay.tracing import frames, opcodes
from lazytpu.replay.tracing.frames import Instruction

if TYPE_CHECKING:
    from lazytpu.replay.observing.recorder import Recorder


def call_function(args: list[Any], kwargs: dict[str, Any], function: Any) -> Any:
    """The first frame that is watched."""
    return function(*args, **kwargs)


ROOT = call_function.__code__


class FrameWatch:
    def __init__(self, recorder: Recorder, frame: FrameType, origin: Origin) -> None:
        self._recorder, self.origin, self.slots = recorder, origin, frames.Slots(frame)
        self._instructions, self._globals = frames.instructions_of(frame.f_code), frame.f_globals
        #: The slots whose values a replay can change.
        self.tags: dict[int, Tracked] = {}
        #: Whether its caller takes its result with no C code in between.
        self.is_direct = False
        self._last: Instruction | None = None
        self._offset = -1
        self._outcome: Any = None
        self._begin_instruction()

    def _begin_instruction(self) -> None:
        #: The Python function that the instruction calls, and the tags of its parameters.
        self.callee: Any = None
        self.passing: dict[int, Tracked] | None = None
        #: Whether it is in C code that looks at what Python functions return to it.
        self.inspects = False
        #: Whether it is in an op, or in the autograd engine.
        self.mutes = self.is_in_engine = False
        self._is_busy = False

    def __call__(self, frame: FrameType, event: str, arg: Any) -> FrameWatch | None:
        recorder = self._recorder
        if not recorder.is_tracing:
            return None
        try:
            if event == "opcode":
                x = self._instructions[frame.f_lasti]
                if x is self._last and frame.f_lasti > self._offset:  # after its `EXTENDED_ARG`
                    return self
                if self._is_busy:
                    self._finish(x)
                self._last, self._offset = x, frame.f_lasti
                if tags := self.tags:
                    for slot in [slot for slot in tags if slot >= x.top]:
                        del tags[slot]
                handler = opcodes.HANDLERS.get(x.name, _unknown)
                if handler is _unknown and x.name in opcodes.MOVES:
                    handler = opcodes.MOVES[x.name] if tags else None
                if handler is not None:
                    recorder.frame, self._is_busy = self, True
                    outcome = handler(recorder, self, x)
                    self._outcome = outcome if type(outcome) in (Tracked, After) else None
            elif event == "exception" and self._is_busy:
                if type(self._outcome) is After:
                    self._outcome.fail()
                self._outcome = None
        except Exception as error:
            recorder.refuse(_within_library(error, frame))
        return self

    def _finish(self, x: Instruction) -> None:
        """The last instruction is done, and `x` is next."""
        outcome, self._outcome, unpassed = self._outcome, None, self.passing
        self._begin_instruction()
        for tracked in unpassed.values() if unpassed else ():
            self._recorder.variables.pin(tracked)
        if outcome is None:
            return
        assert self._last is not None
        has_result = not self._last.name.startswith(("STORE", "DELETE"))
        result = self.slots[x.top - 1] if has_result else None
        if type(outcome) is After:
            outcome = outcome.finish(result)
        if type(outcome) is Tracked and has_result:
            if _holds(outcome, result):
                self.tags[x.top - 1] = outcome
            else:
                self._recorder.variables.pin(outcome)

    def take(self, x: Instruction, count: int, keeps_parts: bool = False) -> list[Any]:
        """The instruction's operands, each as its `Tracked` if it has one."""
        operands = []
        for slot in range(x.top - count, x.top):
            value, tag = self.slots[slot], self.tags.pop(slot, None)  # an exception may replace one
            if tag and tag.parts is not None and not keeps_parts:
                self._recorder.variables.pin(tag)
            operands.append(
                self._recorder.variables.find(tag if tag and _holds(tag, value) else value)
            )
        return operands

    def take_stored(self, x: Instruction, others: int) -> list[Any]:
        """The value that is stored, or `MISSING` for a deletion, and the other operands."""
        is_deleted = x.name.startswith("DELETE")
        return [MISSING] * is_deleted + self.take(x, others + (not is_deleted))

    def copy_tag(self, source: int, target: int) -> None:
        if source in self.tags:
            self.tags[target] = self.tags[source]
        else:
            self.tags.pop(target, None)

    def give_back(self, value: Any) -> None:
        frame = self.frame()
        parent = watch_of(frame.f_back)
        if frame.f_code is ROOT:
            self._recorder.returned = value if type(value) is Tracked else None
        elif parent is None or parent.inspects or frame.f_code in self._recorder.natives.consumed:
            self._recorder.natives.inspect(value)
        elif self.is_direct and type(value) is Tracked and parent._outcome is None:
            parent._outcome = value
        else:
            self._recorder.variables.release(value)

    def namespace(self) -> dict[str, Any]:
        if id(self._globals) not in self._recorder.guards.objects:
            self._recorder.guards.root(self._globals, str(self._globals.get("__name__")))
        return self._globals

    def frame(self) -> FrameType:
        """Holding it would keep its tensors alive, in a cycle."""
        frame = sys._getframe()
        while frame.f_trace is not self:
            frame = frame.f_back  # type: ignore[assignment]
        return frame


def _holds(tracked: Tracked, value: Any) -> bool:
    """`len` makes an equal int anew."""
    return value is tracked.value or (
        type(value) is type(tracked.value) is int and value == tracked.value
    )


def _unknown(recorder: Recorder, watch: FrameWatch, x: Instruction) -> None:
    what = "defines a class, or uses `eval`" if "NAME" in x.name or "CLASS" in x.name else None
    raise NotReplayableError(f"it {what or f'has the instruction {x.name}'}, which is not followed")


def _within_library(error: Exception, frame: FrameType) -> Exception:
    """Adds the function that the user's line has called, where the cause lies deeper."""
    called = None
    while frame.f_back and frame.f_code is not ROOT and origins.of_frame(frame) is not Origin.USER:
        name, frame = frame.f_code.co_qualname, frame.f_back
        called = called if "<" in name or name.rpartition(".")[2].startswith("_") else name
    if called and isinstance(error, NotReplayableError):
        error.reason = f"in `{called}`, {error.reason}"
    return error


def watch_of(frame: FrameType | None) -> FrameWatch | None:
    watch = frame and frame.f_trace
    return watch if type(watch) is FrameWatch else None
