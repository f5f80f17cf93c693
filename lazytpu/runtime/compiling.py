"""Calls XLA's compiler on other threads, so that compiles overlap and Ctrl-C can end a wait.

On the main thread jaxlib gives up the wait by itself. It then frees the program that its own
thread is still compiling, and the process crashes. On another thread it sees no signal.
"""

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from lazytpu import interrupts

#: A signal that the system gives to another thread is noticed after this long.
_POLL_SECONDS = 0.2


class _Job:
    def __init__(self, work: Callable[[], Any], lane: "_Lane") -> None:
        self._work, self.lane, self.is_done = work, lane, False
        self.result: Any = None
        self.error: BaseException | None = None
        #: Whoever takes this lock runs the job.
        self.claim = threading.Lock()
        # Ctrl-C can leave an `Event` locked, and makes `Thread.join` take a thread for ended.
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        if not self.claim.acquire(blocking=False):
            return
        try:
            self.result = self._work()
        except BaseException as error:
            self.error = error
        self.is_done = True
        self._running.release()

    def wait(self) -> None:
        while not self.is_done:
            self._running.acquire(timeout=_POLL_SECONDS)


class _Lane:
    """Runs jobs in their order on a bounded number of threads, which end when none is left."""

    def __init__(self, threads: int, kept: int) -> None:
        self._idle, self._queue, self._lock = threads, deque[_Job](), threading.Lock()
        #: How many results that nobody has taken stay in memory. The disk cache has the others.
        self.kept = kept

    def add(self, job: _Job) -> None:
        with self._lock:
            self._queue.append(job)
            if self._idle and _spawn(self._work):
                self._idle -= 1

    def _work(self) -> None:
        for job in iter(self._next, None):
            job.run()

    def _next(self) -> _Job | None:
        with self._lock:
            self._idle += not self._queue
            return self._queue.popleft() if self._queue else None


def _spawn(target: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=target, name="lazytpu-compile", daemon=True).start()
    except RuntimeError:  # from Python 3.12 on, an exit handler can start no thread
        return False
    return True


_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_foreground, _background = _Lane(_CORES, kept=256), _Lane(max(1, _CORES // 8), kept=32)

#: The jobs whose results nobody has taken yet, oldest first.
_jobs: dict[Hashable, _Job] = {}
os.register_at_fork(after_in_child=_jobs.clear)


def start(key: Hashable, work: Callable[[], Any], background: bool = False) -> None:
    """Queues `work` for a later `run` with its key. Background work has threads of its own."""
    lane = _background if background else _foreground
    with interrupts.deferred():
        lane.add(_job_for(key, work, lane))


def run(key: Hashable, work: Callable[[], Any]) -> Any:
    """The result of `work`. After Ctrl-C it goes on, and the next call with its key takes it up."""
    with interrupts.deferred():
        job = _job_for(key, work, _foreground)
        if not job.claim.locked() and not _spawn(job.run):  # it need not wait for its turn
            job.run()
    job.wait()
    _jobs.pop(key, None)
    if job.error is not None:
        raise job.error
    return job.result


def _job_for(key: Hashable, work: Callable[[], Any], lane: _Lane) -> _Job:
    untaken = [other for other, job in _jobs.copy().items() if job.is_done and job.lane is lane]
    for other in untaken[: -lane.kept]:
        if other != key:
            _jobs.pop(other, None)
    return _jobs.setdefault(key, _Job(work, lane))


def forget() -> None:
    """Drops the jobs that have not begun, and the results of the others."""
    while _jobs:
        _, job = _jobs.popitem()
        if not job.claim.acquire(blocking=False):
            job.wait()


@atexit.register
def _wait_for_jobs() -> None:
    """XLA cannot be stopped, and crashes if Python is taken down around it."""
    if all(job.is_done for job in _jobs.values()):
        return
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        print("lazytpu: waiting for a compile to end. Ctrl-C ends it now.", file=sys.stderr)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    forget()
