"""`jit`: observes a function until it repeats, and then does its work without running it.

`tracing` follows the Python of one run, and `observing` records what it reads and does. The reads
become `guards`. The rest becomes one of the `plans`, which a replay performs while the guards hold.
"""

from typing import NoReturn

from lazytpu.ir import source

MOVE_OUT = "Do that outside the function, and pass the result as a number or a tensor."


class NotReplayableError(Exception):
    """It never reaches the user: the function runs, and `explain()` gives the reason."""

    def __init__(self, reason: str, advice: str = "", site: source.RawSource | None = None) -> None:
        self.reason, self.advice, self.site = reason, advice, site or source.here()


def refuse(reason: str, advice: str = "", site: source.RawSource | None = None) -> NoReturn:
    raise NotReplayableError(reason, advice, site)
