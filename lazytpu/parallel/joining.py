"""Joins the processes that `torchrun` started into one job."""

import atexit
import contextlib
import datetime
import math
import os
import sys
from typing import Any, NamedTuple

import torch.distributed as dist

from lazytpu.distributed.joining import free_port, own_seat
from lazytpu.errors import LazyTPUError
from lazytpu.execute import agreement, meshes
from lazytpu.runtime import buffers, chips, client, hosts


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
    if hosts.job is not None:
        if hosts.job.has_ranks:
            raise LazyTPUError(
                "join_hosts() cannot follow init_process_group() on this device, or run under "
                "`lazytpu run`: there each process keeps to its own chip"
            )
        return Hosts(hosts.job.rank, hosts.job.count)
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

    rank, leader = int(os.environ["RANK"]), os.environ["MASTER_ADDR"]
    loopback = hosts.loopback_address(leader)
    if not dist.is_initialized():
        if loopback:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=timeout))
    everyone: list[Any] = [None] * size
    dist.all_gather_object(everyone, (own_seat(), free_port(loopback)))
    chip = chips.take([seat for seat, _ in everyone], rank)
    hosts.join(leader, everyone[0][1], rank, size, math.ceil(timeout), chip)
    client.get()  # hosts swap their device lists here, so none may put it off
    atexit.register(_leave)
    return Hosts(rank, size)


def _leave() -> None:
    """Stays to help with the others' last reads, and tells those at a further step that we left."""
    while not client.in_bad_fork():
        try:
            with contextlib.suppress(agreement.HostsDisagreeError, agreement.RetryError):
                try:
                    agreement.check_all_leave()
                    return
                except agreement.LoneReadError as request:
                    buffers.wait(meshes.OnMeshes().peek(request.values)[0].array)
        except hosts.HostLostError:
            return
