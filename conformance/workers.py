"""Runs jobs in worker processes, so that a crash or a hang costs only one job."""

import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

#: XLA's CPU back end never unmaps all of a program's code, and a process may map only so much.
_JOBS_PER_WORKER = 250


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a job that did not return."""

    reason: str


def _serve(work: Callable[[Any], Any], pipe: Connection) -> None:
    parent = multiprocessing.parent_process()
    while parent is not None and parent.sentinel not in wait([pipe, parent.sentinel]):
        job = pipe.recv()
        try:
            pipe.send(work(job))
        except Exception as error:
            pipe.send(Lost(f"the check raised {error!r}"))


class _Worker:
    def __init__(self, work: Callable[[Any], Any]) -> None:
        # A fork has the database loaded already. The parent never starts XLA, so it is safe.
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(work, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.jobs_left = _JOBS_PER_WORKER

    def give(self, job: Any, seconds: float) -> None:
        self.job, self.deadline = job, time.monotonic() + seconds
        self.jobs_left -= 1
        self.pipe.send(job)

    def outcome(self) -> Any:
        try:
            if self.pipe.poll():
                return self.pipe.recv()
            reason = "it did not finish in time"
        except (EOFError, ConnectionError):
            self.process.join()
            reason = f"the process died with exit code {self.process.exitcode}"
        self.jobs_left = 0
        return Lost(reason)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def run(
    work: Callable[[Any], Any], jobs: Iterable[Any], count: int, seconds: float
) -> Iterator[tuple[Any, Any]]:
    """Each job with its result, or with `Lost`, in the order in which they finish."""
    waiting, busy = deque(jobs), list[_Worker]()
    try:
        while waiting or busy:
            while waiting and len(busy) < count:
                busy.append(_Worker(work))
                busy[-1].give(waiting.popleft(), seconds)
            patience = min(worker.deadline for worker in busy) - time.monotonic()
            ready = wait([worker.pipe for worker in busy], max(patience, 0))
            for worker in [w for w in busy if w.pipe in ready or w.deadline <= time.monotonic()]:
                finished = worker.job, worker.outcome()
                if waiting and worker.jobs_left:
                    worker.give(waiting.popleft(), seconds)
                else:
                    busy.remove(worker)
                    worker.stop()
                yield finished
    finally:
        for worker in busy:
            worker.stop()
