"""Why a call cannot be replayed."""

from lazytpu.ir import source
from lazytpu.ir.source import RawSource

MOVE_OUT = "Do that outside the function, and pass the result as a number or a tensor."


class NotReplayableError(Exception):
    """It never reaches the user: the function runs, and `explain()` gives the reason."""

    def __init__(self, reason: str, advice: str = "", site: RawSource | None = None) -> None:
        super().__init__(reason)
        self.reason, self.advice, self.site = reason, advice, site or source.here()

    def bare(self) -> "NotReplayableError":
        """A copy with no traceback, whose frames would keep tensors alive as outputs."""
        return NotReplayableError(self.reason, self.advice, self.site)
