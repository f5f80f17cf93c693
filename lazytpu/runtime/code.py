"""What XLA is given."""

import functools
import hashlib
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Code:
    """A program's StableHLO, and all that anyone needs to know of it without reading it."""

    text: str
    mesh: tuple[tuple[str, int], ...] = ()
    """Empty for a program on one device."""
    arguments: int = 0
    has_bfloat16_dot: bool = False
    product_flops: tuple[tuple[int, int], ...] = ()
    """For each count of bfloat16 passes, the flops of the products that take it on a TPU."""
    has_fence: bool = False
    ranks: tuple[int, ...] = ()
    """The processes that run it together, each on its own chip, if it has collectives."""
    kernels: tuple[Any, ...] = ()
    """The attention kernels that it calls."""
    kernel_flops: int = 0
    """Theirs, which `product_flops` leaves out."""

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()
