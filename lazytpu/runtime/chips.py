"""Gives each of a host's processes its own chip. Nothing here starts a platform."""

import math
import multiprocessing
import os
from collections.abc import Sequence
from typing import NamedTuple

from lazytpu import settings
from lazytpu.errors import PlatformError

#: How a host's chips lie, by their number.
_BOUNDS = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (4, 2, 1)}

#: The job's processes on this host, once they have met.
_met_on_host = 0


class Peer(NamedTuple):
    """What a process tells the others before they join."""

    machine: str
    """Equal for processes that share their chips, their loopback interface and their ids."""
    host: str
    port: int
    """A free one, for libtpu."""
    worker: int | None
    """The host's place in its TPU slice, if the VM's environment has it."""
    pid: int = 0
    service_port: int = 0
    """A free one, for JAX's coordination service."""
    is_free: bool = True
    """Whether it has not started its XLA client yet."""


def worker_id() -> int | None:
    text = os.environ.get("TPU_WORKER_ID", "")
    return int(text) if text.isdecimal() else None


def processes_on_host() -> int:
    return _met_on_host or max(settings.count("LOCAL_WORLD_SIZE", 1), 1)


def is_one_of_several() -> bool:
    """Whether this process is part of a job, or may be about to join one."""
    launched = settings.count("WORLD_SIZE", 1) > 1 or multiprocessing.parent_process() is not None
    return launched or processes_on_host() > 1


def tpu_count() -> int:
    from jax._src import hardware_utils

    return hardware_utils.num_available_tpu_chips_and_device_id()[0]


def on_host() -> int:
    """How many processes could each have a device here."""
    chips = tpu_count() if settings.platform() in (None, "tpu") else 0
    return chips or max(settings.count("JAX_NUM_CPU_DEVICES", 1), 1)


def take(peers: Sequence[Peer], rank: int) -> int | None:
    """Takes a chip, as one of a job's processes, and gives its index if the host is shared."""
    global _met_on_host
    machines = list(dict.fromkeys(peer.machine for peer in peers))
    mates = [other for other, peer in enumerate(peers) if peer.machine == peers[rank].machine]
    _met_on_host = len(mates)
    if len(mates) == 1:
        return None
    if _uses_tpu():
        # libtpu numbers the processes host by host, in the slice's order of hosts.
        by_host = [(peer.worker or 0, machines.index(peer.machine)) for peer in peers]
        tasks = sorted(range(len(peers)), key=by_host.__getitem__)
        hosts = ["localhost" if len(machines) == 1 else peer.host for peer in peers]
        _take_tpu(
            mates.index(rank),
            TPU_PROCESS_BOUNDS=",".join(map(str, _process_bounds(len(mates), len(machines)))),
            TPU_PROCESS_ADDRESSES=",".join(f"{hosts[task]}:{peers[task].port}" for task in tasks),
            TPU_PROCESS_PORT=str(peers[rank].port),
            CLOUD_TPU_TASK_ID=str(tasks.index(rank)),
        )
    return mates.index(rank)


def take_tpu_alone() -> None:
    """For a process of `torchrun` that has joined no job. libtpu would give it every chip."""
    if processes_on_host() > 1 and "TPU_VISIBLE_CHIPS" not in os.environ:
        _take_tpu(settings.count("LOCAL_RANK", 0), TPU_PROCESS_BOUNDS="1,1,1")


def _uses_tpu() -> bool:
    """A launcher that has handed out the chips itself is left alone."""
    is_free = "TPU_VISIBLE_CHIPS" not in os.environ
    return is_free and settings.platform() in (None, "tpu") and tpu_count() > 0


def _take_tpu(chip: int, **variables: str) -> None:
    if processes_on_host() > tpu_count():
        raise PlatformError(
            f"{processes_on_host()} processes were started on this host, which has {tpu_count()} "
            "TPU chips. Start one for each chip."
        )
    os.environ.update(
        variables,
        TPU_VISIBLE_CHIPS=str(chip),
        TPU_CHIPS_PER_PROCESS_BOUNDS="1,1,1",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )


def _process_bounds(on_each: int, hosts: int) -> list[int]:
    chips = _bounds_in("TPU_CHIPS_PER_HOST_BOUNDS", on_each) or _BOUNDS.get(on_each)
    if chips is None:
        raise PlatformError(f"a TPU host serves 1, 2, 4 or 8 processes, not {on_each}")
    across = (1, 1, 1) if hosts == 1 else _bounds_in("TPU_HOST_BOUNDS", hosts)
    if across is None:
        raise PlatformError(
            f"set TPU_HOST_BOUNDS to the way that the slice's {hosts} hosts lie, such as 2,2,1"
        )
    return [a * b for a, b in zip(chips, across, strict=True)]


def _bounds_in(name: str, count: int) -> tuple[int, ...] | None:
    sizes = [size.strip() for size in os.environ.get(name, "").split(",")]
    if len(sizes) == 3 and all(map(str.isdecimal, sizes)) and math.prod(map(int, sizes)) == count:
        return tuple(map(int, sizes))
    return None


def most_processes() -> int:
    """How many a script may run on this host. It starts no platform, which would take the chips."""
    launched = processes_on_host()
    return launched if launched > 1 else on_host()
