"""Short messages among some of a job's processes, each of which has one chip.

Every wait ends: when the others have come, when one of them has died or left, or at a timeout.
"""

import collections
import contextlib
import ctypes
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from lazytpu import counters
from lazytpu.errors import LazyTPUError
from lazytpu.runtime import hosts

Ranks = tuple[int, ...]
"""In ascending order."""

#: How often a wait looks for a rank that will never come.
_POLL_MILLISECONDS = 250
#: Rank 0 holds the service. When a job fails, it stays this long for the others to say why.
_LINGER_SECONDS = 10
_EXITS, _FAILED = "lazytpu/exits", "failed"


class RankLostError(LazyTPUError):
    """Another rank died, failed, left, or did not arrive in time."""


class Meetings:
    """Those of one default process group, and of its subgroups. After a failure there are none."""

    def __init__(self, generation: int, neighbours: Mapping[int, int]) -> None:
        assert hosts.job is not None
        self.rank, self._count, self._service = hosts.job.rank, hosts.job.count, hosts.job.messages
        self._root = f"lazytpu/{generation}"
        #: The process id of each other rank on this machine.
        self._neighbours = neighbours
        self._turns: collections.Counter[Ranks] = collections.Counter()
        self.failure: str | None = None

    def meet(self, ranks: Ranks, message: str, timeout: float) -> list[str]:
        """Each rank's message. All of them must come to their meetings in one order."""
        if self.failure:
            raise RankLostError(f"the process group can no longer be used: {self.failure}")
        turn = self._turns[ranks]
        folder, found = self._folder(ranks, turn), {self.rank: message}
        try:
            with counters.timed("waiting"):
                self._service.key_value_set(f"{folder}/{self.rank}", message)
                self._collect(folder, ranks, found, timeout)
                if turn:  # all have come to this one, so all have read the last
                    self._service.key_value_delete(f"{self._folder(ranks, turn - 1)}/{self.rank}")
        except BaseException as error:
            self.fail(str(error) or type(error).__name__)
            raise
        self._turns[ranks] += 1
        return [found[rank] for rank in ranks]

    def is_awaited(self, ranks: Ranks) -> bool:
        """Whether another of these ranks has come to their next meeting."""
        return bool(self._read(self._folder(ranks, self._turns[ranks])))

    def fail(self, why: str) -> None:
        """Tells those who wait for this rank, now or later."""
        if self.failure is None:
            self.failure = why
            with contextlib.suppress(RuntimeError):
                self._service.key_value_set(f"{self._root}/gone/{self.rank}", why)

    def exit(self, has_failed: bool) -> None:
        """Waits until the job's other processes exit too. JAX ends all if one is missing."""
        import jax

        self.fail("its script has failed" if has_failed else "its script has ended")
        give_up = None
        with contextlib.suppress(RuntimeError):
            self._service.key_value_set(f"{_EXITS}/{self.rank}", _FAILED if has_failed else "done")
            while give_up is None or time.monotonic() < give_up:
                exits, dead = self._read(_EXITS), set(self._dead(self._neighbours))
                if _FAILED in exits.values() or dead - exits.keys():
                    give_up = give_up or time.monotonic() + _LINGER_SECONDS
                    gone = dead | (exits.keys() - self._neighbours.keys())
                    if self.rank or len(gone) == self._count:
                        break
                elif len(exits) == self._count:
                    return jax.distributed.shutdown()
                time.sleep(0.05)
        _abandon_service()

    def _folder(self, ranks: Ranks, turn: int) -> str:
        return f"{self._root}/{hash(ranks):x}/{turn}"

    def _read(self, folder: str) -> dict[int, str]:
        pairs = self._service.key_value_dir_get(folder)
        return {int(key.rpartition("/")[2]): text for key, text in pairs}

    def _collect(self, folder: str, ranks: Ranks, found: dict[int, str], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while missing := [rank for rank in ranks if rank not in found]:
            try:
                key = f"{folder}/{missing[0]}"
                found[missing[0]] = self._service.blocking_key_value_get(key, _POLL_MILLISECONDS)
                if len(missing) > 2:
                    found.update(self._read(folder))
            except RuntimeError:
                lost = self.lost(missing)
                found.update(self._read(folder))  # one may have come, and then left
                if reasons := [f"rank {r} {why}" for r, why in lost.items() if r not in found]:
                    raise RankLostError(reasons[0]) from None
                if time.monotonic() > deadline and missing[0] not in found:
                    raise RankLostError(
                        f"rank {missing[0]} did not reach this collective within {timeout:g} s, "
                        "which is the process group's timeout"
                    ) from None

    def lost(self, ranks: Sequence[int]) -> dict[int, str]:
        """Those that will never come, and why."""
        gone = self._read(f"{self._root}/gone")
        left = {r: f"will not reach this collective: {gone[r]}" for r in ranks if r in gone}
        return dict.fromkeys(self._dead(ranks), "has died") | left

    def _dead(self, ranks: Iterable[int]) -> list[int]:
        """Of those on this machine. For the others, JAX ends the process when a heartbeat stops."""
        return [r for r in ranks if r in self._neighbours and _has_ended(self._neighbours[r])]


def _has_ended(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    with contextlib.suppress(OSError):  # until its parent has waited for it
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].startswith("Z")
    return False


def _abandon_service() -> None:
    """To shut it down, or to free it, would wait for the missing process and then abort."""
    from jax._src import distributed

    for part in ("client", "service"):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(getattr(distributed.global_state, part)))
        setattr(distributed.global_state, part, None)
