"""Gives each of a host's processes its own chip. Nothing here starts a platform."""

import math
import multiprocessing
import os
from collections.abc import Sequence
from typing import NamedTuple

from lazytpu import settings
from lazytpu.errors import PlatformError
from lazytpu.runtime import hardware

#: How a host's chips lie, by their number.
_BOUNDS = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 4, 1)}
_LAUNCH_BARRIER = "xla_tpu_use_enhanced_launch_barrier"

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
    chips: Sequence[str] = ()
    """Those that it may use."""


def worker_id() -> int | None:
    text = os.environ.get("TPU_WORKER_ID", "")
    return int(text) if text.isdecimal() else None


def processes_on_host() -> int:
    return _met_on_host or max(settings.count("LOCAL_WORLD_SIZE", 1), 1)


def is_one_of_several() -> bool:
    """Whether this process is part of a job, or may be about to join one."""
    launched = settings.count("WORLD_SIZE", 1) > 1 or multiprocessing.parent_process() is not None
    return launched or processes_on_host() > 1


def most_processes() -> int:
    """How many a script may run on this host, each with a device of its own."""
    if (launched := processes_on_host()) > 1:
        return launched
    return len(visible()) or max(settings.count("JAX_NUM_CPU_DEVICES", 1), 1)


def visible() -> list[str]:
    """The chips that this process may use, on the platform that it will choose."""
    if (chosen := platform()) == "tpu":
        return hardware.visible_tpus()
    return hardware.visible_gpus() if chosen == "cuda" else []


def platform() -> str:
    present = (name for name in settings.PLATFORMS if not hardware.why_absent(name))
    return settings.platform() or next(present)


def take(peers: Sequence[Peer], rank: int, has_ranks: bool) -> int | None:
    """Takes a chip, as one of a job's processes. If it shares some, gives the index of its own."""
    global _met_on_host
    own, is_tpu = peers[rank], platform() == "tpu"
    mates = [other for other, peer in enumerate(peers) if peer.machine == own.machine]
    sharers = [other for other in mates if [*peers[other].chips] == [*own.chips]]
    _met_on_host, index = len(mates), sharers.index(rank)
    _require_enough(own.chips, len(sharers))
    if is_tpu and (has_ranks or len(mates) > 1):
        _turn_off_launch_barrier()
    is_arranged = len(sharers) == 1 and "TPU_PROCESS_BOUNDS" in os.environ  # by the launcher
    if is_tpu and len(mates) > 1 and not is_arranged:
        _take_tpu(own.chips[index], **_place_in_slice(peers, rank, len(mates)))
    return index if len(sharers) > 1 else None


def take_alone() -> None:
    """For a process of `torchrun` that has joined no job. It would take every chip."""
    import jax

    if processes_on_host() == 1 or len(chips := visible()) < 2:
        return
    index = settings.count("LOCAL_RANK", 0)
    if platform() == "cuda":
        jax.config.update("jax_cuda_visible_devices", str(index % len(chips)))
    elif not {"TPU_VISIBLE_CHIPS", "TPU_PROCESS_BOUNDS"} <= os.environ.keys():
        _require_enough(chips, processes_on_host())
        _take_tpu(chips[index], TPU_PROCESS_BOUNDS=_one_core())


def _require_enough(chips: Sequence[str], processes: int) -> None:
    if processes > len(chips) > 0:
        kind = "TPU chip" if platform() == "tpu" else "GPU"
        raise PlatformError(
            f"{processes} processes were started on this host, which has {len(chips)} "
            f"{kind}{'s' * (len(chips) > 1)} for them. Start one for each."
        )


def _turn_off_launch_barrier() -> None:
    """JAX turns it on when it is imported. With a process for each chip it can hang."""
    flags = [x for x in os.environ.get("LIBTPU_INIT_ARGS", "").split() if _LAUNCH_BARRIER not in x]
    os.environ["LIBTPU_INIT_ARGS"] = " ".join([*flags, f"--{_LAUNCH_BARRIER}=false"])


def _take_tpu(chip: str, **variables: str) -> None:
    os.environ.update(
        variables,
        TPU_VISIBLE_CHIPS=chip,
        TPU_VISIBLE_DEVICES=chip,
        TPU_CHIPS_PER_PROCESS_BOUNDS=_one_core(),
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )


def _one_core() -> str:
    return "1,1,1,1" if hardware.has_two_cores_per_chip() else "1,1,1"


def _place_in_slice(peers: Sequence[Peer], rank: int, on_each: int) -> dict[str, str]:
    """libtpu numbers the processes host by host, in the slice's order of hosts."""
    machines = list(dict.fromkeys(peer.machine for peer in peers))
    by_host = [(peer.worker or 0, machines.index(peer.machine)) for peer in peers]
    tasks = sorted(range(len(peers)), key=by_host.__getitem__)
    hosts = ["localhost" if len(machines) == 1 else peer.host for peer in peers]
    return {
        "TPU_PROCESS_BOUNDS": ",".join(map(str, _process_bounds(on_each, len(machines)))),
        "TPU_PROCESS_ADDRESSES": ",".join(f"{hosts[task]}:{peers[task].port}" for task in tasks),
        "TPU_PROCESS_PORT": str(peers[rank].port),
        "CLOUD_TPU_TASK_ID": str(tasks.index(rank)),
    }


def _process_bounds(on_each: int, hosts: int) -> list[int]:
    """Along x, y and z, and then a chip's cores if each is a device."""
    cores = 2 if hardware.has_two_cores_per_chip() else 1
    count, rest = divmod(on_each, cores)
    chips = _bounds_in("TPU_CHIPS_PER_HOST_BOUNDS", count) or _BOUNDS.get(count)
    if chips is None or rest:
        served = "2, 4 or 8" if cores > 1 else "1, 2, 4 or 8"
        raise PlatformError(f"this TPU host serves {served} processes, not {on_each}")
    across = (1, 1, 1) if hosts == 1 else _bounds_in("TPU_HOST_BOUNDS", hosts)
    if across is None:
        raise PlatformError(
            f"set TPU_HOST_BOUNDS to the way that the slice's {hosts} hosts lie, such as 2,2,1"
        )
    return [a * b for a, b in zip(chips, across, strict=True)] + [cores] * (cores > 1)


def _bounds_in(name: str, count: int) -> tuple[int, ...] | None:
    """A fourth size is that of the cores, and is left out."""
    sizes = [size.strip() for size in os.environ.get(name, "").split(",")]
    if len(sizes) not in (3, 4) or not all(map(str.isdecimal, sizes)):
        return None
    bounds = tuple(map(int, sizes[:3]))
    return bounds if math.prod(bounds) == count else None
