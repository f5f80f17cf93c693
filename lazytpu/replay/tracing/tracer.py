"""Runs a function under Python's trace hook, and chooses the frames to follow."""

import contextlib
import gc
import re
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

from lazytpu.ir import source
from lazytpu.replay import origins
from lazytpu.replay.observing.live_calls import LiveCall
from lazytpu.replay.observing.recorder import Recorder
from lazytpu.replay.origins import FOLLOWED_ANYWHERE, Origin
from lazytpu.replay.plans.trace import Trace
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.replay.tracing import frames
from lazytpu.replay.tracing.purity import impure
from lazytpu.replay.tracing.watches import ROOT, FrameWatch, call_function, watch_of
from lazytpu.tape import listener
from lazytpu.tape.listener import Event, Role
from lazytpu.tape.tape import state

#: What these do lasts no longer than an object of the run.
_PASSED_OVER = re.compile(r"RemovableHandle.__init__|Weak.*<locals>._?remove")
#: All that these modules do is on the tape or reaches the listener, whatever they are given.
_SELF_REPORTING = ("lazytpu.record.dispatch", "lazytpu.device.training.step_hooks")
#: The modules of the runtime that a function may call. All that they do shows on the tape.
_CALLABLE = (".composites.jax_calls", ".control_flow.operators", ".control_flow.scanning")
_SHOW_WARNING = vars(warnings)["_showwarnmsg"].__code__


def observe(given: list[Any], opened: set[Any]) -> tuple[Any, Trace | NotReplayableError]:
    """The function's result, and its trace. `opened` has the live calls to trace instead."""
    recorder, outer = Recorder(given, opened), (sys.gettrace(), listener.thread.listener)
    with contextlib.closing(recorder):
        try:
            with gc_paused():  # its callbacks and finalizers would pass for the function's work
                listener.thread.listener = tracer = Tracer(recorder)
                sys._getframe().f_trace_opcodes = True  # Python 3.12 needs that before `settrace`
                sys.settrace(tracer.on_call)
                result = call_function(*given)
        finally:
            sys.settrace(outer[0])
            listener.thread.listener = outer[1]
        try:
            return result, recorder.refusal or recorder.finish(result)
        except Exception as error:
            return result, recorder.refuse(error)


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        gc.enable() if was_enabled else None


class Tracer:
    """It is also the listener, to which the runtime tells what the tape does not show."""

    def __init__(self, recorder: Recorder) -> None:
        self._r, self._entered, self._is_busy = recorder, set[int](), False

    def _guarded(self, work: Any, *args: Any) -> Any:
        """Does the observer's own work, unobserved."""
        try:
            self._is_busy = True
            return work(*args) if self._r.is_tracing else None
        except Exception as error:
            self._r.refuse(error)
        finally:
            self._is_busy = False

    def _listens(self) -> bool:
        return not (self._is_busy or self._r.live_call or state.tape.tracing)

    def hear(self, event: Event, *details: Any) -> None:
        r = self._r
        if event is Event.UNREPEATABLE and self._listens():
            r.refuse(NotReplayableError(*details))
        elif event is Event.RANDOM_STATE and self._listens():
            self._guarded(r.cutter.note_random_state, sys._getframe(2))
        elif self._listens():
            handlers = {Event.DRAW: r.cutter.note_draw, Event.OPTIMIZER_BEGINS: r.begin_transaction}
            self._guarded(handlers.get(event, r.end_transaction), *details)

    def call_live(self, function: Any, args: Any, kwargs: dict[str, Any], role: Role) -> Any:
        if not self._listens():
            return function(*args, **kwargs)
        caller = watch_of(sys._getframe(2))
        is_direct = caller is not None and not caller.mutes
        live = self._guarded(LiveCall, self._r, function, args, kwargs, role, is_direct)
        try:
            result = function(*args, **kwargs)
        except BaseException:
            self._r.refuse(NotReplayableError(f"`{function.__qualname__}` raised an error"))
            raise
        self._guarded(LiveCall.end_function, live, result)
        return result

    def on_call(self, frame: Any, event: str, arg: Any) -> Any:
        if not self._r.is_tracing:
            return sys.settrace(None)
        if self._is_busy:
            return None
        if self._r.live_call is not None:
            return self._r.live_call.note_frame(frame, origins.of_frame(frame))
        if type(frame.f_trace) is FrameWatch:  # a generator goes on
            return frame.f_trace
        return self._guarded(self._enter, frame, origins.of_frame(frame), watch_of(frame.f_back))

    def _enter(self, frame: Any, origin: Origin, parent: FrameWatch | None) -> FrameWatch | None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code is _SHOW_WARNING and not state.tape.tracing:
            raise NotReplayableError("PyTorch or lazytpu gives a warning in it")
        if code is source.RUN_BACKWARD and not state.tape.tracing:
            self._r.before_backward(frame.f_locals["t_outputs"], frame.f_locals["args"][1])
        if module in _SELF_REPORTING or (module == listener.__name__ and not state.tape.tracing):
            return None
        if parent and (parent.mutes or (parent.is_in_engine and origin is Origin.PATCH)):
            parent = None  # the frame is part of an op
        if parent and origin is Origin.RUNTIME:
            return self._enter_runtime(frame, module, parent)
        is_followed = origin in FOLLOWED_ANYWHERE or code is ROOT
        if is_followed or (parent and not _PASSED_OVER.fullmatch(code.co_qualname)):
            return self._follow(frame, origin, parent)
        return None

    def _follow(self, frame: Any, origin: Origin, parent: FrameWatch | None) -> FrameWatch:
        if frame.f_code.co_name == "<module>":
            raise NotReplayableError("it imports a module for the first time, or uses `eval`")
        watch = FrameWatch(self._r, frame, origin)
        function = watch.slots.function
        is_made = function in self._r.made_functions or frame.f_code is ROOT
        is_hook = parent and parent.is_in_engine and origin in FOLLOWED_ANYWHERE
        if parent and parent.callee is function:
            watch.tags, watch.is_direct = parent.passing, True
            parent.passing, parent.callee = {}, None
        elif is_hook and not (is_made or self._r.guards.node(function)):
            reason = f"autograd calls `{function.__qualname__}`, a hook that no guard can find"
            raise NotReplayableError(reason, "Register it on the parameter, and not on a node.")
        if id(frame.f_code) not in self._entered:
            self._entered.add(id(frame.f_code))
            self._r.variables.note_constants(frame.f_code.co_consts)
        if not is_made and id(function) not in self._entered:
            self._entered.add(id(function))
            self._guard_function(function)
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = watch, False, True
        return watch

    def _enter_runtime(self, frame: Any, module: str, parent: FrameWatch) -> Any:
        """It may read all that it is given. What else it reads, the modes and the tape cover."""
        function, package = frames.Slots(frame).function, module.partition(".")[0]
        if parent.callee is function and parent.origin in FOLLOWED_ANYWHERE:
            is_open = package == "lazytpu" and not module.endswith(_CALLABLE)
            if is_open or (package in origins.JAX and not origins.is_in_call_jax()):
                raise impure(f"{package}.{function.__qualname__}")
        if "importlib" not in package and not frame.f_code.co_name.startswith("__"):
            self._r.guards.hold(function, if_known=True)
            self._r.natives.inspect(list(frame.f_locals.values()))

    def _guard_function(self, function: types.FunctionType) -> None:
        """One that came through C code is held by identity."""
        guards = self._r.guards
        node = guards.node(function) or guards.root(function, function.__qualname__)
        guards.check(node, "{0}.__code__ is not {1}", function.__code__)
        guards.check(node, "{0}.__globals__ is not {1}", function.__globals__)
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                guards.read(node, f"{{0}}.{name}", defaults, f".{name}")
                self._r.state.guard_whole(defaults)
        for i, cell in enumerate(function.__closure__ or ()):
            guards.read(node, "{0}.__closure__[{1}]", cell, "", i)
