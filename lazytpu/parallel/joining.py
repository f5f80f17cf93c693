"""Joins the processes that `torchrun` started into one job."""

import atexit
import contextlib
import datetime
import math
import os
import socket
import sys
from typing import NamedTuple

import torch.distributed as dist

from lazytpu.errors import LazyTPUError
from lazytpu.execute import agreement, meshes
from lazytpu.runtime import buffers, client, hosts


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
    port = [_free_port(loopback) if rank == 0 else 0]
    dist.broadcast_object_list(port, src=0)
    shares_machine = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1
    gpu = int(os.environ.get("LOCAL_RANK", "0")) if shares_machine else None
    hosts.join(leader, port[0], rank, size, math.ceil(timeout), gpu)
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


def _free_port(address: str | None) -> int:
    with socket.socket(socket.AF_INET6 if ":" in (address or "") else socket.AF_INET) as probe:
        probe.bind((address or "", 0))
        return probe.getsockname()[1]
