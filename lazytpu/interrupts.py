"""Keeps Ctrl-C out of the places where it would abort the process, be lost, or leave half a step.

Python runs a signal's handler on the main thread, between instructions and inside some functions of
its C API. Once the device has been used, each handler is reached through `_relay`.
"""

import _thread
import contextlib
import functools
import gc
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from importlib import import_module
from types import FrameType
from typing import Any

from lazytpu.patching import changes
from lazytpu.patching.table import When, patch

Handler = Callable[[int, FrameType | None], Any]

#: Takes SIGTERM's handler, which often saves a checkpoint, and runs it when that can be done.
on_sigterm: Callable[[Handler, FrameType | None], None] | None = None
#: A signal that follows the first by this long does not wait, so that a hang can be broken.
#: One that follows sooner may be a launcher passing on the same key press.
PATIENCE_SECONDS = 1.0

#: `signal` calls these, so replacing them also reaches those who imported its functions by name.
_native: Any = import_module("_signal")
_set_handler, _get_handler = _native.signal, _native.getsignal


class _State:
    def __init__(self) -> None:
        self.is_relaying = False
        #: The frame that is in a section. Holding the frame itself would keep its tensors alive.
        self.owner: tuple[int, object] | None = None
        #: If Ctrl-C is waiting for the section to end, when it came and its handler.
        self.waiting: tuple[float, Handler] | None = None
        #: The exceptions of handlers that ran where raising was not safe.
        self.held: dict[int, BaseException] = {}
        #: See `shielded`: what C++ is given, and the method that it leads to.
        self.shield: Any = None
        self.method: Any = None
        self.idle_references = 0


_state = _State()


class _Relayed(functools.partial[None]):
    """`_relay` with its handler, told apart from a handler that is itself a `partial`."""


def _start_relaying(*_: Any) -> None:
    """For the handlers that are already set, which only the main thread can replace."""
    if not _state.is_relaying and _on_main_thread():
        _state.idle_references = _references()
        _set_each_again(_set_relayed)
        _state.is_relaying = True


def _stop_relaying(*_: Any) -> None:
    _set_each_again(_set_handler)
    _state.is_relaying = False


def _set_each_again(set_handler: Callable[[int, Any], Any]) -> None:
    for number in signal.valid_signals():
        if callable(handler := _get_relayed(number)):
            set_handler(number, handler)


def _set_relayed(number: int, handler: Any, /) -> Any:
    relayed = _Relayed(_relay, handler) if callable(handler) else handler
    return _unwrapped(_set_handler(number, relayed))


def _get_relayed(number: int, /) -> Any:
    return _unwrapped(_get_handler(number))


def relay_sigterm(receiver: Callable[[Handler, FrameType | None], None] | None) -> None:
    global on_sigterm
    on_sigterm = receiver


def handler_of(number: int) -> Handler | None:
    """The program's own, if it is a function."""
    return handler if callable(handler := _get_relayed(number)) else None


def _unwrapped(handler: Any) -> Any:
    return handler.args[0] if isinstance(handler, _Relayed) else handler


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def shielded(method: Callable[[], Any]) -> Any:
    """Stands for a bound method that C++ calls where it must not throw. There can be only one.

    No handler's exception is let out during the call. pybind11 also runs handlers after it has
    fetched a method and before it calls it, where no `try` can reach. All that shows of that
    moment is one more reference to what it fetched.
    The method is called before each handler too, to take an exception that is unwinding C++.
    """
    _state.shield = type("Shield", (), {"__call__": staticmethod(method)})()
    _state.method = method
    return _state.shield


def _references() -> int:
    """Counts references to the shield. A thread paused in the call holds both, and adds none."""
    shield, method = map(sys.getrefcount, (_state.shield, _state.method))
    return shield - method


def _relay(handler: Handler, number: int, frame: FrameType | None) -> None:
    _state.shield()
    if number not in _state.held:
        if number == signal.SIGINT and _must_wait(handler, frame):
            return
        try:
            if number == signal.SIGTERM and on_sigterm:
                on_sigterm(handler, frame)
            else:
                handler(number, frame)
            return
        except BaseException as error:
            if _can_raise(frame):
                raise
            _state.held[number] = error
    elif _can_raise(frame):
        raise _state.held.pop(number)
    # Raise the signal again. Through `map`, or its handler would run right here, for ever.
    (_,) = map(_thread.interrupt_main, [number])  # type: ignore[arg-type]


def _can_raise(frame: FrameType | None) -> bool:
    stack = [each for each in _stack(frame) if each.f_globals is not globals()]
    return not (
        _references() > _state.idle_references
        or any(each.f_code is _state.method.__code__ for each in stack)
        or any(map(_drops_exceptions, stack[:1]))
    )


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _drops_exceptions(frame: FrameType) -> bool:
    """Callbacks run at each garbage collection, as JAX's does, and as weak containers' keys die."""
    collectors = {getattr(callback, "__code__", None) for callback in gc.callbacks}
    is_weak = frame.f_globals.get("__name__") in (weakref.__name__, "_weakrefset")
    return frame.f_code in collectors or (is_weak and frame.f_code.co_name in ("remove", "_remove"))


def _must_wait(handler: Handler, frame: FrameType | None) -> bool:
    now = time.monotonic()
    (since, _), _state.waiting = _state.waiting or (now, handler), None
    if now - since >= PATIENCE_SECONDS or not _is_in_section(frame):
        return False
    _state.waiting = since, handler
    return True


def defer(owner: FrameType) -> None:
    """Ctrl-C waits until `resume(owner)`, or, if that never comes, for as long as `owner` runs."""
    if _on_main_thread() and not _is_in_section(owner.f_back):
        if not _state.is_relaying:  # the device was first used on another thread
            _start_relaying()
        _state.owner = _identity(owner)


def resume(owner: FrameType) -> None:
    """Runs the handler of a Ctrl-C that waited, so it may raise `KeyboardInterrupt`."""
    if _state.owner != _identity(owner):
        return
    _state.owner = None
    waiting, _state.waiting = _state.waiting, None
    if waiting:
        waiting[1](signal.SIGINT, owner)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A section that Ctrl-C waits for."""
    defer(sys._getframe(2))  # past `__enter__`
    try:
        yield
    finally:
        resume(sys._getframe(2))


def _identity(frame: FrameType) -> tuple[int, object]:
    return id(frame), frame.f_code


def _is_in_section(frame: FrameType | None) -> bool:
    return _state.owner is not None and _state.owner in map(_identity, _stack(frame))


patch(
    When.FIRST_USE,
    "`_signal.signal` and `_signal.getsignal`, behind those of `signal`",
    changes.replace("_signal:signal", _set_relayed),
    changes.replace("_signal:getsignal", _get_relayed),
    changes.call("_signal:signal", _start_relaying, _stop_relaying),
    why="An exception from a handler, such as Ctrl-C's, could abort the process or split a "
    "step. The program still sets and gets its own handlers",
    test="execute/test_interrupts.py::"
    "test_a_programs_own_handler_sees_a_whole_step_and_is_given_back",
)
