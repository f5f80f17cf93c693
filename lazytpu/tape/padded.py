"""A storage's contents in a buffer that is larger than they are."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lazytpu.ir.types import Shape


@dataclass(slots=True, weakref_slot=True, eq=False)
class PaddedBuffer:
    """The elements come first along each dimension. What follows them may be anything."""

    array: Any
    """A device buffer. For an upload whose padding is not yet known, a NumPy array without any.

    Once its padding has been trimmed, a device buffer of `shape`.
    """
    shape: Shape

    @property
    def is_staged(self) -> bool:
        return type(self.array) is np.ndarray


def corner(shape: Shape) -> tuple[Any, ...]:
    """The index of the elements. The ellipsis keeps a 0-d array an array."""
    return (*map(slice, shape), ...)
