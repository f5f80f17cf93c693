"""Calls XLA's compiler on a thread of its own, so that Ctrl-C can end the wait for it.

On the main thread jaxlib gives up the wait by itself. It then frees the program that its own
thread is still compiling, and the process crashes. On another thread it sees no signal.
"""

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any

from lazytpu import interrupts

#: A signal that the system gives to another thread is noticed after this long.
_POLL_SECONDS = 0.2


class _Job:
    def __init__(self, work: Callable[[], Any]) -> None:
        self._work, self.is_done = work, False
        self.result: Any = None
        self.error: BaseException | None = None
        # Ctrl-C can leave an `Event` locked, and makes `Thread.join` take a thread for ended.
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        try:
            self.result = self._work()
        except BaseException as error:
            self.error = error
        self.is_done = True
        self._running.release()

    def wait(self) -> None:
        while not self.is_done:
            self._running.acquire(timeout=_POLL_SECONDS)


#: The compiles whose results nobody has taken yet.
_jobs: dict[Hashable, _Job] = {}
os.register_at_fork(after_in_child=_jobs.clear)


def run(key: Hashable, work: Callable[[], Any]) -> Any:
    """The result of `work`. After Ctrl-C it goes on, and the next call with its key takes it up."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    if (job := _jobs.get(key)) is None:
        for unwanted in [other for other, known in _jobs.items() if known.is_done]:
            del _jobs[unwanted]
        with interrupts.deferred():
            job = _jobs[key] = _Job(work)
            try:
                threading.Thread(target=job.run, name="lazytpu-compile", daemon=True).start()
            except RuntimeError:  # from Python 3.12 on, an exit handler can start no thread
                job.run()
    job.wait()
    del _jobs[key]
    if job.error is not None:
        raise job.error
    return job.result


@atexit.register
def _wait_for_jobs() -> None:
    """XLA cannot be stopped, and crashes if Python is taken down around it."""
    if all(job.is_done for job in _jobs.values()):
        return
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        print("lazytpu: waiting for a compile to end. Ctrl-C ends it now.", file=sys.stderr)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for job in _jobs.values():
        job.wait()
