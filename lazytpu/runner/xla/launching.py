"""Starts a process for each chip, or joins the hosts of a slice for SPMD."""

import multiprocessing
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from lazytpu import parallel
from lazytpu.diagnostics import journal
from lazytpu.distributed import joining
from lazytpu.errors import LazyTPUError, PerformanceWarning
from lazytpu.execute import barrier
from lazytpu.runner.xla import runtime
from lazytpu.runtime import chips, client
from lazytpu.settings import gpu_script

#: PyTorch/XLA's own default, on which the hosts of a slice meet.
_SLICE_PORT = "12355"
#: The store on which `use_spmd` has joined several hosts.
_hosts_store: Any = None


def launch(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    spawn(fn, args, 1 if debug_single_process else None, start_method=start_method)


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """As in PyTorch/XLA, it always waits for the processes."""
    if runtime.is_spmd():
        raise NotImplementedError("under use_spmd() one process drives all chips, so call fn(0)")
    runtime.device()
    count = chips.most_processes()
    if nprocs is not None and not 1 <= nprocs <= count:
        raise ValueError(f"nprocs is {nprocs}, and this host has {count} chips. Leave it out.")
    is_alone = nprocs == 1 or count * len(_hosts()) == 1 or barrier.executor.why_no_values()
    if is_alone or runtime.process_count() > 1:  # torchrun has started them
        fn(runtime.local_ordinal(), *args)
        return
    if client.started() and (start_method == "fork" or chips.platform() == "tpu"):
        raise LazyTPUError(
            "this process has used the device, so the processes that it launches cannot. Move "
            "that work into the function that is launched."
        )
    count = nprocs or count
    given = count, _first_process(), fn, args
    try:
        torch.multiprocessing.start_processes(_run_rank, given, count, start_method=start_method)
    except torch.multiprocessing.ProcessExitedException as error:
        if error.exit_code < 0:  # a signal
            raise
        sys.exit(error.exit_code)


def _hosts() -> list[str]:
    """Those of the TPU slice. Each runs the same command."""
    return os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",")


def get_master_ip() -> str:
    first = _hosts()[0] if len(_hosts()) > 1 else "127.0.0.1"
    return os.environ.get("MASTER_ADDR") or first


def _first_process() -> dict[str, str]:
    """The variables by which the others find it."""
    if len(_hosts()) > 1:
        if chips.worker_id() is None:
            raise LazyTPUError("TPU_WORKER_HOSTNAMES has several hosts, so set TPU_WORKER_ID")
        port = os.environ.get("MASTER_PORT", _SLICE_PORT)
        return {"MASTER_ADDR": get_master_ip(), "MASTER_PORT": port}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}


def _take_place(index: int, count: int, first: dict[str, str]) -> int:
    """Sets what torchrun would for one of a host's `count` processes, and gives its rank."""
    hosts = len(_hosts())
    host = (chips.worker_id() or 0) if hosts > 1 else 0
    place = {"RANK": host * count + index, "WORLD_SIZE": hosts * count, "GROUP_RANK": host}
    place |= {"LOCAL_RANK": index, "LOCAL_WORLD_SIZE": count}
    os.environ.update(first, **{name: str(number) for name, number in place.items()})
    return place["RANK"]


def _run_rank(
    index: int, count: int, first: dict[str, str], fn: Callable[..., Any], args: Sequence[Any]
) -> None:
    if client.started():
        raise LazyTPUError(
            "importing the script has used the device, before the processes could join their "
            'chips. Move that work into the launched function, or under `__name__ == "__main__"`.'
        )
    runtime.device()
    rank = _take_place(index, count, first)
    joining.join_if_launched()
    try:
        fn(rank, *args)
    except BaseException as error:
        joining.note_exit(error.code if isinstance(error, SystemExit) else 1)
        raise


def use_spmd(auto: bool | None = False) -> None:
    global _hosts_store
    if joining.launched:
        raise LazyTPUError(
            "use_spmd() drives all chips from one process on each host. Start the script without "
            "torchrun or launch."
        )
    if auto:
        journal.warn(
            "lazytpu chooses no shardings: what is not marked is replicated. "
            "lazytpu.parallel.fully_shard splits a whole model.",
            PerformanceWarning,
        )
    runtime.device()
    was_spmd, gpu_script.is_spmd = gpu_script.is_spmd, True
    if len(_hosts()) > 1 and not (was_spmd or barrier.executor.why_no_values()):
        _take_place(0, 1, _first_process())
        parallel.join_hosts()
        _hosts_store = dist.distributed_c10d._get_default_store()
        dist.destroy_process_group()  # the script may make a default group of its own


def rendezvous() -> Iterator[tuple[Any, int, int]]:
    """`xla://`: the store, the rank and the number of processes."""
    joining.launch_collectives()  # a default group meets anew, and those before it must not wait
    store = joining.launched[0] if joining.launched else _hosts_store or dist.HashStore()
    yield dist.PrefixStore("xla", store), runtime.global_ordinal(), runtime.process_count()


class MpSerialExecutor:
    """Runs a function in one process at a time, if all were forked from its maker or given it."""

    def __init__(self) -> None:
        self._lock = multiprocessing.get_context("spawn").Lock()

    def run(self, fn: Callable[[], Any]) -> Any:
        with self._lock:
            return fn()


class MpModelWrapper:
    """A model on the host, which processes move to their chips one at a time."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._in_turn = model, MpSerialExecutor()

    def to(self, device: Any) -> torch.nn.Module:
        return self._in_turn.run(lambda: self._model.to(device))
