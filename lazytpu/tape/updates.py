"""Finds a step's in-place updates, which a failed check before them must prevent."""

import bisect
import functools
import weakref
from collections.abc import Sequence

from lazytpu.ir.function import Updates
from lazytpu.tape.storage import Storage

#: Nothing reads these before it has overwritten them, so a failed check need not keep them.
scratch: weakref.WeakSet[Storage] = weakref.WeakSet()


def find(
    storages: Sequence[Storage],
    outputs: tuple[int, ...],
    donors: tuple[int | None, ...],
    checks: Sequence[int],
) -> Updates:
    """All writes to what was there before the step, and to the rest those after a later check."""
    unusual = [
        storage
        for storage in storages
        if (last := storage.history) is not None
        and (last[2] is not None or last[1] is not storage.layout or storage.input is None)
    ]
    if any(storage.input is not None for storage in unusual):
        return _from_histories(storages, checks)
    usual = _single_writes(outputs, donors)
    return usual + _from_histories(unusual, checks) if unusual else usual


@functools.lru_cache(maxsize=64)
def _single_writes(outputs: tuple[int, ...], donors: tuple[int | None, ...]) -> Updates:
    """A steady step gets the same tuple, which is then quick to compare."""
    pairs = zip(donors, outputs, strict=True)
    return tuple((old, new) for old, new in pairs if old is not None and old < new)


def _from_histories(storages: Sequence[Storage], checks: Sequence[int]) -> Updates:
    found: list[tuple[int, int]] = []
    for storage in storages:
        if (history := storage.history) is None or storage in scratch:
            continue
        start, new, layout = len(found), storage.value, storage.layout
        while history is not None:
            old, old_layout, history = history
            if old is None:
                break
            if old_layout is layout and old < new:
                found.append((old, new))
            new, layout = old, old_layout
        if storage.input is None:
            later = bisect.bisect_right(checks, new)
            while len(found) > start and (later == len(checks) or found[-1][1] < checks[later]):
                found.pop()
    return tuple(found)
