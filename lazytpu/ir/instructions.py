"""A StableHLO program as data. `hlo` builds it, and `passes` rewrite, check and print it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazytpu.ir.sharding import Axes, Sharding
from lazytpu.ir.types import TensorType

Id = int
"""A value of a module, as an index into its `types`. One place defines it."""

CONSTANT = "stablehlo.constant"
FENCE = "stablehlo.optimization_barrier"
#: A call of a function that JAX has written. Its attributes are `callee` and that `text`.
FOREIGN = "lazytpu.foreign_call"
#: Each device of a mesh runs its region on its own part of the operands. Its attributes are the
#: shardings of what is `taken` and `given`.
PER_DEVICE = "sdy.manual_computation"
#: Only the regions of these may use values from outside.
CONTROL_FLOW = ("stablehlo.case", "stablehlo.while")


class Instruction(NamedTuple):
    name: str
    """As in MLIR, such as `stablehlo.add`."""
    operands: tuple[Id, ...]
    results: tuple[Id, ...]
    attributes: Mapping[str, Any]
    """Hashable Python values, and never MLIR of our own. A constant's elements are bytes."""
    regions: tuple[Block, ...] = ()
    location: str = ""
    has_effect: bool = False
    """Whether it does more than give results. It is then never merged, dropped or reordered."""


class Block(NamedTuple):
    """The body of a function or a region."""

    arguments: tuple[Id, ...]
    instructions: Sequence[Instruction]
    results: tuple[Id, ...]

    def walk(self) -> Iterator[Instruction]:
        """All instructions, those in regions too."""
        for instruction in self.instructions:
            yield instruction
            for region in instruction.regions:
                yield from region.walk()


@dataclass(frozen=True)
class Module:
    main: Block
    types: Sequence[TensorType]
    labels: Mapping[Id, str] = field(default_factory=dict)
    """A word to put in the names of some values, for whoever reads the text."""
    donations: Mapping[Id, int] = field(default_factory=dict)
    """For an argument, the position of the result that takes its memory."""
    mesh: Axes = ()
    """Empty for a program on one device."""
    argument_shardings: Mapping[Id, Sharding] = field(default_factory=dict)
    """An argument that is left out is replicated."""
    result_shardings: Sequence[Sharding | None] = ()
    """By position, on a mesh. `None` leaves the choice to the compiler."""

    def walk(self) -> Iterator[Instruction]:
        return self.main.walk()
