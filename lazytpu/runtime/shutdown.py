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
CAN_ABANDON = hasattr(_libc, "on_exit") and hasattr(_libc, "_pthread_cleanup_push")
_JAXLIB_POLL_SECONDS = 0.2

_status: int | None = None
_is_abandoning = False
_thread = threading.local()


def set_status(status: int) -> None:
    """Python has no way to. `os._exit` here would skip other handlers, and lose buffered files."""
    global _status
    _status, exit_now = status, os._exit
    os._exit = lambda own: exit_now(own or status)  # type: ignore[assignment]  # ends a forked child
    # C's `exit` runs this after Python has ended. Called again, it runs the remaining handlers.
    with contextlib.suppress(AttributeError):
        _libc["__cxa_atexit"](_libc.exit, ctypes.c_void_p(status), None)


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
    """C's handlers run from the last to the first, so these flush C's files and then end it all."""
    if _status is None:
        _libc.on_exit(_libc._exit, None)
    else:
        _libc["__cxa_atexit"](_libc._exit, ctypes.c_void_p(_status), None)
    _libc["__cxa_atexit"](_libc.fflush, None, None)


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
