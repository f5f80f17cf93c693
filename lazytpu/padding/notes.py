"""What there is to say of a step whose sizes have been seen to change."""

from collections.abc import Sequence
from typing import NamedTuple

from lazytpu.ir.types import Shape

_MOST_SHOWN = 4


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

    def sizes_text(self) -> str:
        changed = dict.fromkeys(
            f"{shape_text(x.shape)} padded to {shape_text(x.padded_to)}" for x in self.values
        )
        more = f" and {len(changed) - _MOST_SHOWN} more" * (len(changed) > _MOST_SHOWN)
        return ", ".join(list(changed)[:_MOST_SHOWN]) + more


def shape_text(shape: Shape) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, shape)) or "a scalar"
