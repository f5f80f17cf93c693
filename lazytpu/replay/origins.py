"""Whose code a file holds, which decides how closely it is watched."""

import enum
import functools
import os

import torch

import lazytpu.errors
from lazytpu.ir import installed

_OWN = os.path.dirname(lazytpu.errors.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep

#: What these do shows on the tape, or is looked for where it happens.
_RUNTIME = "counters diagnostics execute hlo interrupts ir lowering passes record runtime tape"
_OWN_WRAPPERS = ("device", "patching", "replay")
_TORCH_WRAPPERS = (
    "_dynamo",
    "_compile",
    "_library",
    "_ops",
    "profiler",
    "autograd/profiler",
    "utils/hooks",
)
#: Their state is caches and output, on which no result depends.
_INERT = ("importlib", "jax", "jaxlib", "linecache", "logging", "re", "typing", "warnings")


class Origin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    WRAPPER = enum.auto()
    """It is not watched, but what it calls is."""
    MUTED = enum.auto()
    """Neither it nor any library that it calls is watched."""


@functools.lru_cache(maxsize=4096)
def of_file(filename: str) -> Origin:
    if filename.startswith(_OWN):
        part = filename.removeprefix(_OWN).partition(os.sep)[0].removesuffix(".py")
        if part in _RUNTIME.split():
            return Origin.MUTED
        if part in _OWN_WRAPPERS:
            return Origin.WRAPPER
        return Origin.USER if part == "demo" else Origin.LIBRARY
    if filename.startswith(_TORCH):
        path = filename.removeprefix(_TORCH).replace(os.sep, "/")
        return Origin.WRAPPER if path.startswith(_TORCH_WRAPPERS) else Origin.LIBRARY
    if filename.startswith("<frozen "):
        return Origin.MUTED if "importlib" in filename else Origin.LIBRARY
    package = installed.package_of(filename)
    return Origin.MUTED if package in _INERT else Origin.LIBRARY if package else Origin.USER


def is_muted(module: object) -> bool:
    """For the name of a module."""
    top, _, rest = str(module).partition(".")
    return top in _INERT or (top == "lazytpu" and rest.partition(".")[0] in _RUNTIME.split())
