"""Joins several processes into one XLA client, and takes them out of it at exit."""

import contextlib
import ctypes
import ipaddress
import math
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lazytpu.runtime import chips
from lazytpu.runtime.rendezvous import Rendezvous, TorchStore

#: Rank 0 runs the coordination service. When a job fails, it stays this long for the others' sake.
_LINGER_SECONDS = 10


@dataclass
class Job:
    rendezvous: Rendezvous
    count: int
    timeout: int
    loopback: str | None = None
    """The address to stay on, if all processes are on this machine."""
    has_ranks: bool = False
    """Whether each process keeps to its own chip, as in `torch.distributed`."""
    device_ids: Sequence[int] = ()
    """Each rank's chip."""

    def exchange(self, message: Any, timeout: float | None = None) -> list[Any]:
        return self.rendezvous.exchange(tuple(range(self.count)), message, timeout or self.timeout)


current: Job | None = None


def loopback_address(host: str) -> str | None:
    try:
        return host if ipaddress.ip_address(host).is_loopback else None
    except ValueError:
        return "127.0.0.1" if host == "localhost" else None


def on_store(store: Any, name: str, rank: int) -> Rendezvous:
    """A rendezvous on a store of `torch.distributed`, which may outlive torchrun's restarts."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return Rendezvous(TorchStore(store), f"{attempt}/{name}", rank, {})


def machine() -> str:
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # containers may share a name
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text()]
        facts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]
    return " ".join(facts)


def gather_peers(
    rendezvous: Rendezvous, count: int, timeout: float, is_free: bool
) -> list[chips.Peer]:
    with socket.socket() as first, socket.socket() as second:
        for probe in (first, second):
            probe.bind(("", 0))
        port, service_port = first.getsockname()[1], second.getsockname()[1]
    place = machine(), socket.gethostname(), port, chips.worker_id()
    own = chips.Peer(*place, os.getpid(), service_port, is_free, chips.visible())
    return [chips.Peer(*row) for row in rendezvous.exchange(tuple(range(count)), own, timeout)]


def join(
    peers: Sequence[chips.Peer], rank: int, timeout: int, heartbeat: int, has_ranks: bool
) -> Job:
    import jax
    from jax._src import distributed

    global current
    own, count = peers[rank].machine, len(peers)
    neighbours = {r: x.pid for r, x in enumerate(peers) if x.machine == own and r != rank}
    leader = os.environ.get("MASTER_ADDR") or peers[0].host
    loopback = "127.0.0.1" if len(neighbours) == count - 1 else loopback_address(leader)
    name, port = loopback or leader, peers[0].service_port
    address = f"[{name}]:{port}" if ":" in name else f"{name}:{port}"
    # That service swallows SIGTERM, with which torchrun ends the survivors of a failed job.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        address,
        count,
        rank,
        local_device_ids=chips.take(peers, rank, has_ranks),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if loopback else None,
        initialization_timeout=timeout,
        heartbeat_timeout_seconds=heartbeat,
        shutdown_timeout_seconds=timeout,
    )
    rendezvous = Rendezvous(distributed.global_state.client, "job", rank, neighbours, not has_ranks)
    current = Job(rendezvous, count, timeout, loopback, has_ranks)
    return current


def cpu_collectives() -> Any:
    """Gloo on the loopback interface, where the job is. `None` asks for JAX's default."""
    if current is None or current.loopback is None:
        return None
    from jaxlib import _jax

    return _jax.make_gloo_tcp_collectives(current.rendezvous.store, hostname=current.loopback)


def leave(job: Job, has_failed: bool) -> None:
    """Waits until the other processes exit too, unless one fails. JAX would end them otherwise."""
    import jax
    from jax._src import distributed

    peers, deadline = job.rendezvous, math.inf
    if has_failed:
        peers.fail("its script has failed")
    with contextlib.suppress(RuntimeError):
        job.exchange("exit", deadline)
        return jax.distributed.shutdown()
    deadline = time.monotonic() + _LINGER_SECONDS
    with contextlib.suppress(RuntimeError):
        while peers.rank == 0 and time.monotonic() < deadline:
            remote = peers.failures().keys() - peers.neighbours.keys()
            if len(remote.union(peers.dead(peers.neighbours))) == job.count:
                break
            time.sleep(0.05)
    # Shutting the service down, or freeing it, would wait for the missing process and then abort.
    for part in ("client", "service"):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(getattr(distributed.global_state, part)))
        setattr(distributed.global_state, part, None)
