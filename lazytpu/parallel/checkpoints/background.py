"""Keeps track of the checkpoints that are being written, so that no failure goes unseen."""

import atexit
import concurrent.futures
import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lazytpu import counters
from lazytpu.runtime import shutdown


class Save(concurrent.futures.Future[Any]):
    """It is forgotten once it has succeeded, or someone has been given its error."""

    def __init__(self, is_own: bool, folder: Path | None = None) -> None:
        super().__init__()
        self.folder = folder and folder.resolve()
        #: Whether `save_checkpoint` began it, and not PyTorch's `async_save`.
        self.is_own = is_own
        self.set_running_or_notify_cancel()
        _saves[self] = None

    def settle(self, work: Callable[[], Any]) -> None:
        try:
            result = work()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold a copy of the whole state
            self.set_exception(error)
        else:
            _saves.pop(self, None)
            self.set_result(result)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _saves.pop(self, None)
        return error

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()


#: Oldest first.
_saves: dict[Save, None] = {}


def start(write: Callable[[], None]) -> Save:
    def run() -> None:
        counters.time_this_thread_apart()
        save.settle(write)

    save = Save(is_own=True)
    try:
        if threading._SHUTTING_DOWN:  # type: ignore[attr-defined]
            raise RuntimeError("Python would not wait for a new thread")
        threading.Thread(target=run, name="lazytpu-checkpoint", daemon=False).start()
    except RuntimeError:
        save.settle(write)
        save.result()
    return save


def wait(folder: Path) -> None:
    """For all of `save_checkpoint`'s, and `async_save`'s to `folder`. Their errors stay pending.

    A save that ended later would replace a newer checkpoint, and remove its parts.
    """
    folder = folder.resolve()
    concurrent.futures.wait([x for x in _saves.copy() if x.is_own or x.folder == folder])


def raise_unseen_failure() -> None:
    for save in _saves.copy():
        if save.is_own and save.done() and (error := save.exception()):
            error.add_note("That was an earlier save, which was written in the background.")
            raise error


def _finish() -> None:
    for save in _saves.copy():
        if error := save.exception():
            shutdown.set_status(1)
            text = "".join(traceback.format_exception_only(error))
            print(f"lazytpu: a background save failed:\n{text}", end="", file=sys.stderr)


os.register_at_fork(after_in_child=_saves.clear)
atexit.register(_finish)
# A child of multiprocessing runs only threading's handlers.
with contextlib.suppress(RuntimeError):  # they have already run
    threading._register_atexit(_finish)  # type: ignore[attr-defined]
