"""Replaces a region by as few loops as its results allow: mostly one forward, and one backward.

A *sink* is a node of the region with a result that leaves it.
"""

import numpy as np

from lazytpu.ir import Node, primitives
from lazytpu.ir.editing import Editor
from lazytpu.memory.liveness import is_elementwise
from lazytpu.memory.tiles.loops import Loop
from lazytpu.memory.tiles.regions import Region, members
from lazytpu.memory.tiles.rows import Roles, Rows, Whole

_MOST_HOISTED = 24


class Grouping:
    def __init__(self, editor: Editor, region: Region, count: int) -> None:
        """Edits the function, so that each loop has `count` tiles."""
        self._editor, self._region, self._count = editor, region, count
        function, self._nodes = editor.function, editor.function.nodes
        self._later = [x for x in function.nodes if x.value in region.roles and self._is_sink(x)]
        self._sinks: list[Node] = []
        #: The values that are there, and those that the next loop will give.
        self._ready, self._due = set[int](), set[int]()
        self._updated = {new for _, new in function.updates or ()}
        for node in function.nodes:
            if node.value in region.roles:
                editor.effects.pop(node.value, None)
                self._take(node)
            elif node.value not in self._ready and not self._adopts(node):
                # A check stays ahead of the updates that it may prevent.
                is_effect = node.op.can_fail or not self._updated.isdisjoint(node.results)
                if is_effect or not self._due.isdisjoint(node.operands):
                    self._add_loop()
                self._keep(node)
        self._add_loop()
        editor.finish()

    def _is_sink(self, node: Node) -> bool:
        return any(x not in self._region.wide or x in self._region.escaping for x in node.results)

    def _take(self, node: Node) -> None:
        pairs = zip(node.operands, self._region.roles[node.value], strict=False)
        if not all(self._is_aligned(node, x, role) for x, role in pairs if x in self._due):
            self._add_loop()
        if node in self._later:
            self._later.remove(node)
            self._add_sink(node)

    def _add_sink(self, node: Node) -> None:
        self._sinks.append(node)
        self._due.update(node.results)

    def _is_aligned(self, node: Node, value: int, role: Rows | Whole) -> bool:
        """Whether the node can read a sink's result within the same tile."""
        maker, slots = self._region.makers[value], self._region.slots
        made = self._region.roles[maker.value][members(maker).index(value)]
        if value in self._region.wide:
            return True
        if not isinstance(role, Rows) or not isinstance(made, Rows) or role.width != made.width:
            return False
        is_same_way = role.width == 1 or (role.shape, role.axis) == (made.shape, made.axis)
        return is_same_way and np.array_equal(slots[maker.value][role.index], slots[node.value])

    def _adopts(self, node: Node) -> bool:
        """Takes in an op on one number for each row, as on a row's maximum, to spare a loop."""
        op, region = node.op, self._region
        due = [x for x in node.operands if x in self._due and x not in region.wide]
        if not due or op.body or op.random or op.can_fail or op.writes or len(op.results) != 1:
            return False
        shape = op.results[0].shape
        if op.target == primitives.VIEW:
            is_fit = op.args[1].row_major and op.args[2].row_major and node.numbers[0] == 0
            is_fit = is_fit and op.args[1].type.numel == op.args[2].type.numel
            is_fit = is_fit and op.args[1].dtype == op.args[2].dtype and op.args[2].plain
        else:
            is_fit = is_elementwise(op.target) and all(x.shape in (shape, ()) for x in op.operands)
        roles: Roles = [Rows(x.shape, None) if x.shape else Whole.SHARED for x in op.types]
        slots = region.slots[region.makers[due[0]].value]
        if not is_fit or not shape or op.results[0].type.numel != len(slots):
            return False
        region.slots[node.value] = slots
        pairs = zip(node.operands, roles, strict=False)
        if not all(self._is_aligned(node, x, role) for x, role in pairs if x in self._due):
            return False
        region.roles[node.value] = roles
        self._add_sink(node)
        return True

    def _preparation(self, sink: Node) -> list[Node] | None:
        """The few nodes that must run before a later sink could, unless it has to wait."""
        region, waiting, found = self._region, [sink], dict[int, Node]()
        while waiting:
            for value in {*waiting.pop().operands} - self._ready:
                if (node := region.makers[value]).value not in found:
                    is_sink = node.value in region.roles and value not in region.wide
                    is_effect = node.op.can_fail or not self._updated.isdisjoint(node.results)
                    if is_sink or is_effect or len(found) > _MOST_HOISTED:
                        return None
                    found[node.value] = node
                    waiting.append(node)
        nodes = [x for x in self._nodes if x.value in found and x.value not in region.roles]
        reads_tiles = any(x in region.wide for node in nodes for x in node.operands)
        return None if reads_tiles else nodes

    def _keep(self, node: Node) -> None:
        self._editor.keep(Editor.rewired(node, self._editor.now(node.operands)))
        self._ready.update(node.results)

    def _add_loop(self) -> None:
        """Later sinks that need none of its results come along, as an accuracy beside a loss."""
        if not self._sinks:
            return
        for sink in list(self._later):
            if not sink.op.can_fail and (nodes := self._preparation(sink)) is not None:
                for node in nodes:
                    self._keep(node)
                self._later.remove(sink)
                self._add_sink(sink)
        Loop(self._editor, self._region, self._sinks, self._count)
        self._ready |= self._due
        self._sinks, self._due = [], set()
