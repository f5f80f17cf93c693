"""Shows a long wait for the compiler on stderr: what is compiling, from which line, how long."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from lazytpu.ir import Recording, locations, source
from lazytpu.ir.primitives import INPUT

QUIET_SECONDS = 4.0


class _Thread(threading.local):
    wait: "Wait | None" = None


_thread = _Thread()


class Wait:
    """A block whose waits for the compiler count as one. Of nested blocks, the outermost shows.

    `describe` names what is compiled, as in "a step of 5,231 ops". It is called only to show it.
    """

    _seconds, _shown, _jobs = 0.0, "", frozenset[Any]()

    def __init__(self, describe: Callable[[], str]) -> None:
        self._describe = describe

    def __enter__(self) -> "Wait":
        outermost = _thread.wait = _thread.wait or self
        return outermost

    def __exit__(self, *_: object) -> None:
        if _thread.wait is self:
            _thread.wait = None
            if self._shown and _is_live():
                _write(f"\r{self._text().ljust(len(self._shown))}\n")

    def advance(self, seconds: float, jobs: set[Any]) -> None:
        """Adds time spent waiting, and the compiles that were under way."""
        self._jobs |= jobs
        self._seconds += seconds
        if self._seconds < QUIET_SECONDS:
            return
        if _is_live():
            text = locations.clipped(self._text(), _columns() - 1)  # `\r` cannot undo a wrap
            if text != self._shown:
                _write(f"\r{text.ljust(len(self._shown))}")
                self._shown = text
        elif not self._shown:
            self._shown = self._text()
            _write(f"{self._shown}, and still going\n")

    def _text(self) -> str:
        raw, rank, total = source.here(), _rank(), len(self._jobs)
        who = "" if rank is None else f" (rank {rank})"
        where = f" at {locations.short(source.Source.resolve(raw).line)}" if raw else ""
        done = sum(job.is_done for job in self._jobs)
        count = f" ({done} of {total} programs)" if total > 1 else ""
        what = locations.printable(self._describe())
        return f"lazytpu{who}: {self._seconds:.0f} s{where} compiling {what}{count}"


def for_step(recording: Recording) -> Wait:
    def describe() -> str:
        count = sum(entry[0].target != INPUT for entry in recording.entries if entry)
        return f"a step of {locations.counted(count, 'op')}"

    return Wait(describe)


def _rank() -> int | str | None:
    """None for a process that is alone."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() if torch.distributed.get_world_size() > 1 else None
    return os.environ.get("RANK") if os.environ.get("WORLD_SIZE", "1") != "1" else None


def _is_live() -> bool:
    """Whether a line can be rewritten. Ranks share a terminal, and would overwrite each other's."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return (is_notebook or sys.stderr.isatty()) and _rank() is None
    return False


def _columns() -> int:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if sys.stderr.isatty():
            return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    return sys.maxsize


def _write(text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr is missing or closed
        sys.stderr.write(text)
        sys.stderr.flush()
