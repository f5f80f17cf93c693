"""PyTorch/XLA's profiler, on `torch.profiler`."""

import atexit
import os
import time
from typing import Any

import torch

from lazytpu.runner.xla import steps

_running: Any = None


class Trace(torch.profiler.record_function):
    """A named range. It is also a decorator."""

    def __init__(self, name: str, **labels: Any) -> None:
        super().__init__(name)

    def _recreate_cm(self) -> "Trace":
        return type(self)(self.name)  # so that calls of a decorated function may nest


class StepTrace(Trace):
    def __exit__(self, *error: Any) -> None:
        try:
            steps.sync()
        finally:
            super().__exit__(*error)


def start_trace(log_dir: str | os.PathLike[str]) -> None:
    global _running
    if _running is not None:
        raise RuntimeError("a trace is already running")
    write = torch.profiler.tensorboard_trace_handler(os.fspath(log_dir))
    _running = torch.profiler.profile(on_trace_ready=write)
    _running.start()


def stop_trace() -> None:
    global _running
    if _running is None:
        raise RuntimeError("no trace is running")
    profile, _running = _running, None
    profile.stop()


def start_server(port: int, only_on_master: bool = True) -> object:
    """It opens no port: `trace_detached` traces this process without one."""
    return object()


def trace_detached(service_addr: str, logdir: str, duration_ms: int = 1000, **options: Any) -> None:
    """Traces this process until the first `sync` after that time, or until it ends."""
    start_trace(logdir)
    profile, end = _running, time.monotonic() + duration_ms / 1000

    def stop() -> None:
        if _running is profile:
            stop_trace()

    def stop_if_due() -> None:
        if time.monotonic() >= end:
            stop()
        else:
            steps.add_step_closure(stop_if_due)

    steps.add_step_closure(stop_if_due)
    atexit.register(stop)
