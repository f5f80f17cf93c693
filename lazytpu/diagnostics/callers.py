"""Finds the user's objects when they are needed, so that a steady step keeps no list of them."""

import inspect
import itertools
import sys
from collections.abc import Iterable
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch

from lazytpu.diagnostics import journal
from lazytpu.ir import source

_PACKAGE = __name__.partition(".")[0]
#: A model is found as deep as `self.models["actor"]`, among the first items of each container.
_SEARCH_DEPTH, _SEARCH_WIDTH = 3, 256


def nearest_frame(*skipped: str) -> FrameType | None:
    """The innermost that is not lazytpu's, nor of these packages."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in (_PACKAGE, *skipped):
        frame = frame.f_back
    return frame


def variables(frame: FrameType | None) -> dict[str, Any]:
    if frame is None:
        return {}
    local = frame.f_locals
    found = dict(local)
    if type(local) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        # Before Python 3.13 the frame keeps this copy, and would keep its tensors pending.
        local.clear()
    return {
        name: value
        for name, value in found.items()
        if isinstance(name, str) and name.isidentifier() and not name.startswith("_")
    }


def in_reach(*kinds: type) -> list[Any]:
    """Of these kinds: what has run or stepped, and what the callers' variables lead to.

    A model may never run as a whole, as when a script calls `model.encoder` or `model.generate`.
    """
    frame, level = nearest_frame(), [*source.running_modules.values(), *journal.optimizers]
    while frame is not None:
        level += [*variables(frame).values(), *frame.f_globals.values()]
        frame = frame.f_back
    found: dict[int, Any] = {}
    for _ in range(_SEARCH_DEPTH):
        # By type, because isinstance would wake lazy proxies.
        found |= {id(x): x for x in level if issubclass(type(x), kinds)}
        level = list({id(x): x for holder in level for x in _held_by(holder)}.values())
    return list(found.values())


def _held_by(holder: Any) -> Iterable[Any]:
    kind = type(holder)
    if kind in (list, tuple, dict):
        return list(itertools.islice(holder.values() if kind is dict else holder, _SEARCH_WIDTH))
    if issubclass(kind, type | ModuleType | FunctionType | torch.Tensor):
        return ()
    try:
        return list(object.__getattribute__(holder, "__dict__").values())
    except AttributeError:
        return ()
