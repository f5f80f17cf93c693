"""Chooses the platform and starts its XLA client."""

import logging
import os
import signal
import threading
from dataclasses import dataclass
from typing import Any

from lazytpu import settings
from lazytpu.errors import LazyTPUError, PlatformError
from lazytpu.runtime import hosts

log = logging.getLogger("lazytpu")

_HOW_TO_GET = {
    "tpu": "It needs a TPU VM and lazytpu's `tpu` extra.",
    "cuda": "It needs an NVIDIA GPU and lazytpu's `cuda` extra.",
}


@dataclass(frozen=True)
class Client:
    platform: str
    reason: str
    """Why this platform was chosen."""
    backend: Any
    device: Any
    sharding: Any
    """Places a buffer on `device`."""

    def memory_limit(self) -> int | None:
        if self.platform == "cpu":
            return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return (self.device.memory_stats() or {}).get("bytes_limit")


_client: Client | None = None
_forked = False
_lock = threading.Lock()


def started() -> bool:
    return _client is not None


def host_count() -> int:
    return hosts.job.count if hosts.job else 1


def in_bad_fork() -> bool:
    return _forked


def get() -> Client:
    global _client
    if _forked:
        raise LazyTPUError(
            "lazytpu cannot be used in a forked process. Keep DataLoader workers on the CPU and "
            "move each batch in the main process, or use the 'spawn' start method."
        )
    if _client is None:
        with _lock:
            _client = _client or _start()
    return _client


def has_tpu_chips() -> bool:
    from jax._src import hardware_utils

    return hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0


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


def _start() -> Client:
    asked = settings.platform()
    problems = []
    for platform in [asked] if asked else settings.PLATFORMS:
        try:
            backend = _backend(platform)
            break
        except RuntimeError as error:
            if asked:
                advice = _HOW_TO_GET.get(asked, "")
                raise PlatformError(f"LAZYTPU_PLATFORM={asked}, but {error}. {advice}") from error
            problems.append(str(error))
    else:
        raise PlatformError(f"no platform can be used: {'; '.join(problems)}")
    if platform == "cpu" and not asked:
        log.warning(
            "lazytpu: no TPU or GPU can be used, so programs run on XLA's CPU back end. "
            "Set LAZYTPU_PLATFORM=cpu to hide this message."
        )

    reason = "LAZYTPU_PLATFORM asks for it" if asked else "; ".join(problems) or "the best present"
    device = backend.local_devices()[0]
    return Client(platform, reason, backend, device, sharding_on(device))


def _backend(platform: str) -> Any:
    from jax._src import hardware_utils, xla_bridge

    if platform == "cpu":
        # A client of our own: JAX's would load every plugin, and fix the user's JAX settings.
        return xla_bridge.make_cpu_client(hosts.cpu_collectives())
    if platform == "tpu" and not has_tpu_chips():
        raise RuntimeError("no TPU was found")
    if platform == "cuda" and not hardware_utils.has_visible_nvidia_gpu():
        raise RuntimeError("no NVIDIA GPU was found")
    survive_libtpus_profiler()
    keep_libtpu_offline()
    return xla_bridge.get_backend(platform)


def _after_fork() -> None:
    global _forked
    _forked = _client is not None


os.register_at_fork(after_in_child=_after_fork)


def sharding_on(device: Any) -> Any:
    """JAX's sharding for one whole device. Its class is deprecated in newer releases."""
    from jax import sharding

    make = getattr(sharding, "make_single_device_sharding", None) or sharding.SingleDeviceSharding
    return make(device)
