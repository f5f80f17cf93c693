"""Calls XLA's compiler on other threads, so that compiles overlap and Ctrl-C can end a wait.

On the main thread jaxlib gives up the wait by itself. It then frees the program that its own
thread is still compiling, and the process crashes. On another thread it sees no signal.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from lazytpu import interrupts, progress
from lazytpu.runtime import disk_cache, shutdown

#: A signal that the system gives to another thread is noticed after this long.
_POLL_SECONDS = 0.2


class _Job:
    def __init__(self, key: Hashable, work: Callable[[], Any], lane: "_Lane") -> None:
        self.key, self._work, self.lane, self.is_done = key, work, lane, False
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
            with shutdown.abandonable():
                self.result = self._work()
        except BaseException as error:
            self.error = error
        self.is_done = True
        self._running.release()

    def wait(self) -> None:
        with progress.Wait(lambda: "a program") as shown:
            while not self.is_done:
                start, jobs = time.monotonic(), {self, *_foreground.jobs()}
                self._running.acquire(timeout=_POLL_SECONDS)
                shown.advance(time.monotonic() - start, jobs)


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

    def jobs(self) -> list[_Job]:
        """Those whose results nobody has taken yet, oldest first."""
        return [job for job in _jobs.copy().values() if job.lane is self]

    def _work(self) -> None:
        for job in iter(self._next, None):
            # XLA's CPU back end generates all code from one queue, where a long program would
            # hold up those that come after it.
            while self is _background and not all(each.is_done for each in _foreground.jobs()):
                time.sleep(_POLL_SECONDS)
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
# jaxlib compiles on eight threads, which must not all be taken by the background.
_foreground, _background = _Lane(min(_CORES, 8), kept=1024), _Lane(1 + (_CORES >= 8), kept=32)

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
    job = _jobs.setdefault(key, _Job(key, work, lane))
    for old in [each for each in lane.jobs() if each.is_done][: -lane.kept]:
        _jobs.pop(old.key, None)
    return job


def forget() -> None:
    """Drops the jobs that have not begun, and the results of the others."""
    while _jobs:
        _, job = _jobs.popitem()
        if not job.claim.acquire(blocking=False):
            job.wait()


def abandon() -> None:
    """For a process that is about to end, perhaps during a compile."""
    if not all(job.is_done for job in _jobs.copy().values()):
        disk_cache.close()
        if not shutdown.CAN_ABANDON:
            forget()
