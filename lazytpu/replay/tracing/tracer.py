"""Python's trace hook, which chooses the frames to follow."""

from __future__ import annotations

import dis
import functools
import gc
import re
import sys
import types
from types import CodeType, FrameType
from typing import Any

from lazytpu.record import dispatch
from lazytpu.replay import live, origins
from lazytpu.replay.observing.doors import HANDLERS as DOORS
from lazytpu.replay.observing.doors import TRUSTED
from lazytpu.replay.observing.live_calls import LiveCall
from lazytpu.replay.observing.recorder import Recorder
from lazytpu.replay.origins import FOLLOWED_ANYWHERE, Origin
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.replay.tracing import frames
from lazytpu.replay.tracing.purity import impure
from lazytpu.replay.tracing.watches import ROOT, FrameWatch, call_function, watch_of
from lazytpu.tape.tape import state

#: What these do lasts no longer than an object of the run, or is seen to elsewhere.
_PASSED_OVER = re.compile(r"RemovableHandle.__init__|Weak.*<locals>._?remove|_(before|after)_step")
_DISPATCH = dispatch.dispatch.__code__


class Tracer:
    def __init__(self, recorder: Recorder, opened: set[CodeType]) -> None:
        """`opened` has the live methods that are followed instead."""
        self.recorder, self._opened = recorder, opened
        self._entered: set[int] = set()

    def run(self, given: list[Any]) -> Any:
        trace, collects = sys.gettrace(), gc.isenabled()
        try:
            gc.disable()  # its callbacks and finalizers would pass for the function's own work
            sys._getframe().f_trace_opcodes = True  # Python 3.12 needs that before `settrace`
            sys.settrace(self._on_call)
            return call_function(*given)
        finally:
            sys.settrace(trace)
            if collects:
                gc.enable()

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        recorder, code = self.recorder, frame.f_code
        if not recorder.is_tracing:
            return sys.settrace(None)
        origin = origins.of_frame(frame)
        if recorder.live_call is not None:
            return recorder.live_call.note_frame(frame, origin)
        if type(frame.f_trace) is FrameWatch:  # a generator goes on
            return frame.f_trace
        parent = watch_of(frame.f_back)
        if parent and (
            parent.mutes or code is _DISPATCH or (parent.is_in_engine and origin is Origin.PATCH)
        ):
            parent = None  # the frame is part of an op
        is_followed = origin in FOLLOWED_ANYWHERE or code is ROOT
        try:
            if (id(code) in DOORS or live.may_be(code)) and not state.tape.tracing:
                if self._begin_live_call(frame, parent):
                    return functools.partial(_until_return, recorder)
                if id(code) in DOORS and DOORS[id(code)](recorder, frame) is not NotImplemented:
                    return None
            if parent and origin is Origin.RUNTIME:
                return self._enter_runtime(frame, parent)
            if is_followed or (parent and not _PASSED_OVER.fullmatch(code.co_qualname)):
                return self._follow(frame, origin, parent)
        except Exception as error:
            recorder.refuse(error)
        return None

    def _begin_live_call(self, frame: FrameType, parent: FrameWatch | None) -> bool:
        function = frames.Slots(frame).function
        tags = parent.passing if parent and parent.callee is function else None
        invocation = live.invocation_of(frame, tags or {}, may_be_method=parent is not None)
        if invocation is None or frame.f_code in self._opened:
            return False
        if parent and tags is not None:
            parent.passing = None
            self._guard_function(function)
        frame.f_trace_lines = False
        return bool(LiveCall(self.recorder, invocation, is_direct=parent is not None))

    def _follow(self, frame: FrameType, origin: Origin, parent: FrameWatch | None) -> FrameWatch:
        if frame.f_code.co_name == "<module>":
            raise NotReplayableError("it imports a module for the first time, or uses `eval`")
        watch = FrameWatch(self.recorder, frame, origin)
        function = watch.slots.function
        if parent and parent.callee is function:
            watch.tags, watch.is_direct, parent.passing, parent.callee = (
                parent.passing or {},
                True,
                None,
                None,
            )
        elif parent and parent.is_in_engine and origin in FOLLOWED_ANYWHERE:
            self._refuse_unknown_hook(function)
        self._guard_function(function)
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = watch, False, True
        return watch

    def _enter_runtime(self, frame: FrameType, parent: FrameWatch) -> None:
        """It may read all that it is given. What else it reads, the modes and the tape cover."""
        code, function = frame.f_code, frames.Slots(frame).function
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if parent.callee is function and parent.origin in FOLLOWED_ANYWHERE:
            is_open = package == "lazytpu" and not code.co_filename.endswith(TRUSTED)
            if is_open or (package in origins.JAX and not origins.is_in_call_jax()):
                raise impure(f"{package}.{code.co_qualname}")
        if "importlib" not in package and not code.co_name.startswith("__"):
            self.recorder.guards.hold(function, if_known=True)
            self.recorder.natives.inspect(list(frame.f_locals.values()))

    def _refuse_unknown_hook(self, function: Any) -> None:
        recorder = self.recorder
        if id(function) not in recorder.guards.objects and function not in recorder.made_functions:
            raise NotReplayableError(
                f"autograd calls `{function.__qualname__}`, a hook that no guard can find",
                "Register it on the parameter, and not on a node of the graph.",
            )

    def _guard_function(self, function: types.FunctionType) -> None:
        """Unless the run has made it. One that came through C code is held by identity."""
        guards, code = self.recorder.guards, function.__code__
        if id(code) not in self._entered:
            self._entered.add(id(code))
            self.recorder.variables.note_constants(code.co_consts)
        if (
            id(function) in self._entered
            or function in self.recorder.made_functions
            or code is ROOT
        ):
            return
        node = guards.objects.get(id(function)) or guards.root(function, function.__qualname__)
        self._entered.add(id(function))
        guards.check(node, "{0}.__code__ is not {1}", code)
        guards.check(node, "{0}.__globals__ is not {1}", function.__globals__)
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                guards.read(node, f"{{0}}.{name}", defaults, f".{name}")
                self.recorder.state.guard_whole(defaults)
        for i, cell in enumerate(function.__closure__ or ()):
            guards.read(node, "{0}.__closure__[{1}]", cell, "", i)


def _until_return(recorder: Recorder, frame: FrameType, event: str, result: Any) -> Any:
    """The trace function of a frame that a replay runs for real."""
    if event == "return" and recorder.is_tracing and recorder.live_call:
        try:
            if not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
                raise NotReplayableError(f"`{frame.f_code.co_qualname}` raised an error")
            recorder.live_call.end_function(result)
        except Exception as error:
            recorder.refuse(error)
    return frame.f_trace
