"""Exchanges short messages among a job's processes, through a key-value store.

A round has one slot for each member, and a slot can be written only once. A member that stops
waiting writes its reason into the empty slots, so all members agree on whether the round took
place. Every wait ends: when all have come, when a peer has died or left, or at a timeout.
"""

import collections
import contextlib
import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lazytpu import counters
from lazytpu.errors import LazyTPUError

Ranks = tuple[int, ...]
"""In ascending order."""

#: How often a wait looks for a peer that will not come.
_POLL_MILLISECONDS = 100
_WITHDRAWN = "withdrawn because"
#: The topic of optional rounds that give way to all others, and so count as no wait.
YIELDING = "yielding"


class PeerLostError(LazyTPUError):
    """Another process died, failed, left, or did not arrive in time."""


class WithdrawnError(Exception):
    """Another member has given up its step. It is no failure: later rounds go on as usual."""


class Rendezvous:
    """Members must come to their common rounds in one order. After a failure there are no more."""

    def __init__(
        self,
        store: Any,
        root: str,
        rank: int,
        neighbours: Mapping[int, int],
        of_hosts: bool = False,
    ) -> None:
        """`store` is JAX's coordination client or a `TorchStore`.

        `neighbours` has the process id of each other rank on this machine.
        """
        self.store, self.rank, self.neighbours = store, rank, neighbours
        self.failure: str | None = None
        self._root = f"lazytpu/{root}"
        self._peer, self._event = ("host", "step") if of_hosts else ("rank", "collective")
        #: The number of the next round of each series. A series is a topic and its members.
        self._next: collections.Counter[str] = collections.Counter()
        self._undeleted: collections.Counter[str] = collections.Counter()

    def exchange(self, ranks: Ranks, message: Any, timeout: float) -> list[Any]:
        """Each member's message, which is a JSON value."""
        if self.failure:
            raise PeerLostError(f"the process group can no longer be used: {self.failure}")
        try:
            return self._round("", ranks, message, timeout)
        except WithdrawnError:
            raise
        except BaseException as error:
            self.fail(str(error) or type(error).__name__)
            raise

    def try_exchange(
        self, topic: str, ranks: Ranks, message: Any, timeout: float
    ) -> list[Any] | None:
        """For a round that members may skip. `None`, in all who came, if any was absent.

        A member is absent if it is lost or late, or waits for one of the others in another round.
        """
        with contextlib.suppress(PeerLostError):
            return None if self.failure else self._round(topic, ranks, message, timeout)
        return None

    def announce(self, topic: str, ranks: Ranks, message: Any) -> tuple[str, int]:
        """Enters the next round without waiting, and gives its series and number."""
        series = f"{topic}-{sum(1 << rank for rank in ranks):x}"
        while True:
            number = self._next[series]
            self._next[series] += 1
            key = f"{self._root}/rounds/{series}/{number}/{self.rank}"
            if (reason := self._claim(key, [message])) is None:
                return series, number
            if not topic:
                raise PeerLostError(json.loads(reason))

    def withdraw(self, ranks: Ranks, why: str) -> None:
        """In place of the next `exchange`, which then raises `WithdrawnError` in the others."""
        with contextlib.suppress(RuntimeError):
            self.announce("", ranks, {_WITHDRAWN: f"on {self._peer} {self.rank} {why}"})

    def waiting(self) -> set[int]:
        """The peers that are waiting for this rank, in rounds that it has not entered."""
        rounds = collections.defaultdict(set)
        for key, _ in self.store.key_value_dir_get(f"{self._root}/rounds"):
            series, number, rank = key.split("/")[-3:]
            is_member = int(series.rpartition("-")[2], 16) >> self.rank & 1
            if is_member and int(number) >= self._next[series] and YIELDING not in series:
                rounds[series, number].add(int(rank))
        return {rank for ranks in rounds.values() if self.rank not in ranks for rank in ranks}

    def fail(self, why: str) -> None:
        """Tells the peers that wait for this rank, now or later, that it will not come."""
        if self.failure is None:
            self.failure = why
            with contextlib.suppress(RuntimeError):
                self.store.key_value_set(f"{self._root}/failures/{self.rank}", why)

    def raise_flag(self, name: str) -> None:
        """For peers to find when they look. Nobody waits."""
        with contextlib.suppress(RuntimeError):  # another has raised it, or the store is gone
            self.store.key_value_set(f"{self._root}/flags/{name}", "up")

    def has_flag(self, name: str) -> bool:
        with contextlib.suppress(RuntimeError):
            return bool(self.store.key_value_try_get(f"{self._root}/flags/{name}"))
        return False

    def failures(self) -> dict[int, str]:
        return self._read(f"{self._root}/failures")

    def dead(self, ranks: Iterable[int]) -> list[int]:
        """Those on this machine. If another's heartbeat stops, JAX ends this process."""
        return [r for r in ranks if r in self.neighbours and _has_ended(self.neighbours[r])]

    def _round(self, topic: str, ranks: Ranks, message: Any, timeout: float) -> list[Any]:
        with counters.timed("waiting"):
            series, number = self.announce(topic, ranks, message)
            folder = f"{self._root}/rounds/{series}/{number}"
            slots, why = {self.rank: json.dumps([message])}, f"{self._peer} {self.rank} gave up"
            try:
                why = self._wait(folder, ranks, slots, timeout, is_optional=bool(topic))
            finally:  # or a peer that comes late would go on alone
                for rank in set(ranks) - slots.keys():
                    slots[rank] = self._claim(f"{folder}/{rank}", why) or json.dumps(why)
            found = [json.loads(slots[rank]) for rank in ranks]
            if reasons := [slot for slot in found if isinstance(slot, str)]:
                raise PeerLostError(reasons[0])
            if self.rank == ranks[0]:  # all have come to this round, so all have read earlier ones
                for old in range(self._undeleted[series], number):
                    self.store.key_value_delete(f"{self._root}/rounds/{series}/{old}")
                self._undeleted[series] = number
        for (message,) in found:
            if type(message) is dict and _WITHDRAWN in message:
                raise WithdrawnError(message[_WITHDRAWN])
        return [message for (message,) in found]

    def _wait(
        self, folder: str, ranks: Ranks, slots: dict[int, str], timeout: float, is_optional: bool
    ) -> str:
        """Reads the round into `slots`. If it stops before all are written, it says why."""
        deadline = time.monotonic() + timeout
        while missing := [rank for rank in ranks if rank not in slots]:
            with contextlib.suppress(RuntimeError):  # the poll has timed out
                key = f"{folder}/{missing[0]}"
                slots[missing[0]] = self.store.blocking_key_value_get(key, _POLL_MILLISECONDS)
                if len(missing) > 2:
                    slots.update(self._read(folder))
                continue
            slots.update(self._read(folder))
            missing, failures = [rank for rank in missing if rank not in slots], self.failures()
            for rank in missing:
                if rank in failures:
                    return (
                        f"{self._peer} {rank} will not reach this {self._event}: {failures[rank]}"
                    )
            if dead := self.dead(missing):
                return f"{self._peer} {dead[0]} has died"
            is_elsewhere = is_optional and not self.waiting().isdisjoint(missing)
            if missing and (is_elsewhere or time.monotonic() > deadline):
                late = f"{self._peer} {missing[0]} did not reach this {self._event}"
                return f"{late} within {timeout:g} s, which is the timeout"
        return ""

    def _claim(self, key: str, value: Any) -> str | None:
        """Writes a slot. If it has been written already, gives what it holds instead."""
        try:
            self.store.key_value_set(key, json.dumps(value))
        except RuntimeError:
            return self.store.blocking_key_value_get(key, 100 * _POLL_MILLISECONDS)
        return None

    def _read(self, folder: str) -> dict[int, str]:
        pairs = self.store.key_value_dir_get(folder)
        return {int(key.rpartition("/")[2]): text for key, text in pairs}


class TorchStore:
    """A `torch.distributed.Store` with the methods of JAX's client. It cannot list its keys."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def key_value_set(self, key: str, text: str) -> None:
        if self._store.add(f"{key}/writers", 1) > 1:
            raise RuntimeError(f"{key} has been written already")
        self._store.set(key, text)

    def blocking_key_value_get(self, key: str, milliseconds: int) -> str:
        for _ in range(0, milliseconds, 10):  # the store's own wait logs each timeout
            if text := self.key_value_try_get(key):
                return text
            time.sleep(0.01)
        raise RuntimeError(f"{key} has not been written")

    def key_value_try_get(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def key_value_dir_get(self, folder: str) -> list[tuple[str, str]]:
        return []

    def key_value_delete(self, folder: str) -> None:
        pass


def _has_ended(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    with contextlib.suppress(OSError):  # it is a zombie until its parent has waited for it
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].startswith("Z")
    return False
