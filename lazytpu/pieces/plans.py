"""The pieces of one step, and what passes between them. A plan holds no buffer and no number."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lazytpu.ir import Function, Layout, Node, Recording, primitives
from lazytpu.ir.editing import numbers_in_run
from lazytpu.ir.numbers import Slot, StepNumbers
from lazytpu.ir.op import PyNumber
from lazytpu.ir.source import OPTIMIZER
from lazytpu.lowering.partitioning import donations_of, partition, shardings_of_values
from lazytpu.pieces.expanding import Expansion
from lazytpu.pieces.policy import POLICY
from lazytpu.tape.step import OutputSpec


@dataclass(eq=False)
class Pattern:
    """What equal pieces have in common. They give the same results, whichever of them they need."""

    entries: list[Any]
    out_spec: OutputSpec
    inputs: tuple[int, ...]
    variant: Hashable = None
    """Tells it from patterns that differ from it only in their weights' sizes."""
    dynamic: frozenset[Slot] = frozenset()
    """The numbers that differ among its pieces."""
    memo: dict[Any, Any] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Piece:
    """Its values are those of the step's function, and its own are those of its pattern."""

    function: Function
    own: dict[int, int]
    pattern: Pattern = field(init=False)
    outputs: list[tuple[int, int]] = field(default_factory=list)
    """The position among the pattern's outputs, and the value, of each that is needed later."""
    copied: list[int] = field(default_factory=list)
    """Its own inputs that the pattern overwrites, and whose values are needed later."""
    dying: list[int] = field(default_factory=list)
    """The values that nothing needs after it."""
    donated: set[int] = field(default_factory=set)
    """Those of them whose memory its outputs take."""
    donates_an_input: bool = False
    """Whether one of those is an input of the step, which can then not be run again."""


class Plan:
    def __init__(self, expansion: Expansion, cuts: Sequence[int], out_spec: OutputSpec) -> None:
        function, nodes = expansion.function, expansion.ops
        self.function, self._origins = function, expansion.origins
        partitioning = partition(
            function, out_spec.placement, donations_of(function, out_spec.donors)
        )
        self.mesh = partitioning.mesh if partitioning else ()
        #: Those of the values whose sharding is not left to the compiler.
        self.shardings = shardings_of_values(function, partitioning) if partitioning else {}
        self._effects, self._olds = {*function.effects}, {b: a for a, b in function.updates or ()}
        bounds = itertools.pairwise([0, *cuts, len(nodes)])
        alike: dict[Any, list[Piece]] = defaultdict(list)
        self.pieces: list[Piece] = []
        for start, stop in bounds:
            key, piece = self._piece(nodes[start:stop])
            alike[key].append(piece)
            self.pieces.append(piece)
        self.pieces = _with_early_updates(self.pieces, self._effects, {*out_spec.donors})

        #: The last piece that reads each value. The step's outputs outlive them all.
        self._last: dict[int, Any] = {x: p for p in self.pieces for x in p.function.inputs}
        self._last |= dict.fromkeys(function.outputs)
        for value, piece in self._last.items():
            if piece is not None:
                piece.dying.append(value)
        self._inputs = {*function.inputs}
        self._kept = self._inputs.difference(out_spec.donors)
        self._replaced = dict(zip(function.outputs, out_spec.donors, strict=True))
        self.patterns = [self._pattern(key, pieces) for key, pieces in alike.items()]
        self._number_variants()
        #: For each pattern: its pieces, its ops, and the line of its first op.
        firsts = ((len(pieces), pieces[0].function) for pieces in alike.values())
        self.summary = [(n, len(x.nodes) - len(x.inputs), x.nodes[0].source) for n, x in firsts]
        updated = [new for _, new in function.updates or ()]
        #: The inputs that the step's updates depend on, or all if it has none.
        self.sources = function.slice(updated).inputs if updated else function.inputs

    def _piece(self, nodes: Sequence[Node]) -> tuple[Any, Piece]:
        """With the key of its pattern."""
        function, olds = Function.of(nodes, (), [node.value for node in nodes]), self._olds
        recording = Recording([], {}, {})
        own = recording.inline(function, {})
        checks = tuple(own[node.value] for node in nodes if node.value in self._effects)
        made = (x for node in nodes for x in node.results if x in olds) if olds else ()
        gates = tuple((own[olds[x]], own[x]) for x in made if olds[x] in own and olds[x] != x)
        return (tuple(recording.entries), checks, gates), Piece(function, own)

    def _pattern(self, key: Any, pieces: list[Piece]) -> Pattern:
        entries, checks, gates = key
        needed = [
            {piece.own[x]: x for x in piece.own.keys() & self._last.keys()} for piece in pieces
        ]
        first = pieces[0]
        inputs = tuple(first.own[x] for x in first.function.inputs)
        outputs = tuple(sorted({*itertools.chain(*needed)}.difference(inputs)))
        is_gated = self.function.updates is not None and bool(checks or gates)
        donors = self._donors(entries, inputs, outputs, pieces)
        out_spec = OutputSpec(outputs, donors, checks, None, gates if is_gated else None)
        pattern = Pattern(list(entries), out_spec, inputs, dynamic=self._differing(pieces))
        for piece, values in zip(pieces, needed, strict=True):
            piece.pattern = pattern
            piece.outputs = [(i, values[own]) for i, own in enumerate(outputs) if own in values]
        return pattern

    def _donors(
        self, entries: Any, inputs: Sequence[int], outputs: Sequence[int], pieces: list[Piece]
    ) -> tuple[int | None, ...]:
        """An output takes the memory of the input that it updates, if that is needed no more.

        The first turn of a loop may have to keep its input. It gets a copy, and not a program.
        A piece that is no turn takes only the step's donors, so that it is the same piece wherever
        its operands come from.
        """
        first, unused, donors = pieces[0], {x: i for i, x in enumerate(inputs)}, list[int | None]()
        values = {own: x for x, own in first.own.items()}
        for output in outputs:
            donor = first.own.get(self._replaced.get(values[output]))  # type: ignore[arg-type]
            donor = donor if donor in unused else _updated_input(entries, output)
            donors.append(None)
            is_in_place = len(pieces) > 1 or (
                entries[output] and entries[output][0].target == primitives.PUT
            )
            if donor in unused and (is_in_place or values[donor] in self._inputs):
                keepers = [x for x in pieces if self._needs(x, x.function.inputs[unused[donor]])]
                if len(keepers) < min(len(pieces), 2):
                    donors[-1] = donor
                    position = unused.pop(donor)
                    for piece in pieces:
                        if piece in keepers:
                            piece.copied.append(donor)
                        else:
                            piece.donated.add(value := piece.function.inputs[position])
                            piece.donates_an_input |= value in self._inputs
        return tuple(donors)

    def _needs(self, piece: Piece, value: int) -> bool:
        return self._last[value] is not piece or value in self._kept

    def _differing(self, pieces: list[Piece]) -> frozenset[Slot]:
        found: set[Slot] = set()
        if len(pieces) > 1:
            for nodes in zip(*(piece.function.nodes for piece in pieces), strict=True):
                if nodes[0].numbers:
                    columns = enumerate(zip(*(node.numbers for node in nodes), strict=True))
                    own = pieces[0].own[nodes[0].value]
                    found.update((own, i) for i, column in columns if len({*column}) > 1)
        return frozenset(found)

    def _number_variants(self) -> None:
        """Padding would take a CNN's blocks, or two models, for one block whose sizes change."""
        types, families = self.function.types, dict[Any, list[Pattern]]()
        updating = (node for node in self.function.nodes if node.phase is OPTIMIZER)
        weights = {x for node in updating for x in node.operands} & (self._inputs - self._kept)
        model = frozenset(map(types.get, weights))  # for the pieces that read no weight
        for pattern, piece in {x.pattern: x for x in self.pieces}.items():
            ops = tuple(x and (x[0].name, *x[1:]) for x in pattern.entries)
            inputs = [x for x in piece.function.inputs if x in self._inputs]
            pattern.variant = model, tuple(types[x] for x in inputs if x not in self._kept)
            families.setdefault((ops, *map(types.get, inputs)), []).append(pattern)
        count = Counter[Any]()
        for (ops, *_), patterns in families.items():
            for pattern in patterns:
                pattern.variant = count[ops], pattern.variant
                count[ops] += len(patterns) < POLICY.least_growing or pattern is patterns[-1]

    def origin(self, piece: Piece, own: int) -> Node:
        """The step's node behind one of a piece's."""
        node = next(node for node in piece.function.nodes if piece.own[node.value] == own)
        return self._origins.get(node.value, node)

    def numbers(self, piece: Piece, step: StepNumbers) -> dict[int, Sequence[PyNumber]]:
        """The piece's, by its own values, in a run with the numbers `step`."""
        found, own, origins = {}, piece.own, self._origins
        for node in piece.function.nodes:
            if node.numbers:
                is_new = node.value in origins
                found[own[node.value]] = numbers_in_run(node, step) if is_new else step[node.value]
        return found


def _with_early_updates(
    pieces: list[Piece], effects: set[int], donors: set[int | None]
) -> list[Piece]:
    """Moves an optimizer's pieces up to their gradients, so that those are not all held at once.

    None passes a check, or another reader of a weight that it overwrites.
    """
    places: dict[Piece, int] = {}
    #: For each value, the place of its maker, or of its last reader if it is to be overwritten.
    ready: dict[int, int] = {}
    last_check = 0
    for place, piece in enumerate(pieces):
        nodes, inputs = piece.function.nodes, piece.function.inputs
        if not effects.isdisjoint(node.value for node in nodes):
            last_check = place
        elif all(node.source and node.source[-1] is OPTIMIZER for node in nodes):
            place = max([last_check, *(ready.get(x, 0) for x in inputs)])
        places[piece] = place
        ready.update((x, place) for x in piece.own.keys() - inputs)
        ready.update((x, max(place, ready.get(x, 0))) for x in donors.intersection(inputs))  # type: ignore[misc, arg-type]
    return sorted(pieces, key=places.__getitem__)


def _updated_input(entries: Sequence[Any], value: int) -> int | None:
    """The input that a value comes from through first operands of its own type, if there is one."""
    while True:
        first = next(x for x in range(value, -1, -1) if entries[x])
        op, *operands = entries[first]
        if op.target == primitives.INPUT:
            return value
        written = value - first - (len(op.results) - len(op.writes))
        index = op.writes[written] if written >= 0 else 0
        layout: Layout = op.results[value - first]
        if not operands or op.operands[index] != layout.type:
            return None
        value = operands[index]
