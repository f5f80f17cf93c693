"""Streams and events. Work runs in the order of its calls, so there is nothing to arrange."""

from __future__ import annotations

import contextlib
import functools
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lazytpu.execute import barrier, in_flight
from lazytpu.record.tensor import DEVICE, reported_device
from lazytpu.tape.tape import state


class Event:
    """A point in the device's work. Recording a timed one is a barrier, which does not wait."""

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self.enable_timing = enable_timing
        self.device: Any = None
        self._reached: Future[float] | None = None

    def record(self, stream: Stream | None = None) -> None:
        self.device = DEVICE
        if self.enable_timing:
            with state.lock:
                barrier.mark_step()
                status = in_flight.latest()
            self._reached = _clock().submit(_time_when_ready, status, time.perf_counter())

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def query(self) -> bool:
        if self._reached is not None:
            return self._reached.done()
        self.synchronize()  # or a loop that polls would never launch the pending work
        return True

    def synchronize(self) -> None:
        if self._reached is not None:
            self._reached.result()
        elif self.device is not None:
            barrier.mark_step(wait=True)

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds. It includes any compile between the two."""
        if not (self.enable_timing and end_event.enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._reached is None or end_event._reached is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event._reached.result() - self._reached.result())


@functools.cache
def _clock() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "lazytpu-events")


def _time_when_ready(status: Any, recorded_at: float) -> float:
    if status is None:
        return recorded_at
    with contextlib.suppress(RuntimeError):  # the next wait for the device raises it
        status.block_until_ready()
    return time.perf_counter()


class Stream(contextlib.AbstractContextManager["Stream"]):
    device = reported_device

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self.priority = priority

    def __exit__(self, *error: object) -> None:
        pass

    def wait_stream(self, stream: Stream) -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        barrier.mark_step(wait=True)

    def query(self) -> bool:
        self.synchronize()
        return True


_only_stream = Stream()


def current_stream(device: Any = None) -> Stream:
    return _only_stream


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def set_stream(stream: Stream) -> None:
    pass
