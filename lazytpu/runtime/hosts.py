"""Joins several processes into one XLA client, and passes short messages among them."""

import contextlib
import ipaddress
import itertools
import time
from dataclasses import dataclass, field
from typing import Any

from lazytpu.errors import LazyTPUError

_MESSAGES, _GAVE_UP = "lazytpu/hosts", "gave up"
#: Old messages are deleted together.
_TURNS_IN_A_BATCH = 64


class HostLostError(LazyTPUError):
    """Another host died, or did not arrive in time."""


@dataclass
class _Job:
    rank: int
    count: int
    timeout: int
    loopback: str | None
    """The address to stay on, if all processes are on this machine."""
    messages: Any
    rounds: "itertools.count[int]" = field(default_factory=itertools.count)
    failure: str | None = None
    """Why the hosts can no longer meet."""
    has_ranks: bool = False
    """Whether each process keeps to its own chip, as in `torch.distributed`."""
    device_ids: list[int] = field(default_factory=list)
    """That chip's, for each rank."""


job: _Job | None = None


def loopback_address(host: str) -> str | None:
    try:
        return host if ipaddress.ip_address(host).is_loopback else None
    except ValueError:
        return "127.0.0.1" if host == "localhost" else None


def join(
    host: str, port: int, rank: int, count: int, timeout: int, gpu: int | None, heartbeat: int = 0
) -> None:
    """`gpu` is the one to take, where several processes share a machine that has GPUs."""
    import jax
    from jax._src import distributed

    global job
    loopback = loopback_address(host)
    name = loopback or host
    address = f"[{name}]:{port}" if ":" in name else f"{name}:{port}"
    # That service swallows SIGTERM, with which torchrun ends the survivors of a failed job.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        address,
        count,
        rank,
        local_device_ids=gpu,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if loopback else None,
        initialization_timeout=timeout,
        heartbeat_timeout_seconds=heartbeat or timeout,
        shutdown_timeout_seconds=timeout,
    )
    job = _Job(rank, count, timeout, loopback, distributed.global_state.client)


def cpu_collectives() -> Any:
    """Gloo on the loopback interface, where the job is. `None` asks for JAX's default."""
    if job is None or job.loopback is None:
        return None
    from jaxlib import _jax

    return _jax.make_gloo_tcp_collectives(job.messages, hostname=job.loopback)


def exchange(message: str) -> list[str]:
    """Every host's message, by rank. It waits for them no longer than the job's timeout."""
    assert job is not None
    if job.failure:
        raise HostLostError(job.failure)
    batch, turn = divmod(next(job.rounds), _TURNS_IN_A_BATCH)
    folder, service = f"{_MESSAGES}/{batch}/{turn}", job.messages
    found, deadline = {job.rank: message}, time.monotonic() + job.timeout
    try:
        # Each call is a round trip, and waiting for a message needs no barrier before it.
        service.key_value_set(f"{folder}/{job.rank}", message)
        while missing := [rank for rank in range(job.count) if rank not in found]:
            patience = max(1, round(1000 * (deadline - time.monotonic())))
            found[missing[0]] = service.blocking_key_value_get(f"{folder}/{missing[0]}", patience)
            if len(missing) > 2:
                pairs = service.key_value_dir_get(folder)
                found |= {int(key.rpartition("/")[2]): text for key, text in pairs}
        if _GAVE_UP in found.values():
            raise RuntimeError("Another host has given up waiting for this one.")
        if job.rank == 0 and batch and not turn:  # all have come, so all have read the last batch
            service.key_value_delete(f"{_MESSAGES}/{batch - 1}")
    except RuntimeError as error:
        with contextlib.suppress(RuntimeError):  # or one that comes late would launch alone
            service.key_value_set(f"{folder}/{job.rank}", _GAVE_UP, allow_overwrite=True)
        job.failure = (
            f"not every host reached this step within {job.timeout} s. One has died, has stopped, "
            f"or has no barrier here. {error}"
        )
        raise HostLostError(job.failure) from None
    return [found[rank] for rank in range(job.count)]
