"""Compares the ops that layers have recorded, to find those that one loop body can stand for."""

import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from lazytpu.ir import Op, source
from lazytpu.ir.bodies import CALL_JAX, COND, SCAN, WHILE, WHILE_BACKWARD
from lazytpu.ir.op import PyNumber
from lazytpu.tape.tape import Tape

_new_tuple = tuple.__new__
_HOLD_CODE = (CALL_JAX, COND, SCAN, WHILE, WHILE_BACKWARD)


class Instruction(NamedTuple):
    """A node, without its place on the tape."""

    op: Op
    operands: tuple[int | None, ...]
    """Each is an index into the layer's results, or `None` if it comes from outside the layer."""
    numbers: str
    """As text, since `0.0 == -0.0` and `1 == 1.0`. A random key is left out."""
    is_checked: bool


class LayerOps:
    """One layer's forward or backward pass, in a form that is quicker to compare than to slice."""

    def __init__(
        self, tape: Tape, nodes: list[int], aliases: Mapping[int, int], checks: Container[int]
    ) -> None:
        self.tape, self.nodes = tape, nodes
        self.code: list[Instruction] = []
        #: For each node, the values that it reads.
        self.reads: list[list[int]] = []
        #: The index of each result, by its value. An op with no result takes one index too.
        self.results: dict[int, int] = {}
        results, entries, numbered = self.results, tape.entries, tape.numbers
        for value in nodes:  # this runs for every op of every step, so it is terse
            op, *reads = entries[value]  # type: ignore[misc]
            reads = [*map(aliases.get, reads, reads)] if aliases else reads
            numbers = repr(self.numbers(value)) if value in numbered else ""
            parts = op, (*map(results.get, reads),), numbers, value in checks
            self.code.append(_new_tuple(Instruction, parts))
            self.reads.append(reads)
            results[value] = len(results)
            if len(op.results) > 1:
                results.update({value + i: results[value] + i for i in range(len(op.results))})

    def numbers(self, value: int) -> Sequence[PyNumber]:
        entry: Any = self.tape.entries[value]
        return self.tape.numbers.get(value, ())[: -2 if entry[0].random else None]


class Match(NamedTuple):
    """Where a layer has each part of the template layer. `None` is a part that it lacks."""

    nodes: Sequence[int | None]
    """The position of each of the template's nodes."""
    results: Sequence[int | None]
    """The value of each of the template's results."""


def match(template: LayerOps, other: LayerOps) -> Match | None:
    """The template may have more ops: a first layer whose input needs no gradient has fewer."""
    if not 0 < len(other.code) <= len(template.code) <= 2 * len(other.code):
        return None
    if template.code == other.code:
        return Match(range(len(other.code)), list(other.results))
    nodes: list[int | None] = []
    results: list[Any] = []
    position = 0
    for ours in template.code:
        shared = None
        if position < len(other.code):
            theirs = other.code[position]
            reads = [x if x is None else other.results.get(results[x], -1) for x in ours.operands]
            if ours._replace(op=theirs.op, operands=(*reads,)) == theirs:
                shared = _shared_results(ours.op, theirs.op)
        if shared is not None:
            nodes.append(position)
            results += [x if x is None else other.nodes[position] + x for x in shared]
            position += 1
        elif ours.op.can_fail or ours.op.target in _HOLD_CODE:
            return None  # on another layer's operands it might fail, or never end
        else:
            nodes.append(None)
            results += [None] * (len(ours.op.results) or 1)
    return Match(nodes, results) if position == len(other.code) else None


def _shared_results(ours: Op, theirs: Op) -> Sequence[int | None] | None:
    """Maps the results of `ours` to those of `theirs`, the same op with fewer gradients."""
    if ours is theirs:
        return range(len(ours.results) or 1)
    schema = getattr(ours.target, "_schema", None)
    if schema is None or schema.arguments[-1].name != "output_mask" or ours.writes:
        return None
    facts = [(x.target, x.operands, x.args[:-1], x.kwargs, x.precision) for x in (ours, theirs)]
    pairs = list(zip(ours.returns, theirs.returns, strict=False)) if facts[0] == facts[1] else []
    asked = zip(pairs, ours.args[-1], theirs.args[-1], strict=False)
    found = {a.index: b.index for (a, b), *masks in asked if a and b and all(masks)}
    if not pairs or len(found) < len(theirs.results):
        return None
    return [found.get(index) for index in range(len(ours.results))]


def difference(first: LayerOps, second: LayerOps, index: int) -> str:
    """Says how `second`, the layer at `index`, differs from `first`, the layer before it."""
    pairs = enumerate(itertools.zip_longest(first.code, second.code))
    position = next((i for i, (ours, theirs) in pairs if ours != theirs), None)
    if position is None:
        return f"layer {index} uses a result of a layer other than the one before it"
    ours, theirs = (_shown(layer, position) for layer in (first, second))
    longer = second if position < len(second.nodes) else first
    place = source.describe(longer.tape.sources.get(longer.nodes[position]))
    if ours == theirs:
        return f"layer {index} gives {theirs} other operands than layer {index - 1}, at {place}"
    return f"layer {index} runs {theirs} where layer {index - 1} runs {ours}, at {place}"


def _shown(layer: LayerOps, position: int) -> str:
    if position >= len(layer.nodes):
        return "nothing more"
    numbers = list(layer.numbers(layer.nodes[position]))
    return repr(layer.code[position].op) + f" with {numbers}" * bool(numbers)
