"""Notes what each step cost and why, and puts graphs into words."""

import importlib as _importlib
import typing as _typing

__all__ = ["DebugError", "debug"]


def __getattr__(name: str) -> _typing.Any:
    """These two have their public names here. The debug mode is a way of recording."""
    if name in __all__:
        return getattr(_importlib.import_module("lazytpu.record.debugging"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
