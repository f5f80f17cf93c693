"""What there is to say of a step whose sizes have been seen to change."""

from collections.abc import Sequence
from typing import NamedTuple

from lazytpu.ir.types import Shape


class PaddedValue(NamedTuple):
    value: int
    """On the tape."""
    shape: Shape
    padded_to: Shape


class PaddingNote(NamedTuple):
    values: Sequence[PaddedValue] = ()
    """For each size that is padded, the first value that has it."""
    waste: float = 0.0
    """The share of the work that is done on padding, by estimate."""
    obstacle: str = ""
    """If the step runs exact, why."""
    obstacle_at: int | None = None
    """The node at fault, if one is."""
