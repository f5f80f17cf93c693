"""The processes that write one checkpoint: all of a job's, or one that the others leave to it."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from lazytpu.errors import LazyTPUError, PerformanceWarning
from lazytpu.execute import barrier
from lazytpu.execute.ranks.executor import AmongRanks
from lazytpu.record.tensor import DEVICE_TYPE

T = TypeVar("T")

#: How long a rank that could save alone waits for the others. The first is for a back end that
#: cannot tell whether they have gone on.
PATIENCE_SECONDS, _INFORMED_PATIENCE_SECONDS = 10.0, 60.0
_POLL_SECONDS = 0.01


class Team(NamedTuple):
    rank: int = 0
    size: int = 1

    def gather(self, action: Callable[[], T]) -> list[T]:
        """Each member's result. If one fails, all raise."""
        if self.size == 1:
            return [action()]
        result = error = None
        try:
            result = action()
        except BaseException as raised:
            error = raised
        outcomes: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(outcomes, (result, None if error is None else repr(error)))
        except RuntimeError as lost:
            error = error or LazyTPUError(f"every rank must take part in this checkpoint: {lost}")
        if error is not None:
            raise error
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise LazyTPUError(f"the checkpoint was not saved: rank {rank} raised {failure}")
        return [result for result, _ in outcomes]

    def send_to_first(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values if self.rank == 0 else None)
        return values

    def by_first(self, action: Callable[[], Any]) -> Any:
        return self.gather(action if self.rank == 0 else lambda: None)[0]


def everyone() -> Team:
    return Team(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Team()


@contextlib.contextmanager
def assembled(needs_all: bool) -> Iterator[Team]:
    """Ranks count themselves in through the store, since a collective could not be taken back."""
    team = everyone()
    if team.size == 1 or barrier.executor.host_count > 1:
        yield team
        return
    store = dist.distributed_c10d._get_default_store()
    key = f"lazytpu/checkpoints/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{team.size}"
    count = store.add(key, 1)
    full = count + -count % team.size

    def withdraw() -> bool:
        """False if all have come."""
        while int(now := store.get(key).decode()) < full:
            # The zeros tell this rank's write from that of another which withdraws at once.
            fewer = "0" * (team.rank + 1) + str(int(now) - 1)
            if store.compare_set(key, now, fewer).decode() == fewer:
                return True
        return False

    is_counted = True
    try:
        if not needs_all:
            waited_out = _wait(lambda: store.add(key, 0) >= full)
            if withdraw():
                is_counted, team = False, Team()
                if waited_out:
                    message = "the other ranks did not call save_checkpoint in time, so this one"
                    warnings.warn(f"{message} saves alone", PerformanceWarning, stacklevel=5)
        yield team
    except BaseException:
        if is_counted:
            with contextlib.suppress(RuntimeError):
                withdraw()
        raise


def _wait(have_all_come: Callable[[], bool]) -> bool:
    """Until they have, or one is known to have gone on. True if the time ran out instead."""
    world: Any = dist.group.WORLD
    executor, meetings = barrier.executor, None
    if isinstance(executor, AmongRanks) and world.name() == DEVICE_TYPE:
        meetings = executor.meetings
    ranks = tuple(range(dist.get_world_size()))
    deadline = time.monotonic() + (_INFORMED_PATIENCE_SECONDS if meetings else PATIENCE_SECONDS)
    while time.monotonic() < deadline:
        if have_all_come() or (meetings and (meetings.is_awaited(ranks) or meetings.lost(ranks))):
            return False
        time.sleep(_POLL_SECONDS)
    return True
