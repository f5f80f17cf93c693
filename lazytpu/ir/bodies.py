"""Traced functions that a loop or a branch runs, and the ops that hold them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lazytpu.ir.graph import Node
from lazytpu.ir.primitives import INPUT

COND, WHILE, WHILE_BACKWARD = "cond", "while_loop", "while_loop_backward"
SCAN, RANDOM_KEY = "scan_layers", "random_key"
CALL_JAX = "call_jax"


@dataclass(frozen=True, eq=False)
class Body:
    """Its numbers are those of the op around it, but for a random node's key.

    That is a label: two nodes with one label draw the same bits in one run of the body.
    """

    inputs: tuple[int, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    keys: Mapping[int, int]
    """For each random node that has no label, the input that is its key."""

    @classmethod
    def cut(
        cls,
        nodes: Sequence[Node],
        inputs: Sequence[int],
        outputs: Sequence[int],
        checks: Collection[int] = (),
        saved: Collection[int] = (),
        keys: Mapping[int, int] | None = None,
    ) -> "Body":
        """The nodes between `inputs` and `outputs`. What it needs of `saved` are further inputs."""
        needed, kept = {*outputs, *checks}, []
        for node in reversed(nodes):
            is_needed = node.value in needed or not needed.isdisjoint(node.results)
            if is_needed and node.op.target != INPUT and node.value not in saved:
                needed.update(node.operands)
                kept.append(node)
        further = sorted(value for value in needed if value in saved)
        return cls((*inputs, *further), tuple(reversed(kept)), tuple(outputs), keys or {})

    @property
    def draws(self) -> bool:
        return any(node.op.random and node.value not in self.keys for node in self.nodes)

    @property
    def can_fail(self) -> bool:
        return any(node.op.can_fail for node in self.nodes)

    def __repr__(self) -> str:
        return f"<{len(self.nodes)} ops>"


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

    forward: Body
    inputs: Counts
    backward: Body
    gradients: Counts

    def __repr__(self) -> str:
        return repr(self.forward)


@dataclass(frozen=True, eq=False)
class Scan:
    """A body that runs once for each layer. Its first outputs are what is carried on.

    The op takes each own input for every layer in turn. It gives the `final` outputs of the last
    layer, and then each other output for every layer in turn.
    """

    body: Body
    inputs: Counts
    final: int
    layers: int

    def __repr__(self) -> str:
        return f"{self.layers} x {self.body!r}"
