"""Matches a step with the earlier one that is most like it, op by op."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Sequence, Set

from lazytpu.ir import Node, Recording, locations, primitives
from lazytpu.ir.source import OPTIMIZER, RawSource
from lazytpu.lowering.program import Interface
from lazytpu.runtime.code import Code
from lazytpu.tape.step import OutputSpec

#: Ops that follow from their operands' layouts and dtypes, and so never cause a recompile.
GLUE = (primitives.INPUT, primitives.VIEW, primitives.CAST)
_LEAST_OVERLAP = 0.5

Pairs = list[tuple[Node, Node]]


class Outline:
    """A launch, arranged so that its ops can be paired with those of another."""

    def __init__(
        self,
        recording: Recording,
        out_spec: OutputSpec,
        interface: Interface,
        code: Code | None,
        site: RawSource | None,
    ) -> None:
        self.recording, self.out_spec, self.interface, self.code = (
            recording,
            out_spec,
            interface,
            code,
        )
        self.site = locations.key_of(site)
        self.producers: dict[int, Node] = {}
        #: Each op by its name, its place, and how often that place has called it before.
        self.ops: dict[tuple[Hashable, int], Node] = {}
        self.places: Counter[Hashable] = Counter()
        for node in recording.nodes():
            self.producers.update(dict.fromkeys(node.results, node))
            if node.op.target not in GLUE:
                place = (node.op.name, locations.key_of(node.source))
                self.ops[place, self.places[place]] = node
                self.places[place] += 1
        self.signatures = {node.op for node in self.producers.values()}

    @functools.cached_property
    def live(self) -> set[int]:
        out_spec = self.out_spec
        return {
            node.value for node in self.recording.function(out_spec.outputs, out_spec.checks).nodes
        }

    def optimizer_ops(self) -> list[Node]:
        return [node for node in self.ops.values() if node.phase == OPTIMIZER]

    def chain(self, value: int) -> list[Node]:
        """The views and casts that lead to a value, after the op or input that they start from."""
        nodes = [self.producers[value]]
        while nodes[0].op.target in GLUE and nodes[0].operands:
            nodes.insert(0, self.producers[nodes[0].operands[0]])
        return nodes


def _overlap(a: Set[Hashable], b: Set[Hashable]) -> float:
    shared = len(a & b)
    return shared / max(1, len(a) + len(b) - shared)


def nearest(new: Outline, earlier: Sequence[Outline]) -> Outline | None:
    """The latest of the steps most like `new`. None if all are other parts of the program."""
    best, best_score = None, (0.0, False, False, False)
    for old in earlier:
        shared = _overlap(old.places.keys(), new.places.keys())
        if shared < _LEAST_OVERLAP and old.site != new.site:
            continue
        same = old.recording.entries == new.recording.entries
        alike = _overlap(old.signatures, new.signatures)
        # Coarse, so that a series of shapes is told in its order and not by chance likenesses.
        score = (shared, alike > 0.9, same, same and old.out_spec == new.out_spec)
        if score >= best_score:
            best, best_score = old, score
    return best


def optimizer_warmed_up(old: Outline, new: Outline) -> bool:
    """Whether both step an optimizer, with other ops. It makes its state on its first step."""
    before, after = ([node.op.name for node in side.optimizer_ops()] for side in (old, new))
    return bool(before and after) and before != after


def pair(old: Outline, new: Outline) -> Pairs:
    """The calls that the two have in common, in the new one's order."""
    before, after = list(old.ops.values()), list(new.ops.values())
    if [node.op.name for node in before] == [node.op.name for node in after]:
        return list(zip(before, after, strict=True))
    skipped = OPTIMIZER if optimizer_warmed_up(old, new) else None
    shared = ((old.ops[key], node) for key, node in new.ops.items() if key in old.ops)
    return [(a, b) for a, b in shared if b.phase != skipped]
