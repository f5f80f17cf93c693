"""Chooses the platform, and starts it."""

import logging
import os
import signal
import threading
from typing import Any

from lazytpu import settings
from lazytpu.errors import PlatformError
from lazytpu.runtime import chips, hardware, job

log = logging.getLogger("lazytpu")

_HOW_TO_GET = {
    "tpu": "It needs a TPU VM and lazytpu's `tpu` extra.",
    "cuda": "It needs an NVIDIA GPU and lazytpu's `cuda` extra.",
}
_OR_CPU = "To run on the CPU, set LAZYTPU_PLATFORM=cpu."
_HOW_TO_MEND = {
    "tpu": f"A TPU needs lazytpu's `tpu` extra, and serves one process at a time. {_OR_CPU}",
    "cuda": f"Check the driver and the free memory with nvidia-smi. {_OR_CPU}",
    "cpu": "Check the JAX_ and XLA_ variables that are set.",
}


def choose() -> tuple[str, str]:
    """The platform and why. One that is present is chosen whether or not it works."""
    if asked := settings.platform():
        if why := hardware.why_absent(asked):
            raise PlatformError(f"LAZYTPU_PLATFORM={asked}, but {why}. {_HOW_TO_GET[asked]}")
        return asked, "LAZYTPU_PLATFORM asks for it"
    absences = []
    for platform in settings.PLATFORMS:
        if not (why := hardware.why_absent(platform)):
            break
        absences.append(why)
    reason = "; ".join(absences) or "the best present"
    if platform == "cpu":
        log.warning(
            "lazytpu: no TPU or GPU can be used, so programs run on XLA's CPU back end (%s). "
            "Set LAZYTPU_PLATFORM=cpu to hide this message.",
            reason,
        )
    return platform, reason


def start(platform: str) -> Any:
    """The platform's XLA client."""
    try:
        return _backend(platform)
    except RuntimeError as error:
        raise PlatformError(
            f"the {platform} platform could not be started: {error}\n{_HOW_TO_MEND[platform]}"
        ) from error


def _backend(platform: str) -> Any:
    from jax._src import xla_bridge

    if platform == "cpu":
        # A client of our own: JAX's would load every plugin, and fix the user's JAX settings.
        return xla_bridge.make_cpu_client(job.cpu_collectives())
    survive_libtpus_profiler()
    keep_libtpu_offline()
    if job.current is None:
        chips.take_alone()
    if platform == "cuda":  # JAX would take 75% of the GPU at once, which PyTorch may need too
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    causes: list[str] = []

    def note_cause(record: logging.LogRecord) -> bool:
        """JAX only logs why a plugin did not load, and then says that it knows no such platform."""
        if record.exc_info:
            causes.append(str(record.exc_info[1]))
        return True

    xla_bridge.logger.addFilter(note_cause)
    try:
        return xla_bridge.get_backend(platform)
    except RuntimeError as error:
        raise RuntimeError(" ".join([*causes, str(error)])) from error
    finally:
        xla_bridge.logger.removeFilter(note_cause)


def has_tpu_chips() -> bool:
    return hardware.tpu_count() > 0


def survive_libtpus_profiler() -> None:
    """Call it before libtpu loads, and before anything saves the process's signal handlers.

    libtpu sends itself SIGPROF, behind Python's back. Lightning restores every handler that Python
    knows of after a run, and the default one for that signal ends the process.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and signal.getsignal(signal.SIGPROF) == signal.SIG_DFL:
        signal.signal(signal.SIGPROF, signal.SIG_IGN)


def keep_libtpu_offline() -> None:
    """Off a TPU VM, stops libtpu from asking a cloud metadata server about its host."""
    if not has_tpu_chips():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
