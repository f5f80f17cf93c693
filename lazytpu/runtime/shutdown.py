"""What a process does after Python's exit handlers: its status, and leaving a compile unfinished.

XLA cannot be stopped, and exiting around it crashes in three ways. jaxlib's wait takes the GIL
every 0.2 s, and during shutdown Python answers that by unwinding the thread, which aborts in C++.
After shutdown the same call finds no interpreter. And C++ destroys statics that XLA is using.
"""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator

_libc = ctypes.CDLL(None)
#: Whether the C library is glibc. With another, a process must wait for its compiles.
CAN_ABANDON = all(
    hasattr(_libc, name)
    for name in ("on_exit", "_pthread_cleanup_push", "__cxa_thread_atexit_impl")
)
_JAXLIB_POLL_SECONDS = 0.2

_is_abandoning = False
_thread = threading.local()


def set_status(status: int) -> None:
    """Python has no way to. `os._exit` here would skip other handlers, and lose buffered files."""
    exit_now = os._exit
    os._exit = lambda own: exit_now(own or status)  # type: ignore[assignment]  # ends a forked child
    # C's `exit` runs this after Python has ended. Called again, it runs the remaining handlers.
    with contextlib.suppress(AttributeError):
        _call_in_exit(_libc.exit, ctypes.c_void_p(status))


def _call_in_exit(function: object, argument: object) -> None:
    """Has C's `exit` make this call, the latest first. With glibc it precedes all of C's handlers.

    glibc takes it for the destructor of one of this thread's variables, so the caller must be the
    thread that exits.
    """
    register = _libc["__cxa_thread_atexit_impl" if CAN_ABANDON else "__cxa_atexit"]
    register(function, argument, function)  # the last is any address in the function's library


class _Unfinished:
    """Belongs to a thread that is in XLA. Python deletes it at shutdown, or in a forked child."""

    is_armed = True

    def __del__(self) -> None:
        global _is_abandoning
        if not self.is_armed or _is_abandoning:
            return
        if sys.is_finalizing():
            _is_abandoning = True
            _skip_destructors()
            _slow_other_threads()
            time.sleep(1.5 * _JAXLIB_POLL_SECONDS)  # each thread in jaxlib stops at its next poll
        else:
            atexit.register(_skip_destructors)  # the thread is gone, and XLA's locks may be held


def _skip_destructors() -> None:
    """Flushes C's files, and makes `_exit` the first of C's handlers, which gets the status.

    The latest handler runs first, and XLA adds one whenever it first uses a static. So `_exit` is
    registered only once `exit` has begun. It ignores the second argument that `on_exit` lacks here.
    """
    _call_in_exit(_libc.on_exit, _libc._exit)
    _call_in_exit(_libc.fflush, None)


def _slow_other_threads() -> None:
    """On a few cores, XLA's would make the rest of Python's shutdown take several times as long."""
    with contextlib.suppress(OSError):
        for thread in {*map(int, os.listdir("/proc/self/task"))} - {threading.get_native_id()}:
            with contextlib.suppress(OSError):  # it has ended
                os.setpriority(os.PRIO_PROCESS, thread, 19)


@contextlib.contextmanager
def abandonable() -> Iterator[None]:
    """For a daemon thread. The process may end, and will not wait, while it is in this block."""
    if not CAN_ABANDON:
        yield
        return
    # glibc calls this handler before it unwinds any frame, so the thread sleeps where it is.
    # Python 3.14 does the same by itself.
    handler = ctypes.create_string_buffer(64)
    _libc._pthread_cleanup_push(handler, _libc.pause, None)
    _thread.unfinished = _Unfinished()
    try:
        yield
    finally:
        _thread.unfinished.is_armed = False
        _libc._pthread_cleanup_pop(handler, 0)
