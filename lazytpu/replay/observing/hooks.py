"""Python's trace and profile hooks, which show the lines and the calls of a run."""

from __future__ import annotations

import contextlib
import dis
import gc
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from lazytpu.execute.ranks import offers
from lazytpu.ir import source
from lazytpu.record import collective, fallback, rng
from lazytpu.replay import live, origins
from lazytpu.replay.guards import bytecode
from lazytpu.replay.guards.mentions import Mentions
from lazytpu.replay.guards.survey import Survey
from lazytpu.replay.live import Role
from lazytpu.replay.observing import natives
from lazytpu.replay.observing.host_ops import HostOps
from lazytpu.replay.observing.recorder import Begun, Recorder
from lazytpu.replay.origins import Origin
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

_C: Any = torch._C

Handler = Callable[[Recorder, dict[str, Any]], None]


def _refusing(reason: str, advice: str = "") -> Handler:
    def refuse(recorder: Recorder, variables: dict[str, Any]) -> None:
        raise NotReplayableError(reason, advice)

    return refuse


#: What the runtime does off the tape, by the id of the code that does it.
_HANDLERS: dict[int, Handler] = {
    id(rng.next_key.__code__): lambda r, v: r.randomness.before_key(v["args"], v["kwargs"]),
    id(rng.Stream.get_state.__code__): lambda r, v: r.randomness.note_saved(),
    id(rng.Stream.set_state.__code__): lambda r, v: r.randomness.before_setting(v["state"]),
    id(rng.Stream.manual_seed.__code__): lambda r, v: r.randomness.before_setting(None),
    id(source.RUN_BACKWARD): lambda r, v: r.graphs.before_backward(v["t_outputs"], v["args"][1]),
    id(fallback.run_on_cpu.__code__): _refusing("one of its ops runs on the CPU"),
    id(collective.plain.__code__): _refusing("it calls a collective of torch.distributed"),
    id(offers.on_host.__code__): _refusing("it waits for other ranks"),
    id(Storage.assign.__code__): _refusing("it replaces a tensor's memory"),
}


class _Lines:
    """Those of one function that have run."""

    def __init__(self, frame: FrameType, mentions: Mentions) -> None:
        self.code, self.namespace, self._mentions = frame.f_code, frame.f_globals, mentions
        self.numbers: set[int] = set()
        lines = bytecode.lines_of(self.code).items()
        self._reflective = {number: line for number, line in lines if line.naming or line.reflects}
        self._begun: bytecode.Line | None = None

    def __call__(self, frame: FrameType, event: str, arg: Any) -> _Lines:
        self.numbers.add(number := frame.f_lineno)
        ended, self._begun = self._begun, self._reflective.get(number)
        if ended is not None:  # it may have assigned the name that it then used
            self._mentions.add_reflection(self.code, ended, frame.f_locals)
        if self._begun is not None and self._begun is not ended:
            self._mentions.add_reflection(self.code, self._begun, frame.f_locals)
        return self


class Hooks:
    def __init__(self, recorder: Recorder, survey: Survey, mentions: Mentions) -> None:
        self._recorder, self._mentions = recorder, mentions
        self._mode = HostOps(recorder, survey, lambda: self._is_watching)
        self._is_mode_hidden = False
        self._lines: dict[tuple[int, int], _Lines] = {}
        self._is_watching = True
        #: The frames at whose end that changes back.
        self._turns: list[FrameType] = []
        self._live: tuple[FrameType, Begun] | None = None
        self._drawing: FrameType | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        trace, profile, collects = sys.gettrace(), sys.getprofile(), gc.isenabled()
        try:
            gc.disable()  # its callbacks and finalizers would pass for the function's own work
            with self._mode:
                sys.setprofile(self._on_profile)
                sys.settrace(self._on_call)
                try:
                    yield
                finally:
                    sys.settrace(trace)
                    # What cProfile installs cannot be called from Python.
                    sys.setprofile(profile if callable(profile) else None)
                    getattr(profile, "enable", lambda: None)()
        finally:
            if collects:
                gc.enable()
            for lines in self._lines.values():
                self._mentions.add_lines(lines.code, lines.namespace, lines.numbers)
            self._mentions.add_relayed_names()

    def path(self) -> int:
        """Equal for runs that took the same lines."""
        return hash(frozenset((key, *sorted(x.numbers)) for key, x in self._lines.items()))

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> _Lines | None:
        recorder, code = self._recorder, frame.f_code
        if recorder.is_busy:
            return None
        if (id(code) in _HANDLERS or live.may_be(code)) and self._intercept(frame):
            return None
        origin = origins.of_file(code.co_filename)
        if origin is (Origin.MUTED if self._is_watching else Origin.USER):
            self._turn(frame)
        if not self._is_watching or origin is Origin.WRAPPER:
            return None
        key = id(code), id(frame.f_globals)
        lines = self._lines.get(key) or self._lines.setdefault(key, _Lines(frame, self._mentions))
        lines.numbers.add(frame.f_lineno)
        return lines

    def _turn(self, frame: FrameType) -> None:
        self._turns.append(frame)
        self._is_watching = not self._is_watching

    def _intercept(self, frame: FrameType) -> bool:
        """Says whether the frame is a live call's."""
        recorder, invocation = self._recorder, None
        with recorder.working():
            if state.tape.tracing:  # nothing in a trace reaches past its own tape
                return False
            invocation = live.invocation_of(frame, self._is_watching)
            if recorder.refusal is None and invocation is not None:
                is_direct = self._is_watching and invocation.role is Role.UPDATE
                if is_direct:
                    recorder.randomness.check()
                self._live = frame, recorder.begin(invocation, is_direct)
            elif recorder.refusal is None and (handler := _HANDLERS.get(id(frame.f_code))):
                handler(recorder, frame.f_locals)
                self._drawing = frame if frame.f_code is rng.next_key.__code__ else self._drawing
        if invocation is not None:
            self._live, recorder.is_busy = self._live or (frame, None), True  # type: ignore[assignment]
        return invocation is not None

    def _on_profile(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "return":
            if self._live is not None and self._live[0] is frame:
                self._end_live_call(frame, arg)
            elif self._turns and self._turns[-1] is frame:
                self._turn_back()
            if frame is self._drawing:
                self._drawing = None
                with self._recorder.working():
                    self._recorder.randomness.pass_over()
        elif event == "c_call":
            self._before_native(frame, arg)
        elif event != "call":
            if self._is_mode_hidden:
                self._is_mode_hidden = False
                _C._push_on_torch_function_stack(self._mode)
            elif (
                arg is print and self._turns and self._turns[-1] is frame and not self._is_watching
            ):
                self._turn_back()

    def _turn_back(self) -> None:
        self._turns.pop()
        self._is_watching = not self._is_watching

    def _before_native(self, frame: FrameType, function: Any) -> None:
        # PyTorch's Python takes other paths where it finds a mode, so it must not find this one.
        if function.__name__.startswith("_has_torch_function"):
            depth = _C._len_torch_function_stack()
            if depth and _C._get_function_stack_at(depth - 1) is self._mode:
                self._is_mode_hidden = True
                _C._pop_torch_function_stack()
        elif self._is_watching and frame.f_trace is not None and self._recorder.is_listening:
            if function is print:
                self._turn(frame)
            elif not natives.is_pure(function):
                self._recorder.refusal = NotReplayableError(
                    f"it calls `{natives.module_of(function)}.{function.__name__}`, which may do "
                    "something else each time",
                    "Call that outside the function, and pass the result as a float or a tensor.",
                )

    def _end_live_call(self, frame: FrameType, result: Any) -> None:
        assert self._live is not None
        recorder, begun = self._recorder, self._live[1]
        self._live, recorder.is_busy = None, False
        if begun is None:
            return
        with recorder.working():
            if not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
                raise NotReplayableError(f"`{frame.f_code.co_qualname}` raised an error")
            recorder.end(begun, result, varies=False)
            for tensor in result if begun.role is Role.READ else ():
                recorder.pin_contents(tensor, may_differ=True)
