"""Joins the processes that `torchrun` started into one job."""

import atexit
import contextlib
import datetime
import math
import os
import sys
from typing import NamedTuple

import torch.distributed as dist

from lazytpu.errors import LazyTPUError
from lazytpu.execute import agreement, barrier, meshes, preemption
from lazytpu.runtime import buffers, client, job
from lazytpu.runtime.rendezvous import PeerLostError


class Hosts(NamedTuple):
    rank: int
    size: int


def join_hosts(timeout: float = 300) -> Hosts:
    """Makes the devices of all processes one pool for `Mesh`, and returns `(rank, size)`.

    Call it first, in each process. Outside `torchrun` there is one host and it does nothing. A
    host that waits `timeout` seconds for another ends with an error. It also starts
    `torch.distributed` on the CPU, unless that is running. Samplers take their rank from
    `data_group`.
    """
    if not 1 <= timeout < math.inf:
        raise ValueError(f"timeout must be a number of seconds, 1 or more, not {timeout!r}")
    if job.current is not None:
        if job.current.has_ranks:
            raise LazyTPUError(
                "join_hosts() cannot follow init_process_group() on this device, or run under "
                "`lazytpu run`: there each process keeps to its own chip"
            )
        return Hosts(job.current.rendezvous.rank, job.current.count)
    size = int(os.environ.get("WORLD_SIZE", "1"))
    if size == 1:
        return Hosts(0, 1)
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing:
        raise LazyTPUError(
            f"WORLD_SIZE is {size}, but {' and '.join(missing)} is not set. Start the script with "
            "torchrun."
        )
    if client.started():
        raise LazyTPUError("call join_hosts() before making any Mesh or tensor on the device")

    rank, seconds = int(os.environ["RANK"]), math.ceil(timeout)
    if not dist.is_initialized():
        if job.loopback_address(os.environ["MASTER_ADDR"]):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=timeout))
    rendezvous = job.on_store(dist.distributed_c10d._get_default_store(), "hosts", rank)
    peers = job.gather_peers(rendezvous, size, timeout, is_free=True)
    joined = job.join(peers, rank, seconds, heartbeat=seconds, has_ranks=False)
    client.get()  # hosts swap their device lists here, so none may put it off
    preemption.join(joined.rendezvous, size, barrier.mark_step)
    atexit.register(_leave, joined)
    return Hosts(rank, size)


def _leave(joined: job.Job) -> None:
    """Stays to help with the others' last reads, and tells those at a further step that we left."""
    preemption.end()
    while not client.in_bad_fork():
        with contextlib.suppress(agreement.HostsDisagreeError, agreement.RetryError):
            try:
                agreement.check_all_leave()
                return job.leave(joined, has_failed=False)
            except agreement.LoneReadError as request:
                with contextlib.suppress(PeerLostError):
                    buffers.wait(meshes.OnMeshes().peek(request.values)[0].array)
            except PeerLostError:
                return job.leave(joined, has_failed=True)
