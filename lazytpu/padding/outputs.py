"""The padded buffers that a series has made. Those that the script keeps lose their padding."""

import contextlib
import math
import weakref
from collections import deque
from typing import Any

from lazytpu.padding import resizing
from lazytpu.padding.policy import POLICY
from lazytpu.padding.resizing import PaddedBuffer


class Outputs:
    def __init__(self) -> None:
        self._all: weakref.WeakSet[Any] = weakref.WeakSet()
        self._young: deque[list[weakref.ref[PaddedBuffer]]] = deque([[]])
        self._kept: weakref.WeakSet[PaddedBuffer] = weakref.WeakSet()
        #: The bytes of padding in kept buffers, including buffers that have died since.
        self._wasted = 0

    def __contains__(self, buffer: Any) -> bool:
        return buffer in self._all

    def add(self, buffer: Any) -> None:
        self._all.add(buffer)
        if type(buffer) is PaddedBuffer:
            self._young[-1].append(weakref.ref(buffer))

    def note_step(self) -> None:
        self._young.append([])
        for reference in self._young.popleft() if len(self._young) > POLICY.young_steps + 1 else ():
            held = reference()
            if held is not None and _waste(held) > POLICY.harmless_share * held.array.nbytes:
                self._kept.add(held)
                self._wasted += _waste(held)
        if self._wasted > POLICY.harmless_bytes:
            self._wasted = sum(map(_waste, self._kept))
            if self._wasted > POLICY.harmless_bytes / 2:
                self._trim()

    def _trim(self) -> None:
        for held in self._kept:
            with contextlib.suppress(RuntimeError):  # its step has failed, or it was donated
                held.array = resizing.resized(held, held.shape, held.shape)
        self._kept.clear()
        self._wasted = 0


def _waste(held: PaddedBuffer) -> int:
    return held.array.nbytes - math.prod(held.shape) * held.array.dtype.itemsize
