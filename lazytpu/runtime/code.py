"""What XLA is given."""

from dataclasses import dataclass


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
