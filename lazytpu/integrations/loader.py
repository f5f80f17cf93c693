"""The loader wrapper for plain training loops."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from lazytpu import counters
from lazytpu.integrations import batches
from lazytpu.record import barrier_policy

if TYPE_CHECKING:
    from lazytpu.parallel import Mesh

#: How long a `break` waits for the batch that is being loaded. Its source may never answer.
_SHUTDOWN_SECONDS = 5.0
_END: Any = object()


class DeviceLoader:
    """Iterates over `loader` with each batch on the device, and a barrier after each.

    A thread loads and uploads up to `prefetch` batches ahead. With a `mesh`, tensors are split by
    rows over its "data" axis, or else its first. Other attributes are those of `loader`.
    """

    def __init__(
        self, loader: Iterable[Any], *, prefetch: int = 2, mesh: Mesh | None = None
    ) -> None:
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise TypeError(f"DeviceLoader takes an iterable, not {type(loader).__name__}")
        if not isinstance(prefetch, int) or prefetch < 0:
            raise ValueError(f"prefetch must be an int of 0 or more, not {prefetch!r}")
        if mesh is not None:
            from lazytpu.parallel.mesh import usable_axes

            usable_axes(mesh)
        self._loader, self._prefetch, self._mesh = loader, prefetch, mesh

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"'DeviceLoader' object has no attribute {name!r}")
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        with contextlib.closing(self._moved()) as moved:
            yield from barrier_policy.between(moved)

    def _moved(self) -> Any:
        # The first batch is loaded here, so that workers and shuffling start as in a plain loop.
        source = iter(self._loader)
        first = next(source, _END)
        if first is _END:
            return
        rest = map(self._move, source)
        # A source that computes on the device would record its ops in the middle of a step.
        in_thread = self._prefetch and not batches.device_tensors(first)
        first = self._move(first, must_divide=True)
        with _ahead(rest, self._prefetch) if in_thread else contextlib.nullcontext(rest) as rest:
            yield first
            del first
            yield from rest

    def _move(self, batch: Any, must_divide: bool = False) -> Any:
        return batches.to_device(batch, self._mesh, must_divide)


@contextlib.contextmanager
def _ahead(source: Iterator[Any], count: int) -> Iterator[Any]:
    """The items of `source`, of which a thread keeps up to `count` ready."""
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(count), threading.Event()

    def produce() -> None:
        counters.time_this_thread_apart()
        try:
            while room.acquire() and not stopped.is_set():
                ready.put((next(source), None))
        except BaseException as error:
            ready.put((None, error))

    def consume() -> Iterator[Any]:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            room.release()
            yield item

    thread = threading.Thread(target=produce, name="lazytpu-loader", daemon=True)
    thread.start()
    try:
        yield consume()
    finally:
        stopped.set()
        room.release()
        if thread is not threading.current_thread():  # the garbage collector runs on any
            thread.join(_SHUTDOWN_SECONDS)
