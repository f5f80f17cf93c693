"""What has been chosen and learnt for earlier steps that differ only in their sizes.

Following it spares compiles that would be refused, and lets such steps share a padded program.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from lazytpu.ir import Function, primitives
from lazytpu.lru import LRU


class Choice(NamedTuple):
    """Its values are places among `values_of` a function."""

    pinned: list[int]
    dropped: list[int]


@dataclass
class Lesson:
    refused: float = math.inf
    """Unplanned, a step is refused if all its results take this many times the room."""
    scale: float = 1.0
    """What refusals of plans have left of the usual budget."""
    is_tiled: bool | None = None
    """The last plan, where there was a choice."""
    choices: list[Choice] = field(default_factory=list)
    """Those that drop least come first."""

    def note_refusal(self, ratio: float) -> None:
        global _has_refusals
        self.refused, _has_refusals = min(self.refused, ratio), True

    def note_choice(self, choice: Choice) -> None:
        self.choices = sorted([*self.choices[-3:], choice], key=lambda x: len(x.dropped))


_lessons: LRU[Lesson] = LRU(capacity=128)
#: By the width of a product.
_tile_counts: LRU[int] = LRU(capacity=64)
_has_refusals = False


def has_refusals() -> bool:
    return _has_refusals


def values_of(function: Function) -> dict[int, int]:
    """The place of each, which does not depend on what else was on the tape."""
    nodes = (node for node in function.nodes if node.op.target != primitives.INPUT)
    values = dict.fromkeys(x for node in nodes for x in (*node.operands, *node.results))
    return {value: place for place, value in enumerate(values)}


def lesson_for(function: Function) -> Lesson:
    place = values_of(function).get
    nodes = (node for node in function.nodes if node.op.target != primitives.INPUT)
    wiring = tuple([(x.op.name, x.phase, *map(place, x.operands)) for x in nodes])
    key: Hashable = wiring, frozenset(map(place, function.outputs))
    if (lesson := _lessons.get(key)) is None:
        _lessons.put(key, lesson := Lesson())
    return lesson


def tile_count(width: int, least: int) -> int:
    """The last one for a product of this width, unless that is too few or over twice too many."""
    earlier = _tile_counts.get(width) or 0
    _tile_counts.put(width, count := earlier if least <= earlier <= 2 * least else least)
    return count


def forget() -> None:
    global _has_refusals
    _lessons.entries.clear()
    _tile_counts.entries.clear()
    _has_refusals = False
