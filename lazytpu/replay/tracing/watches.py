"""The trace function of one frame, which gives each instruction to its handler."""

import sys
from types import FrameType
from typing import Any

from lazytpu.replay import origins
from lazytpu.replay.guards.places import MISSING
from lazytpu.replay.observing.recorder import Recorder
from lazytpu.replay.observing.variables import After, Tracked
from lazytpu.replay.origins import Origin
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.replay.tracing import frames, opcodes


def call_function(args: list[Any], kwargs: dict[str, Any], function: Any) -> Any:
    """The first frame that is watched."""
    return function(*args, **kwargs)


ROOT = call_function.__code__


class FrameWatch:
    def __init__(self, recorder: Recorder, frame: FrameType, origin: Origin) -> None:
        self._r, self.origin, self.slots = recorder, origin, frames.Slots(frame)
        self._instructions, self._globals = frames.instructions_of(frame.f_code), frame.f_globals
        #: The slots whose values a replay can change.
        self.tags: dict[int, Tracked] = {}
        #: Whether its caller takes its result with no C code in between.
        self.is_direct = False
        self._current: Any = None
        self._offset = -1
        self._begin_instruction()

    def _begin_instruction(self) -> None:
        #: The Python function that the instruction calls, and the tags of its parameters.
        self.callee: Any = None
        self.passing: dict[int, Tracked] = {}
        #: Whether it is in C code that looks at what Python functions return to it.
        self.inspects = False
        #: Whether it is in an op, or in the autograd engine.
        self.mutes = self.is_in_engine = self._is_busy = False
        self._outcome: Any = None

    def __call__(self, frame: FrameType, event: str, arg: Any) -> "FrameWatch | None":
        if not self._r.is_tracing:
            return None
        try:
            if event == "opcode":
                x = self._instructions[frame.f_lasti]
                if x is self._current and frame.f_lasti > self._offset:  # after `EXTENDED_ARG`
                    return self
                if self._is_busy:
                    self._finish(x.top - 1)
                self._current, self._offset = x, frame.f_lasti
                for slot in [slot for slot in self.tags if slot >= x.top] if self.tags else ():
                    del self.tags[slot]
                handler, moves_only = opcodes.HANDLERS.get(x.name) or opcodes.refuse(x.name)
                if handler and (self.tags or not moves_only):
                    self._r.frame, self._is_busy = self, True
                    outcome = handler(self._r, self, x)
                    self._outcome = outcome if type(outcome) in (Tracked, After) else None
            elif event == "exception" and self._is_busy:
                outcome, self._outcome = self._outcome, None
                if type(outcome) is After:
                    outcome.fail()
        except Exception as error:
            self._r.refuse(_within_library(error, frame))
        return self

    def _finish(self, slot: int) -> None:
        """The instruction is done, and has left its result in `slot`, if it has one."""
        outcome, unpassed = self._outcome, self.passing
        self._begin_instruction()
        for tracked in unpassed.values():
            self._r.variables.pin(tracked)
        has_result = outcome and not self._current.name.startswith(("STORE", "DELETE"))
        if type(outcome) is After:
            outcome = outcome.finish(self.slots[slot] if has_result else None)
        if type(outcome) is Tracked and has_result:
            if _holds(outcome, self.slots[slot]):
                self.tags[slot] = outcome
            else:
                self._r.variables.pin(outcome)

    def take(self, count: int, keeps_parts: bool = False) -> list[Any]:
        """The instruction's operands, each as its `Tracked` if it has one."""
        operands, variables = [], self._r.variables
        for slot in range(self._current.top - count, self._current.top):
            value, tag = self.slots[slot], self.tags.pop(slot, None)  # an exception may replace one
            if tag and tag.parts is not None and not keeps_parts:
                variables.pin(tag)
            operands.append(variables.find(tag if tag and _holds(tag, value) else value))
        return operands

    def take_stored(self, others: int) -> list[Any]:
        """The other operands, and then the value that is stored, or `MISSING` for a deletion."""
        is_deleted = self._current.name.startswith("DELETE")
        value, *rest = [MISSING] * is_deleted + self.take(others + (not is_deleted))
        return [*rest, value]

    def copy_tag(self, source: int, target: int) -> None:
        if source in self.tags:
            self.tags[target] = self.tags[source]
        else:
            self.tags.pop(target, None)

    def give_back(self, value: Any) -> None:
        frame = self.frame()
        parent = watch_of(frame.f_back)
        if frame.f_code is ROOT:
            self._r.returned = value if type(value) is Tracked else None
        elif parent is None or parent.inspects or frame.f_code in self._r.natives.consumed:
            self._r.natives.inspect(value)
        elif self.is_direct and type(value) is Tracked and parent._outcome is None:
            parent._outcome = value
        else:
            self._r.variables.release(value)

    def namespace(self) -> dict[str, Any]:
        if not self._r.guards.node(self._globals):
            self._r.guards.root(self._globals, str(self._globals.get("__name__")))
        return self._globals

    def frame(self) -> Any:
        """Holding it would keep its tensors alive, in a cycle."""
        frame: Any = sys._getframe()
        while frame.f_trace is not self:
            frame = frame.f_back
        return frame


def _holds(tracked: Tracked, value: Any) -> bool:
    """`len` makes an equal int anew."""
    known = tracked.value
    return value is known or (type(value) is type(known) is int and value == known)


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
    return watch if type(watch := frame and frame.f_trace) is FrameWatch else None
