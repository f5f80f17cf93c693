"""The processes that write one checkpoint: all of a job's, or one that saves alone."""

import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from lazytpu.errors import LazyTPUError, PerformanceWarning
from lazytpu.execute import barrier
from lazytpu.execute.ranks.executor import AmongRanks
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.runtime import job
from lazytpu.runtime.rendezvous import Rendezvous

T = TypeVar("T")

#: How long a rank that could save alone waits for the others. The first is for a back end that
#: cannot tell whether they have gone on.
PATIENCE_SECONDS, _INFORMED_PATIENCE_SECONDS = 10.0, 60.0
#: For each default group whose ranks' devices are not joined.
_on_store: weakref.WeakKeyDictionary[Any, Rendezvous] = weakref.WeakKeyDictionary()


class Team(NamedTuple):
    rank: int = 0
    size: int = 1

    def gather(self, action: Callable[[], T]) -> list[T]:
        """Each member's result. If one fails, all raise."""
        if self.size == 1:
            return [action()]
        result, error = attempt(action)
        outcomes: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(outcomes, (result, error and repr(error)))
        except RuntimeError as lost:
            message = f"every rank must take part in this checkpoint: {lost}"
            raise error or LazyTPUError(message) from None
        raise_any(error, [failure for _, failure in outcomes])
        return [result for result, _ in outcomes]


def attempt(action: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    """Its result and its error, of which the other members must hear before it is raised."""
    try:
        return action(*args), None
    except BaseException as error:
        return None, error


def raise_any(own: BaseException | None, failures: Sequence[str | None]) -> None:
    if own is not None:
        raise own
    for rank, failure in enumerate(failures):
        if failure:
            raise LazyTPUError(f"the checkpoint was not saved: rank {rank} raised {failure}")


def everyone() -> Team:
    return Team(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Team()


def assemble(needs_all: bool) -> Team:
    """All ranks if they come, or else this one. A collective could not be given up in that way."""
    team, executor = everyone(), barrier.executor
    world: Any = dist.group.WORLD
    if team.size == 1 or executor.host_count > 1:
        return team
    if isinstance(executor, AmongRanks) and world.name() == DEVICE_TYPE:
        rendezvous, patience = executor.rendezvous, _INFORMED_PATIENCE_SECONDS
    else:
        fresh = job.on_store(dist.distributed_c10d._get_default_store(), "teams", team.rank)
        rendezvous, patience = _on_store.setdefault(world, fresh), PATIENCE_SECONDS
    ranks, start = tuple(range(team.size)), time.monotonic()
    if needs_all:
        rendezvous.announce("checkpoint", ranks, None)
    elif rendezvous.try_exchange("checkpoint", ranks, None, patience) is None:
        if time.monotonic() - start > patience:
            message = "the other ranks did not call save_checkpoint in time, so this one"
            warnings.warn(f"{message} saves alone", PerformanceWarning, stacklevel=4)
        return Team()
    return team
