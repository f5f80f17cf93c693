"""Drops values that the backward pass reads, and computes them again where it needs them.

The forward pass is divided into segments at its narrowest places. What crosses from one to the next
is *pinned*, so no more than a segment is ever computed again at once.
"""

import functools
import itertools
from collections.abc import Collection, Container, Iterable, Sequence

from lazytpu.ir import Function, Node, bodies, primitives
from lazytpu.ir.collectives import COLLECTIVE
from lazytpu.ir.editing import Editor
from lazytpu.ir.source import BACKWARD, FORWARD
from lazytpu.lowering.target import Target
from lazytpu.memory.costs import cost_of
from lazytpu.memory.liveness import is_alias, is_elementwise

#: A collective is an effect, and a loop would bring back all of its activations at once.
_UNREPEATABLE = {primitives.INPUT, COLLECTIVE, bodies.TILES, bodies.SCAN, bodies.WHILE}
#: Backward nodes that lie this near to each other share a value's fence.
_FENCE_REACH = 8


class Forward:
    """The nodes of a function that could be run again."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.nodes = [
            x for x in function.nodes if x.phase is FORWARD and x.op.target not in _UNREPEATABLE
        ]
        self.makers = {value: node for node in self.nodes for value in node.results}
        #: For each view, the value whose memory it lies in.
        self._bases: dict[int, int] = {}
        for node in self.nodes:
            if node.op.target == primitives.VIEW and is_alias(node.op):
                self._bases[node.value] = self._bases.get(node.operands[0], node.operands[0])
        late = (x for x in function.nodes if x.phase is BACKWARD)
        #: What the backward pass reads.
        self.saved = self.bases(x for node in late for x in node.operands)

    def bases(self, values: Iterable[int]) -> set[int]:
        return self.makers.keys() & {self._bases.get(x, x) for x in values}

    def size(self, value: int) -> int:
        return self.function.types[value].nbytes

    def pinned(self, held: Container[int]) -> set[int]:
        """For the length of segments at which they, and one segment of `held`, take least."""
        last: dict[int, int] = {}
        for position, node in enumerate(self.nodes):
            last.update(dict.fromkeys(self.bases(node.operands), position))
        changes, sizes = [0] * len(self.nodes), []
        spans = []
        for position, node in enumerate(self.nodes):
            sizes.append(sum(self.size(x) for x in node.results if x in held))
            for value in last.keys() & node.results:
                changes[position] += self.size(value)
                changes[last[value]] -= self.size(value)
                spans.append((value, position, last[value]))
        widths, totals = [*itertools.accumulate(changes)], [*itertools.accumulate(sizes)]
        options: list[tuple[int, set[int]]] = [(sum(sizes), set())]
        length = sum(sizes) // 2
        while length > max(sizes, default=0):
            before = [*itertools.accumulate(_cuts(widths, totals, length), initial=0)]
            found = {x for x, first, final in spans if before[first] < before[final]}
            options.append((length + sum(map(self.size, found)), found))
            length = length * 2 // 3
        return min(options, key=lambda option: option[0])[1]

    def needed_for(self, values: Iterable[int], known: Container[int]) -> list[Node]:
        """The nodes that make these values from those that are known, in order."""
        found: dict[int, Node] = {}
        waiting = list(values)
        while waiting:
            node = self.makers[waiting.pop()]
            if node.value not in found:
                found[node.value] = node
                waiting += [x for x in node.operands if x in self.makers and x not in known]
        return sorted(found.values(), key=lambda node: self._positions[node.value])

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {node.value: position for position, node in enumerate(self.nodes)}

    def cheapest_first(self, pinned: set[int], target: Target) -> list[int]:
        """What can be dropped, by the time that it takes for each byte. Of equals, the oldest."""
        kept = self.saved | pinned | self.bases(self.function.outputs)

        def price(value: int) -> tuple[float, int, int]:
            seconds = cost_of(self.needed_for([value], kept), target).seconds
            return seconds / self.size(value), self._positions[self.makers[value].value], value

        free = self.saved - pinned - self.bases(self.function.outputs)
        return sorted(filter(self.size, free), key=price)


def _cuts(widths: Sequence[int], totals: Sequence[int], length: int) -> list[bool]:
    """Whether to cut after each node: at the narrowest, once a segment has half of `length`."""
    cuts, start, best, position = [False] * len(widths), 0, None, 0
    while position < len(widths):
        held = totals[position] - start
        if held > length and best is not None:
            cuts[best], start, position, best = True, totals[best], best, None
        elif 2 * held >= length and (best is None or widths[position] <= widths[best]):
            best = position
        position += 1
    return cuts


class Recomputation:
    """Edits a function. All that its backward pass takes from its forward pass passes a fence.

    Or else XLA would merge a copy with its original. It would also keep what both passes compute
    inside their ops, as the scores of attention.
    """

    def __init__(
        self, editor: Editor, forward: Forward, pinned: set[int], dropped: Collection[int]
    ) -> None:
        self._editor, self._forward = editor, forward
        function = forward.function
        self._kept = (forward.saved - {*dropped}) | pinned | forward.bases(function.outputs)
        self._last = {x: i for i, node in enumerate(function.nodes) for x in node.operands}
        self._last |= dict.fromkeys(function.outputs, len(function.nodes))
        self._known = set(self._kept)
        self._copies: dict[int, int] = {}
        #: For a value that is kept, its latest fence's position and result.
        self._fenced: dict[int, tuple[int, int]] = {}
        #: What the backward pass has made since the last recomputation.
        self._gradients: list[int] = []
        #: The nodes that run twice.
        self.repeated: list[Node] = []
        for self._position, node in enumerate(function.nodes):
            if node.phase is BACKWARD and node.op.target != primitives.INPUT:
                node = self._served(node)
                if node.operands and not is_alias(node.op):
                    self._gradients += node.results
            editor.keep(node)
        editor.finish()

    def _served(self, node: Node) -> Node:
        wanted = [x for x in node.operands if x in self._forward.makers]
        if missing := [x for x in wanted if x not in self._known]:
            self._compute_again(self._forward.needed_for(missing, self._known))
        kept, fenced = [x for x in wanted if x in self._kept], self._fenced
        stale = [x for x in kept if x not in fenced or fenced[x][0] + _FENCE_REACH < self._position]
        if stale:
            # An elementwise op is left free to fuse with the one that makes its gradient.
            self._fence(node, stale, [] if is_elementwise(node.op.target) else self._alive()[-1:])
        now = [fenced[x][1] if x in kept else self._copies.get(x, x) for x in node.operands]
        return Editor.rewired(node, now)

    def _compute_again(self, nodes: Sequence[Node]) -> None:
        editor, own = self._editor, {x for node in nodes for x in node.results} - self._kept
        outside = [x for node in nodes for x in node.operands if x not in own]
        outside = [x for x in outside if x not in self._copies]
        # The fence waits for the gradients so far, lest XLA put them off and run the copies early.
        alive = self._alive()
        is_work = any(node.op.target != primitives.VIEW for node in nodes)
        if outside:
            self._fence(nodes[0], outside, alive if is_work else ())
        if outside and is_work:
            self._gradients = alive[-1:]
        for node in nodes:
            operands = [self._copies.get(x) or self._fenced[x][1] for x in node.operands]
            copy = editor.add(node, node.op, operands, editor.numbers_of(node))
            self._copies.update(
                (x, y) for x, y in zip(node.results, copy.results, strict=True) if x in own
            )
        self._known |= own
        self.repeated += [node for node in nodes if node.op.target != primitives.VIEW]

    def _alive(self) -> list[int]:
        self._gradients = [x for x in self._gradients if self._last.get(x, -1) >= self._position]
        return self._gradients

    def _fence(self, origin: Node, values: Iterable[int], after: Iterable[int] = ()) -> None:
        values = [*dict.fromkeys(values)]
        operands, types = [*values, *after], self._forward.function.types
        op = primitives.fence_op(tuple(types[x] for x in operands))
        fence = self._editor.add(origin, op, operands)
        self._fenced.update((x, (self._position, y)) for y, x in enumerate(values, fence.value))
