"""The one way in which lazytpu changes PyTorch, Python and the frameworks.

A module declares a row of the table with `patch`, beside the code that the row installs.
`docs/patches.md` is generated from the table.
"""

from lazytpu.patching.changes import AnyFunc
from lazytpu.patching.table import When, patch

__all__ = ["AnyFunc", "When", "patch"]
