"""What the ops of loops and branches hold besides their bodies, which are `Function`s.

A body takes its numbers from the op around it. Only a random node's key is built in, as a label:
two nodes with one label draw the same bits in one run of the body.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lazytpu.ir.function import Function

COND, WHILE, WHILE_BACKWARD = "cond", "while_loop", "while_loop_backward"
SCAN, RANDOM_KEY, TILES = "scan_layers", "random_key", "tiles"
CALL_JAX = "call_jax"


class Counts(NamedTuple):
    """How many of a body's inputs or gradients are of each kind. They come in this order."""

    carried: int
    shared: int
    """The same in every turn of the loop."""
    own: int = 0
    """Another one in each turn."""


@dataclass(frozen=True, eq=False)
class Loop:
    """The body of a `while_loop`, and that of its backward pass.

    `forward` gives what is carried on. `backward` takes the shared inputs, the gradients of what is
    carried on, and then the carried values that it needs. It gives gradients.
    """

    forward: Function
    inputs: Counts
    backward: Function
    gradients: Counts

    def __repr__(self) -> str:
        return repr(self.forward)


@dataclass(frozen=True, eq=False)
class Scan:
    """A body that runs once for each layer. Its first outputs are what is carried on.

    The op takes each own input for every layer in turn. It gives the `final` outputs of the last
    layer, and then each other output for every layer in turn.
    """

    body: Function
    inputs: Counts
    final: int
    layers: int
    keys: Mapping[int, int]
    """For each random node, the input that is its key. Layers keep their own, and use no labels."""

    def __repr__(self) -> str:
        return f"{self.layers} x {self.body!r}"


@dataclass(frozen=True, eq=False)
class Tiles:
    """A body that runs on a tile of rows at a time. Tile `i` has the rows `i`, `i + count`, ...

    Its first `sliced` inputs are tiles of matrices, with zeros past their end. Its first `summed`
    outputs are added up, and the others are tiles of the op's results.
    """

    body: Function
    sliced: int
    summed: int
    count: int

    def __repr__(self) -> str:
        return f"{self.count} x {self.body!r}"
