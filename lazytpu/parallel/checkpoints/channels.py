"""The connections of one save, between its first member and each of the others.

They are apart from the script's process groups. So a save can go on in the background while those
are in use, and after they have been destroyed.
"""

import contextlib
import datetime
import pickle
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lazytpu.distributed import gloo
from lazytpu.errors import LazyTPUError
from lazytpu.parallel.checkpoints.teams import Team, attempt, raise_any

T = TypeVar("T")

_CONNECTING, _WRITING = datetime.timedelta(minutes=1), datetime.timedelta(hours=1)


class Channel:
    def __init__(self, team: Team, name: str = "", on_loopback: bool = False) -> None:
        """All members give one `name`, which is new. They connect when they first exchange."""
        self.team, self._on_loopback, self._group = team, on_loopback, None
        if team.size > 1:
            self._store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())

    def exchange(
        self, action: Callable[[], T], answer: Callable[[list[T]], list[Any]] | None = None
    ) -> Any:
        """Each member acts, and the first answers each result. If any of that fails, all raise."""
        if self.team.size == 1:
            results = [action()]
            return answer and answer(results)[0]
        with _peer_errors():
            self._group = self._group or gloo.connect(
                self._store, *self.team, _CONNECTING, self._on_loopback
            )
        result, error = attempt(action)
        if self.team.rank:
            self._send((result, error and repr(error)), 0)
            result, failures = self._receive(0)
            raise_any(error, failures)
            return result
        outcomes = [(result, error and repr(error))]
        for rank in range(1, self.team.size):
            heard, lost = attempt(self._receive, rank)
            outcomes.append(heard or (None, repr(lost)))
            error = error or lost
        answers, failures = None, [failure for _, failure in outcomes]
        if answer and not any(failures):
            answers, error = attempt(answer, [result for result, _ in outcomes])
            failures[0] = error and repr(error)
        for rank in range(1, self.team.size):
            with contextlib.suppress(LazyTPUError):  # the next exchange, if any, finds it lost
                self._send((answers and answers[rank], failures), rank)
        raise_any(error, failures)
        return answers and answers[0]

    def close(self) -> None:
        """A member that is still waiting for this one then raises."""
        self._group = None

    def _send(self, value: Any, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(data)], device="cpu"), data):
            self._transfer("send", tensor, rank)

    def _receive(self, rank: int) -> Any:
        self._transfer("recv", size := torch.tensor([0], device="cpu"), rank)
        data = bytearray(int(size))
        self._transfer("recv", torch.frombuffer(data, dtype=torch.uint8), rank)
        return pickle.loads(data)

    def _transfer(self, method: str, tensor: torch.Tensor, rank: int) -> None:
        with _peer_errors():
            getattr(self._group, method)([tensor], rank, 0).wait(_WRITING)


@contextlib.contextmanager
def _peer_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LazyTPUError(f"a rank was lost while a checkpoint was saved: {error}") from error
