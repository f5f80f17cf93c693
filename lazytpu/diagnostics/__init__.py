"""Notes what each step cost and why, and puts graphs into words."""

import importlib as _importlib
import typing as _typing

__all__ = ["DebugError", "debug"]


def __getattr__(name: str) -> _typing.Any:
    """Exports the debug mode lazily, because `record` is a layer above this package."""
    if name in __all__:
        return getattr(_importlib.import_module("lazytpu.record.debugging"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
