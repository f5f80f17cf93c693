"""Runs a function under Python's trace hook, and gives each instruction to its handler."""

import contextlib
import re
import sys
import warnings
from typing import Any

from lazytpu import collector, interrupts
from lazytpu.ir import source
from lazytpu.replay import NotReplayableError, frames, refuse
from lazytpu.replay.kinds import MISSING
from lazytpu.replay.observing.live_calls import LiveCall
from lazytpu.replay.observing.recorder import Recorder
from lazytpu.replay.observing.registers import After, Tracked
from lazytpu.replay.tracing import opcodes
from lazytpu.replay.tracing.natives import impure
from lazytpu.tape import listener
from lazytpu.tape.listener import Event, Role
from lazytpu.tape.tape import state

#: What these do lasts no longer than an object of the run, or is part of an op on a `DTensor`.
_PASSED_OVER = re.compile(
    r"RemovableHandle.__init__|Weak.*<locals>._?remove|_unsafe_preserve_version_counter.*"
    r"|_extract_tensors|(OpDispatcher|ShardingPropagator)\..*|AsyncCollectiveTensor.__torch_disp.*"
    r"|GenerationTracker.tag|ExactWeakKeyDictionary.*<lambda>"  # Dynamo's table of live modules
    r"|Optimizer.*_graph_capture_health_check"  # in torch 2.11 it may load a GPU's driver
)
#: All that these modules do is on the tape or reaches the listener, whatever they are given.
_SELF_REPORTING = ("lazytpu.record.dispatch", "lazytpu.device.training.step_hooks")
#: The modules of the runtime that a function may call. All that they do shows on the tape.
_CALLABLE = (".composites.jax_calls", ".control_flow.operators", ".control_flow.scanning")
_SHOW_WARNING = vars(warnings)["_showwarnmsg"].__code__


def observe(given: list[Any], opened: set[Any]) -> tuple[Any, Any]:
    """The function's result, and its plan or why it has none."""
    recorder, outer = Recorder(given, opened), (sys.gettrace(), listener.thread.listener)
    # Finalizers and the collector's callbacks would pass for the function's own work.
    with contextlib.closing(recorder), collector.paused():
        try:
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
            return result, recorder.give_up(error)


class Tracer:
    """It is also the listener, to which the runtime tells what the tape does not show."""

    def __init__(self, recorder: Recorder) -> None:
        self._r, self._entered, self._is_busy = recorder, set[int](), False
        self._handlers = {
            Event.UNREPEATABLE: refuse,
            Event.DRAW: recorder.cutter.note_draw,
            Event.RANDOM_STATE: recorder.cutter.note_random_state,
            Event.FREE: recorder.freed.append,
            Event.OPTIMIZER_BEGINS: recorder.begin_transaction,
            Event.OPTIMIZER_ENDS: recorder.end_transaction,
        }

    def _guarded(self, work: Any, *args: Any) -> Any:
        """Does the observer's own work, unobserved."""
        try:
            self._is_busy = True
            return work(*args) if self._r.is_tracing else None
        except Exception as error:
            self._r.give_up(error)
        finally:
            self._is_busy = False

    def _listens(self) -> bool:
        return self._r.is_tracing and not (self._is_busy or self._r.live_call or state.tape.tracing)

    def hear(self, event: Event, *details: Any) -> None:
        if self._listens():
            self._guarded(self._handlers[event], *details)

    def call_live(self, function: Any, args: Any, kwargs: dict[str, Any], role: Role) -> Any:
        if not self._listens():
            return function(*args, **kwargs)
        caller = watch_of(sys._getframe(2))
        is_direct = caller is not None and not caller.mutes
        live = self._guarded(LiveCall, self._r, role, (function, args, kwargs), is_direct)
        try:
            result = function(*args, **kwargs)
        except BaseException:
            self._r.give_up(NotReplayableError(f"`{function.__qualname__}` raised an error"))
            raise
        self._guarded(LiveCall.end_function, live, result)
        return result

    def on_call(self, frame: Any, event: str, arg: Any) -> Any:
        if not self._r.is_tracing:
            return sys.settrace(None)
        if self._is_busy or self._r.live_call:
            return None if self._is_busy else self._r.live_call.note_frame(frame)
        if type(frame.f_trace) is FrameWatch:  # a generator goes on
            return frame.f_trace
        return self._guarded(self._enter, frame, frames.origin_of(frame), watch_of(frame.f_back))

    def _enter(self, frame: Any, origin: str, parent: Any) -> Any:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code is _SHOW_WARNING and not state.tape.tracing:
            refuse("PyTorch or lazytpu gives a warning in it")
        if module == interrupts.__name__ and code.co_name == "_relay":
            refuse("a signal's handler ran in it")
        if code is source.RUN_BACKWARD and not state.tape.tracing:
            self._r.before_backward(frame.f_locals["t_outputs"], frame.f_locals["args"][1])
        if module in _SELF_REPORTING or (module == listener.__name__ and not state.tape.tracing):
            return None
        if parent and (parent.mutes or (parent.is_in_engine and origin is frames.PATCH)):
            parent = None  # the frame is part of an op
        if parent and origin is frames.RUNTIME:
            return self._enter_runtime(frame, module, parent)
        is_followed = origin in frames.FOLLOWED_ANYWHERE or code is ROOT
        if is_followed or (parent and not _PASSED_OVER.fullmatch(code.co_qualname)):
            return self._follow(frame, origin, parent)

    def _follow(self, frame: Any, origin: str, parent: Any) -> Any:
        if frame.f_code.co_name == "<module>":
            refuse("it imports a module for the first time, or uses `eval`")
        watch = FrameWatch(self._r, frame, origin)
        function = watch.slots[frames.FUNCTION_SLOT]
        is_made = function in self._r.made_functions or frame.f_code is ROOT
        is_hook = parent and parent.is_in_engine and origin in frames.FOLLOWED_ANYWHERE
        if parent and parent.callee is function:
            watch.tags, watch.is_direct = parent.passing, True
            parent.passing, parent.callee = {}, None
        elif is_hook and not (is_made or self._r.guards.node(function)):
            advice = "Register it on the parameter, and not on a node of the graph."
            refuse(f"autograd calls `{function.__qualname__}`, a hook that no guard finds", advice)
        if id(frame.f_code) not in self._entered:
            self._entered.add(id(frame.f_code))
            self._r.variables.note_constants(frame.f_code.co_consts)
        if not is_made and id(function) not in self._entered:
            self._entered.add(id(function))
            self._guard_function(function)
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = watch, False, True
        return watch

    def _enter_runtime(self, frame: Any, module: str, parent: "FrameWatch") -> Any:
        """It may read all that it is given. What else it reads, the modes and the tape cover."""
        function, package = frames.Slots(frame)[frames.FUNCTION_SLOT], module.partition(".")[0]
        if parent.callee is function and parent.origin in frames.FOLLOWED_ANYWHERE:
            is_open = package == "lazytpu" and not module.endswith(_CALLABLE)
            if is_open or (package in frames.JAX and not frames.is_in_call_jax()):
                impure(f"{package}.{function.__qualname__}")
        if "importlib" not in package and not frame.f_code.co_name.startswith("__"):
            self._r.guards.hold(function, if_known=True)
            self._r.natives.inspect(list(frame.f_locals.values()))

    def _guard_function(self, function: Any) -> None:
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


def call_function(args: list[Any], kwargs: dict[str, Any], function: Any) -> Any:
    """The first frame that is watched."""
    return function(*args, **kwargs)


ROOT = call_function.__code__


class FrameWatch:
    def __init__(self, recorder: Recorder, frame: Any, origin: str) -> None:
        self._r, self.origin, self.slots = recorder, origin, frames.Slots(frame)
        self._instructions, self._globals = frames.instructions_of(frame.f_code), frame.f_globals
        #: The slots whose values a replay can change.
        self.tags: dict[int, Tracked] = {}
        #: Whether its caller takes its result with no C code in between.
        self.is_direct = False
        self._current = self._offset = None  # type: Any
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

    def __call__(self, frame: Any, event: str, arg: Any) -> "FrameWatch | None":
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
                if x.name not in opcodes.HANDLERS:
                    refuse(f"it has the instruction {x.name}, as a `class` or `eval` may")
                handler, moves_only = opcodes.HANDLERS[x.name]
                if handler and (self.tags or not moves_only):
                    self._r.frame, self._is_busy = self, True
                    outcome = handler(self._r, self, x)
                    self._outcome = outcome if type(outcome) in (Tracked, After) else None
            elif event == "exception" and self._is_busy:
                outcome, self._outcome = self._outcome, None
                if type(outcome) is After:
                    outcome.fail()
        except Exception as error:
            self._r.give_up(_within_library(error, frame))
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

    def take_stored(self, others: int, *name: str) -> list[Any]:
        """The other operands, any name, and the stored value, or `MISSING` for a deletion."""
        is_deleted = self._current.name.startswith("DELETE")
        value, *rest = [MISSING] * is_deleted + self.take(others + (not is_deleted))
        return [*rest, *name, value]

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


def _within_library(error: Exception, frame: Any) -> Exception:
    """Adds the function that the user's line has called, where the cause lies deeper."""
    called = None
    while frame.f_back and frame.f_code is not ROOT and frames.origin_of(frame) is not frames.USER:
        name, frame = frame.f_code.co_qualname, frame.f_back
        called = called if "<" in name or name.rpartition(".")[2].startswith("_") else name
    if called and isinstance(error, NotReplayableError):
        error.reason = f"in `{called}`, {error.reason}"
    return error


def watch_of(frame: Any) -> FrameWatch | None:
    return watch if type(watch := frame and frame.f_trace) is FrameWatch else None
