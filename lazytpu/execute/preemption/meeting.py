"""Has all the processes of a job take a SIGTERM at one step, whichever of them it was sent to."""

import contextlib
import time
from collections.abc import Callable

from lazytpu.runtime.rendezvous import YIELDING, Rendezvous
from lazytpu.tape.tape import state

#: Shorter than the least wait at a meeting, so that one who has missed it comes to the next.
_POLL_SECONDS = 0.05
#: A process that has waited this long for the others, in all, runs its handler alone.
PATIENCE_SECONDS = 10.0


class Peers:
    def __init__(self, rendezvous: Rendezvous, size: int, barrier: Callable[[], None]) -> None:
        self.rendezvous, self._ranks, self._barrier = rendezvous, tuple(range(size)), barrier
        self._handled, self._waited, self._polled_at = 0, 0.0, 0.0

    def tell(self) -> None:
        self.rendezvous.raise_flag(f"sigterm/{self._handled}")

    def have_told(self, at_once: bool = False) -> bool:
        if (now := time.monotonic()) - self._polled_at < _POLL_SECONDS and not at_once:
            return False
        self._polled_at = now
        return self.rendezvous.has_flag(f"sigterm/{self._handled}")

    def meet(self, updates: int) -> bool:
        """Whether to run the handler now. If not, go on: another process is a step ahead."""
        while not self._is_any_lost():
            start, is_impatient = time.monotonic(), self._waited >= PATIENCE_SECONDS
            timeout = 0.0 if is_impatient else max(1.0, self._waited)
            heard = self.rendezvous.try_exchange(
                YIELDING, self._ranks, [updates, is_impatient], timeout
            )
            self._waited += time.monotonic() - start
            counts, impatient = zip(*heard or [(None, is_impatient)], strict=True)
            if any(impatient) or (heard and len(set(counts)) == 1):
                break
            if not heard and state.tape.entries and self.rendezvous.waiting():
                self._barrier()  # the others may need this step's collectives to get here
            elif not heard or updates < max(counts):
                return False
        self._handled, self._waited = self._handled + 1, 0.0
        return True

    def _is_any_lost(self) -> bool:
        with contextlib.suppress(RuntimeError):
            meeting = self.rendezvous
            return bool(meeting.failure or meeting.failures() or meeting.dead(self._ranks))
        return True
