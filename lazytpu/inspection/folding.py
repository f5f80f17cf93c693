"""Folds a graph into a few diagrams that are small enough to read."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from lazytpu.diagnostics.printing import VARIABLE, Listing, op_name
from lazytpu.ir import Node, locations, primitives
from lazytpu.ir.source import BACKWARD, FORWARD, OPTIMIZER

INPUT = "input"

_MOST_OPS_UNFOLDED = 24
_ROOMY_BOXES = 16
_MOST_BOXES = 32
_MOST_INPUTS = 6
_MOST_ARROWS = 80
_MOST_DIAGRAMS = 8
_LEAST_REPEATS = 3


@dataclass
class Box:
    kind: str
    """A phase, or `INPUT`."""
    title: str
    caption: str
    tooltip: str = ""
    layers: int = 1
    """How many modules that are alike it stands for."""


@dataclass
class Diagram:
    title: str
    boxes: list[Box] = field(default_factory=list)
    arrows: dict[tuple[int, int], bool] = field(default_factory=dict)
    """For each pair of boxes, whether the arrow is only a value saved for backward."""


@dataclass
class _Group:
    nodes: list[Node]
    depth: int
    """How many steps of their paths the nodes share."""
    repeats: list[_Group] = field(default_factory=list)
    """The groups that are alike and were merged into this one."""
    run: list[_Group] = field(default_factory=list)
    """The groups that were merged into this one for lack of room."""


def fold(listing: Listing) -> list[Diagram]:
    """The whole step, and then the insides of its largest boxes."""
    folder = _Folder(listing)
    if not folder.ops:
        return []
    diagrams: list[Diagram] = []
    waiting, seen = [("the step", _Group(folder.ops, 0))], set()
    while waiting and len(diagrams) < _MOST_DIAGRAMS:
        title, whole = waiting.pop(0)
        parts = folder.parts(whole)
        diagrams.append(folder.diagram(title, whole, parts))
        inner = [part.repeats[0] if part.repeats else part for part in parts]
        for part in sorted(inner, key=folder.interest):
            varied = len({node.op.name for node in part.nodes}) > 1
            if (
                varied
                and 2 < len(part.nodes) < len(whole.nodes)
                and folder.likeness(part) not in seen
            ):
                seen.add(folder.likeness(part))
                waiting.append((folder.heading(part), part))
    return diagrams


class _Folder:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.phases = {node.value: listing.phase(node) for node in listing.graph.nodes}
        #: The op or input behind each value. Views are not drawn: they move no data.
        self.makers: dict[int, Node] = {}
        self.ops: list[Node] = []
        for node in listing.graph.nodes:
            if node.op.target == primitives.VIEW:
                self.makers[node.value] = self.makers[node.operands[0]]
                continue
            self.makers.update(dict.fromkeys(node.results, node))
            if node.op.target != primitives.INPUT:
                self.ops.append(node)
        self.paths = {node.value: self._path(node) for node in self.ops}
        self.scopes = dict(listing.labels.scopes)
        # The backward of a view has no forward line, so it stays with the op before it.
        for before, node in itertools.pairwise(self.ops):
            lost = locations.key_of(node.source) in listing.backward_calls
            if lost and self.phase(before) == BACKWARD and before.value in self.scopes:
                self.scopes[node.value] = self.scopes[before.value]
                self.paths[node.value] = (*self.paths[before.value][:-2], node.op.name, node.value)

    def phase(self, node: Node) -> str:
        return self.phases[node.value]

    def _path(self, node: Node) -> tuple[Hashable, ...]:
        """What holds an op, from the outside in: its phase, modules, line, and kind."""
        scope, line = self.listing.labels.scopes.get(node.value), self.listing.innermost_line(node)
        return self.phase(node), *(scope.path if scope else ()), line, node.op.name, node.value

    def split(self, group: _Group) -> list[_Group]:
        """The parts at the first level at which there are several."""
        depth, parts = group.depth, {(): group.nodes}
        while len(parts) == 1 and len(group.nodes) > 1:
            depth, parts = depth + 1, {}
            for node in group.nodes:
                parts.setdefault(self.paths[node.value][:depth], []).append(node)  # type: ignore[arg-type]
        return self._stacked([_Group(nodes, depth) for nodes in parts.values()])

    def _stacked(self, groups: list[_Group]) -> list[_Group]:
        result = []
        for _, alike in itertools.groupby(groups, key=self.likeness):
            run = list(alike)
            step = self.paths[run[0].nodes[0].value][: run[0].depth][-1:]
            if len(run) >= _LEAST_REPEATS and isinstance(step[0], str) and step[0].isdigit():
                result.append(_Group([n for group in run for n in group.nodes], run[0].depth, run))
            else:
                result += run
        return result

    def likeness(self, group: _Group) -> Hashable:
        return tuple(node.op for node in group.nodes)

    def interest(self, group: _Group) -> tuple[int, int]:
        phases = (FORWARD, BACKWARD, OPTIMIZER)
        return phases.index(self.phase(group.nodes[0])), -len(group.nodes)

    def parts(self, whole: _Group) -> list[_Group]:
        """One group for each box."""
        updates = [node for node in whole.nodes if self.phase(node) == OPTIMIZER]
        rest = [node for node in whole.nodes if self.phase(node) != OPTIMIZER] or whole.nodes
        if len(rest) <= (_MOST_OPS_UNFOLDED if whole.depth == 0 else _ROOMY_BOXES):
            parts = [_Group([node], len(self.paths[node.value])) for node in rest]
            return parts + [_Group(updates, 1)] * (len(rest) < len(whole.nodes))
        parts = self.split(whole)
        closed: set[int] = set()
        while openable := [p for p in parts if id(p) not in closed and self._opens(p, whole)]:
            largest = max(openable, key=lambda part: len(part.nodes))
            inside = self.split(largest)
            is_all = largest.depth == 1  # the forward pass is never left as one box
            if is_all or len(parts) + len(inside) - 1 <= _ROOMY_BOXES:
                parts = [*(part for part in parts if part is not largest), *inside]
            else:
                closed.add(id(largest))
        parts.sort(key=lambda part: part.nodes[0].value)
        size = math.ceil(len(parts) / _MOST_BOXES)
        if size == 1:
            return parts
        runs = (parts[start : start + size] for start in range(0, len(parts), size))
        return [
            _Group([n for part in run for n in part.nodes], whole.depth, run=run) for run in runs
        ]

    def _opens(self, group: _Group, whole: _Group) -> bool:
        """Whether to draw a group's parts in its place, if there is room."""
        if group.repeats or len(group.nodes) == 1:
            return False
        if group.depth == 1:
            return whole.depth == 0 and self.phase(group.nodes[0]) == FORWARD
        return any(self._module_depth(_Group([node], 0)) > group.depth for node in group.nodes)

    def _module_depth(self, group: _Group) -> int:
        """The length of the module path that the group's nodes share, counting the phase."""
        scopes = [self.scopes.get(node.value) for node in group.nodes]
        paths = {scope.path if scope else () for scope in scopes}
        shared = itertools.takewhile(lambda steps: len(set(steps)) == 1, zip(*paths, strict=False))
        depth = 1 + len(list(shared))
        return min(depth, group.depth) if group.depth else depth

    def name(self, group: _Group, within: int = 0) -> str:
        """A module's name as seen from depth `within`, a line's text, or an op."""
        first = group.nodes[0]
        if group.repeats:
            last = self.name(group.repeats[-1]).rpartition(".")[2]
            return f"{self.name(group.repeats[0], within)}..{last}"
        if group.run and group.nodes[0].value in self.scopes:
            ends = (self.name(group.run[end], within) for end in (0, -1))
            return " … ".join(dict.fromkeys(ends))
        if (
            len({self.phase(node) for node in group.nodes}) == 1
            and group.depth == 1
            and not group.run
        ):
            return self.phase(first)
        scope = self.scopes.get(first.value)
        if scope and 1 < group.depth == self._module_depth(group):
            if 2 < within < group.depth:
                return ".".join(scope.path[within - 1 : group.depth - 1])
            below = len(scope.path) + 1 - group.depth
            return ".".join(scope.text.split(".")[: -below or None]) or scope.path[0]
        if len({node.op.name for node in group.nodes}) == 1:
            return op_name(first.op)
        lines = list(dict.fromkeys(filter(None, map(self.listing.innermost_line, group.nodes))))
        if len(lines) == 1:
            return locations.printable(lines[0].text) or locations.short(lines[0])
        return f"{locations.short(lines[0])} … {locations.short(lines[-1])}" if lines else "ops"

    def heading(self, group: _Group) -> str:
        name, phase = self.name(group), self.phase(group.nodes[0])
        return name if phase in (FORWARD, name) else f"{name}, {phase}"

    def diagram(self, title: str, whole: _Group, parts: list[_Group]) -> Diagram:
        diagram = Diagram(title, [self._box(part, whole) for part in parts])
        box_of = {node.value: index for index, part in enumerate(parts) for node in part.nodes}
        outside: dict[int, dict[int, None]] = {}
        for index, part in enumerate(parts):
            sources: dict[int, bool] = {}
            for node in part.nodes:
                for value in node.operands:
                    maker = self.makers[value]
                    crosses = self.phase(maker) != self.phase(node)
                    if maker.value in box_of:
                        sources[box_of[maker.value]] = crosses and self.phase(maker) == FORWARD
                    elif not crosses and self._is_data(maker, whole):
                        outside.setdefault(maker.value, {})[index] = None
            sources.pop(index, None)
            saved = sorted(source for source, is_saved in sources.items() if is_saved)
            updates = self.phase(part.nodes[0]) == OPTIMIZER
            if len(part.nodes) > 1 or updates:  # a whole pass uses a value from every box before it
                sources = {s: False for s in sources if s not in saved[:-1]}
                if updates:
                    sources = {s: False for s in sources if s not in saved} or sources
            diagram.arrows.update({(source, index): weak for source, weak in sources.items()})
        self._add_inputs(diagram, outside)
        shortest = sorted(diagram.arrows.items(), key=lambda item: abs(item[0][0] - item[0][1]))
        diagram.arrows = dict(shortest[:_MOST_ARROWS])
        return diagram

    def _is_data(self, maker: Node, whole: _Group) -> bool:
        """Parameters and their state belong to the boxes that use them, and get no arrow."""
        name = self.listing.labels.names.get(maker.value)
        if maker.op.target == primitives.INPUT and name and name.role != VARIABLE:
            return False
        return self.phase(maker) != OPTIMIZER

    def _add_inputs(self, diagram: Diagram, outside: dict[int, dict[int, None]]) -> None:
        bundles: dict[Hashable, list[int]] = {}
        for value, users in outside.items():
            key = value if len(outside) <= _MOST_INPUTS else next(iter(users))
            bundles.setdefault(key, []).append(value)
        for values in list(bundles.values())[:_MOST_INPUTS]:
            names = [self.listing.names[value] for value in values]
            title = names[0] if len(values) == 1 else locations.counted(len(values), "input")
            caption = self.listing.type_text(values[0]) + ", …" * (len(values) > 1)
            for user in {user for value in values for user in outside[value]}:
                diagram.arrows[len(diagram.boxes), user] = False
            diagram.boxes.append(Box(INPUT, title, caption, _some(names)))

    def _where(self, node: Node, whole: _Group) -> str:
        """The op's module, as seen from the diagram's, or else its line if there are several."""
        scope, line = self.scopes.get(node.value), self.listing.innermost_line(node)
        if scope and len(scope.path) > max(1, whole.depth - 1):
            return scope.text if whole.depth < 3 else ".".join(scope.path[whole.depth - 1 :])
        return f"line {line.number}" if line and self.phase(node) != OPTIMIZER else ""

    def _box(self, group: _Group, whole: _Group) -> Box:
        listing, nodes = self.listing, group.nodes
        last, line = nodes[-1], listing.innermost_line(nodes[0])
        results = [value for value in last.results if value in listing.used]
        result = listing.type_text(results[0]) if results else ""
        place = f"{locations.short(line)}  {locations.printable(line.text)}" if line else ""
        phase, title = self.phase(nodes[0]), self.name(group, whole.depth)
        if len(nodes) == 1:
            title = " · ".join(filter(None, (op_name(last.op), self._where(last, whole))))
            if len(results) > 1 and "_foreach_" in last.op.name:
                result = locations.counted(len(results), "tensor")
            if phase == OPTIMIZER and self.phase(whole.nodes[0]) != OPTIMIZER:
                title, result = OPTIMIZER, op_name(last.op)
            return Box(phase, title, result, f"{listing.statement(last)}\n{place}")
        if group.repeats:
            title += f" ({len(group.repeats)} alike)"
        caption = locations.counted(len(nodes), "op")
        if result and group.depth > 1:
            caption += f" → {result}"
        kinds = Counter(op_name(node.op) for node in nodes).most_common()
        tooltip = _some(f"{count} {name}" for name, count in kinds)
        return Box(phase, title, caption, f"{tooltip}\n{place}", max(1, len(group.repeats)))


def _some(texts: Iterable[str]) -> str:
    texts = list(texts)
    return ", ".join(texts[:8]) + ", …" * (len(texts) > 8)
