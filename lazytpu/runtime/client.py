"""The XLA client of this process, started on first use."""

import functools
import os
import threading
from dataclasses import dataclass
from typing import Any

from lazytpu import settings
from lazytpu.errors import LazyTPUError, PlatformError
from lazytpu.runtime import job, platforms


@dataclass(frozen=True)
class Client:
    platform: str
    reason: str
    """Why this platform was chosen."""
    backend: Any
    device: Any
    sharding: Any
    """Places a buffer on `device`."""

    @functools.cached_property
    def device_kind(self) -> str:
        return self.device.device_kind

    def memory_limit(self) -> int | None:
        """The bytes that each device may hold. `LAZYTPU_MEMORY_MB` can lower its own limit."""
        asked, own = settings.memory_bytes(), self._memory_limit
        return min(asked, own) if asked and own else asked or own

    @functools.cached_property
    def _memory_limit(self) -> int | None:
        if self.platform == "cpu":
            return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return (self.device.memory_stats() or {}).get("bytes_limit")


_client: Client | None = None
_forked = False
_lock = threading.Lock()


def started() -> bool:
    return _client is not None


def host_count() -> int:
    """The processes that a mesh spans."""
    return job.current.count if job.current and not job.current.has_ranks else 1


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


def _start() -> Client:
    platform, reason = platforms.choose()
    backend = platforms.start(platform)
    _check_hosts(backend)
    device = backend.local_devices()[0]
    return Client(platform, reason, backend, device, sharding_on(device))


def _check_hosts(backend: Any) -> None:
    """libtpu joins the hosts of a slice by itself, and each would take its rows for the batch."""
    found = len({device.process_index for device in backend.devices()})
    if found == (job.current.count if job.current else 1):
        return
    if job.current:
        raise PlatformError(
            f"the job has {job.current.count} processes, but the devices belong to {found}. "
            "Start one process on each host of the slice."
        )
    raise PlatformError(
        f"these devices belong to {found} hosts, which have not been joined. Call "
        "lazytpu.parallel.join_hosts() before any use of the device, and start the script on each "
        f"host with: torchrun --nnodes {found} --node-rank RANK --master-addr HOST_0 script.py"
    )


def mark_bad_fork() -> None:
    global _forked
    _forked = True


def _after_fork() -> None:
    if _client is not None or _lock.locked():
        mark_bad_fork()


os.register_at_fork(after_in_child=_after_fork)


def sharding_on(device: Any) -> Any:
    """JAX's sharding for one whole device. Its class is deprecated in newer releases."""
    from jax import sharding

    make = getattr(sharding, "make_single_device_sharding", None) or sharding.SingleDeviceSharding
    return make(device)
