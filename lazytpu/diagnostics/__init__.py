"""Shows what a graph does, why a program is slow, and whether it fits a TPU."""

from lazytpu.diagnostics.debugging import DebugError, debug

__all__ = ["DebugError", "debug"]
