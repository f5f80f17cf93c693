"""Makes this process a rank of a job, keeps it responsive to the others, and takes it out again."""

import atexit
import contextlib
import datetime
import itertools
import json
import multiprocessing.util
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lazytpu import settings
from lazytpu.diagnostics import journal
from lazytpu.distributed import transfers
from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier, in_flight
from lazytpu.execute.ranks.executor import AmongRanks, collectives_among
from lazytpu.runtime import chips, client, hosts
from lazytpu.runtime.meetings import Meetings
from lazytpu.tape.tape import state

#: JAX ends the job when a process has been silent for this long.
HEARTBEAT_SECONDS = 60
_JOINING_SECONDS = 600
#: A rank that records nothing for this long runs the collectives that others are waiting for.
_IDLE_SECONDS = 0.5


@dataclass
class Job:
    rank: int
    size: int
    is_on_one_machine: bool
    executor: AmongRanks | None
    """`None` if the ranks' devices are not joined, and so collectives go by the host."""
    neighbours: dict[int, int] = field(default_factory=dict)


#: Devices are joined once, for the life of the process.
_joined: Job | None = None
_generations = itertools.count()
_kept: list[Any] = []
#: What the script gave to `sys.exit`, where that is known. A rank that fails waits for nobody.
exit_code: Any = None


def join_if_launched() -> None:
    """Under `torchrun`, for a script that may use the device before it makes a process group."""
    size = settings.count("WORLD_SIZE", 1)
    if size > 1 and {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        timeout = datetime.timedelta(seconds=_JOINING_SECONDS)
        store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
        _kept.append(store)  # rank 0 may be its server, which the script's own store then shares
        join(store, rank, size)


def join(store: dist.Store, rank: int, size: int) -> Job:
    """For each default group. Its meetings start afresh."""
    global _joined
    if size == 1:
        return Job(rank, size, True, None)
    generation = next(_generations)
    if _joined is not None and _joined.executor and (_joined.rank, _joined.size) == (rank, size):
        _joined.executor.meetings = Meetings(generation, _joined.neighbours)
        return _joined
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"lazytpu/{attempt}/{generation}", store)
    seat, is_free = own_seat(), not client.started() and hosts.job is None
    port = free_port(None) if rank == 0 else 0
    everyone = _gather(store, "seats", rank, size, [seat, is_free, os.getpid(), port])
    seats = [chips.Seat(*theirs[0]) for theirs in everyone]
    mates = {r: theirs[2] for r, theirs in enumerate(everyone) if seats[r].machine == seat.machine}
    job = Job(rank, size, len(mates) == size, None, {r: mates[r] for r in mates.keys() - {rank}})
    if all(theirs[1] for theirs in everyone):
        leader = "127.0.0.1" if job.is_on_one_machine else os.environ.get("MASTER_ADDR", "")
        leader = leader or seats[0].host
        chip = chips.take(seats, rank)
        hosts.join(leader, everyone[0][3], rank, size, _JOINING_SECONDS, chip, HEARTBEAT_SECONDS)
        assert hosts.job is not None
        hosts.job.has_ranks = True
        hosts.job.device_ids = [*map(int, hosts.exchange(str(client.get().device.id)))]
        barrier.executor = job.executor = AmongRanks(Meetings(generation, job.neighbours))
        _joined = job
        _stay_responsive(job.executor)
    return job


def own_seat() -> chips.Seat:
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # containers may share a name
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text()]
        facts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]
    return chips.Seat(" ".join(facts), facts[0], free_port(None), chips.worker_id())


def free_port(address: str | None) -> int:
    with socket.socket(socket.AF_INET6 if ":" in (address or "") else socket.AF_INET) as probe:
        probe.bind((address or "", 0))
        return probe.getsockname()[1]


def _gather(store: dist.Store, name: str, rank: int, size: int, fact: Any) -> list[Any]:
    store.set(f"{name}/{rank}", json.dumps(fact))
    return [json.loads(store.get(f"{name}/{other}")) for other in range(size)]


def launch_collectives() -> None:
    """Before this rank waits for the others in another way, or leaves."""
    with state.lock:
        transfers.record_pending()
        if collectives_among(state.tape, state.tape.checks):
            barrier.flush(journal.OTHER_RANK)


def _stay_responsive(executor: AmongRanks) -> None:
    threading.Thread(target=_watch, args=[executor], name="lazytpu-ranks", daemon=True).start()
    leave = _once_in_this_process(lambda: _leave(executor))
    atexit.register(leave)  # it comes before JAX's own
    multiprocessing.util.Finalize(None, leave, exitpriority=0)  # a forked child has no `atexit`


def _watch(executor: AmongRanks) -> None:
    """A collective is only recorded. The script may then wait for another rank, which needs it."""
    before = None
    while True:
        time.sleep(_IDLE_SECONDS)
        with state.lock:
            now = state.tape.epoch, len(state.tape.entries), transfers.pending_count()
            if now == before and barrier.executor is executor and not executor.meetings.failure:
                transfers.record_pending(only_if_awaited_by=executor.meetings)
                executor.serve_waiting_ranks()
            before = now


def _once_in_this_process(fn: Callable[[], None]) -> Callable[[], None]:
    due = {os.getpid()}

    def run() -> None:
        if os.getpid() in due:
            due.clear()
            fn()

    return run


def _leave(executor: AmongRanks) -> None:
    has_failed = bool(exit_code) or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
    try:
        if not (has_failed or executor.meetings.failure):
            launch_collectives()
            in_flight.wait()
    except LazyTPUError as error:
        print(f"lazytpu: the last collectives were not run: {error}", file=sys.stderr)
    executor.meetings.exit(has_failed)
