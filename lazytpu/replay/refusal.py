"""Why a call cannot be replayed."""

from lazytpu.ir import source
from lazytpu.ir.source import RawSource


class NotReplayableError(Exception):
    """It never reaches the user: the function runs, and `explain()` gives the reason."""

    def __init__(self, reason: str, advice: str = "", site: RawSource | None = None) -> None:
        super().__init__(reason)
        self.reason, self.advice, self.site = reason, advice, site or source.here()

    def bare(self) -> "NotReplayableError":
        """A copy to keep. Frames would keep tensors alive, and make them outputs of the step."""
        return NotReplayableError(self.reason, self.advice, self.site)
