"""Makes Gloo groups that `torch.distributed` does not know of."""

import datetime
from typing import Any

import torch
import torch.distributed as dist


def connect(
    store: dist.Store, rank: int, size: int, timeout: datetime.timedelta, on_loopback: bool
) -> Any:
    """Every member calls it, with a store whose keys no other group has used."""
    kind: Any = dist.ProcessGroupGloo
    options: Any = kind._Options() if on_loopback else timeout
    if on_loopback:
        options._timeout, options._devices = timeout, [kind.create_device(hostname="127.0.0.1")]
    backend = kind(store, rank, size, options)
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return group
