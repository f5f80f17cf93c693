"""Makes this process a rank of a job, keeps it responsive to the others, and takes it out again."""

import atexit
import datetime
import itertools
import multiprocessing.util
import os
import sys
import threading
import time
from typing import Any, NamedTuple

import torch.distributed as dist

from lazytpu import settings
from lazytpu.diagnostics import journal
from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier, in_flight, preemption
from lazytpu.execute.ranks.executor import AmongRanks, pending_calls
from lazytpu.record import collective
from lazytpu.runtime import client, job
from lazytpu.runtime.rendezvous import Rendezvous
from lazytpu.tape.tape import state

#: JAX ends the job when a process has been silent for this long.
_HEARTBEAT_SECONDS = 60
_JOINING_SECONDS = 600
#: A rank that records nothing for this long runs the collectives that others are waiting for.
_IDLE_SECONDS = 0.5


class World(NamedTuple):
    """What a default group and its subgroups share."""

    executor: AmongRanks | None = None
    """`None` if the ranks' devices are not joined, and so collectives go through the host."""
    is_on_one_machine: bool = False


#: Devices are joined once, for the life of the process.
_executor: AmongRanks | None = None
_generations = itertools.count()
#: The store and the world that `join_if_launched` has joined. Rank 0 may be that store's server,
#: which the script's own store then shares.
launched: tuple[Any, World] | None = None
_exit_code: Any = None


def note_exit(code: Any) -> None:
    """Takes what the script gave to `sys.exit`. A rank that fails waits for nobody."""
    global _exit_code
    _exit_code = code


def join_if_launched() -> None:
    """Under `torchrun`, for a script that may use the device before it makes a process group."""
    global launched
    size = settings.count("WORLD_SIZE", 1)
    if size > 1 and {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        timeout = datetime.timedelta(seconds=_JOINING_SECONDS)
        store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
        launched = store, join(store, rank, size)


def join(store: Any, rank: int, size: int) -> World:
    """Call it for each default group, which gets a rendezvous of its own."""
    global _executor
    if size == 1:
        return World(None, True)
    name, joined = str(next(_generations)), job.current
    if not (_executor and joined and (joined.rendezvous.rank, joined.count) == (rank, size)):
        is_free, seconds = not client.started() and not joined, store.timeout.total_seconds()
        peers = job.gather_peers(
            on_store := job.on_store(store, name, rank), size, seconds, is_free
        )
        if not all(peer.is_free for peer in peers):
            if not joined:
                preemption.join(on_store, size, barrier.mark_step)
            return World(None, len({peer.machine for peer in peers}) == 1)
        joined = job.join(peers, rank, _JOINING_SECONDS, _HEARTBEAT_SECONDS, has_ranks=True)
        joined.device_ids = joined.exchange(client.get().device.id)
        barrier.use(_executor := AmongRanks(joined.rendezvous))
        threading.Thread(target=_watch, args=[_executor], name="lazytpu-ranks", daemon=True).start()
        # A finalizer runs once, and only in this process. A forked child has no `atexit`.
        atexit.register(multiprocessing.util.Finalize(None, _leave, (_executor, joined), None, 0))
    neighbours = joined.rendezvous.neighbours
    _executor.rendezvous = Rendezvous(joined.rendezvous.store, name, rank, neighbours)
    preemption.join(_executor.rendezvous, size, barrier.mark_step)
    return World(_executor, len(neighbours) == size - 1)


def launch_collectives() -> None:
    """Call it before this rank waits for the others in another way, or leaves."""
    with state.lock:
        collective.record_transfers()
        if pending_calls():
            barrier.flush(journal.OTHER_RANK)


def _watch(executor: AmongRanks) -> None:
    """Runs recorded collectives that another rank needs, while the script waits for that rank."""
    before = None
    while True:
        time.sleep(_IDLE_SECONDS)
        with state.lock:
            now = state.tape.epoch, len(state.tape.entries), len(collective.transfers)
            if now == before and barrier.executor is executor:
                if executor.is_awaited(transfer.call for transfer in collective.transfers):
                    collective.record_transfers()
                executor.serve_waiting_ranks()
            before = now


def _leave(executor: AmongRanks, joined: job.Job) -> None:
    preemption.end()
    has_failed = bool(_exit_code) or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
    try:
        if not (has_failed or executor.rendezvous.failure):
            launch_collectives()
            in_flight.wait()
    except LazyTPUError as error:
        print(f"lazytpu: the last collectives were not run: {error}", file=sys.stderr)
    executor.rendezvous.fail("its script has failed" if has_failed else "its script has ended")
    job.leave(joined, has_failed)
