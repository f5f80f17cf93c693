"""Finds all the wide values that follow from a product, forward and backward, and lines them up.

Rows of different values that meet in some op get one *slot*. A tile is a set of slots, so a view
that shifts or selects rows, as `logits[:, :-1]` does, moves nothing within a tile.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from lazytpu.ir import Function, Node, primitives
from lazytpu.lowering.private_ops import ramp
from lazytpu.memory.tiles.rows import JOINS, Roles, Rows, Whole, aten, roles_in

#: For each product that may be wide, the operand that has the contracted dimension last.
_PRODUCTS = {aten.linear.default: 0, aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1}


class NotRowWiseError(Exception):
    """The wide values cannot be computed by tiles."""


def is_wide_product(node: Node) -> bool:
    if node.op.target not in _PRODUCTS or len(shape := node.op.results[0].shape) < 2:
        return False
    is_batched = node.op.target is aten.bmm.default and shape[0] > 1
    return not is_batched and shape[-1] >= 2 * _depth(node)


def _depth(product: Node) -> int:
    return product.op.operands[_PRODUCTS[product.op.target]].shape[-1]


def members(node: Node) -> tuple[int, ...]:
    return (*node.operands, *node.results)


class Region:
    def __init__(self, function: Function, product: Node, needed: set[int]) -> None:
        """`needed` has the outputs that must be computed."""
        shape = product.op.results[0].shape
        self.product, self._least_width = product, max(_depth(product) + 1, shape[-1] // 4)
        self.makers = {value: node for node in function.nodes for value in node.results}
        readers = defaultdict(list)
        for node in function.nodes:
            for value in dict.fromkeys(node.operands):
                readers[value].append(node)
        #: The axis of each wide value.
        self.wide: dict[int, int] = {}
        #: The wide values that some node needs whole.
        self.escaping: set[int] = set()
        #: For each node that works on tiles: the roles in it, and the slot of each of its rows.
        self.roles: dict[int, Roles] = {}
        self.slots: dict[int, np.ndarray] = {}
        self.nodes: list[Node] = []
        #: The nodes whose numbers, such as offsets, say which rows meet.
        self.assumed: list[Node] = []
        waiting = [(product.value, len(shape) - 1)]
        while waiting:
            value, axis = waiting.pop()
            if value not in self.wide and self._joins(self.makers[value], value, axis, waiting):
                self.wide[value] = axis
                if not all([self._joins(x, value, axis, waiting) for x in readers[value]]):
                    self.escaping.add(value)
        self.escaping |= self.wide.keys() & needed
        is_small = (4 * function.types[x].numel <= math.prod(shape) for x in self.escaping)
        if product.value not in self.wide or not all(is_small):
            raise NotRowWiseError
        self._line_up()

    def _counts_up(self, value: int) -> bool:
        node = self.makers[value]
        self.assumed.append(node)
        if node.op.target != primitives.VIEW:
            return node.op.target == ramp and tuple(node.numbers) == (0, 1)
        whole, part = node.op.args[1:3]
        is_same = whole.row_major and part.row_major and part.plain and whole.dtype == part.dtype
        return is_same and node.numbers[0] == 0 and self._counts_up(node.operands[0])

    def _joins(self, node: Node, value: int, axis: int, waiting: list[tuple[int, int]]) -> bool:
        if node.value not in self.roles:
            if (roles := roles_in(node, members(node).index(value), axis)) is None:
                return False
            pairs = zip(node.operands, roles, strict=False)
            if not all(self._counts_up(x) for x, role in pairs if role is Whole.COUNTED):
                return False
            self.roles[node.value] = roles
            self.nodes.append(node)
            self.assumed += [node] * (node.op.target in (primitives.VIEW, *JOINS))
            for other, role in zip(members(node), roles, strict=True):
                if isinstance(role, Rows) and role.width >= self._least_width:
                    waiting.append((other, role.axis))  # type: ignore[arg-type]
        return True

    def _links(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """The slots of a node and of a wide value of its, each with the rows that they share."""
        for node in self.nodes:
            for value, role in zip(members(node), self.roles[node.value], strict=True):
                if value not in self.wide:
                    continue
                maker = self.makers[value]
                shape = maker.op.results[value - maker.value].shape
                if not isinstance(role, Rows) or (role.shape, role.axis) != (
                    shape,
                    self.wide[value],
                ):
                    raise NotRowWiseError
                (own,) = np.nonzero(role.index >= 0)
                yield self.slots[node.value], own, self.slots[maker.value], role.index[own]

    def _line_up(self) -> None:
        for node in self.nodes:
            rows = next(x for x in self.roles[node.value] if isinstance(x, Rows))
            self.slots[node.value] = np.full(len(rows.index), -1)
        links, self.slot_count = list(self._links()), 0
        for slots in self.slots.values():  # the product's come first, and so stay in order
            (free,) = np.nonzero(slots < 0)
            slots[free] = self.slot_count + np.arange(len(free))
            self.slot_count += len(free)
            while len(free) and any([_spread(*link) for link in links]):
                pass
        for slots in self.slots.values():
            if len(np.unique(slots)) < len(slots):
                raise NotRowWiseError
        if any((a[i] != b[j]).any() for a, i, b, j in links):
            raise NotRowWiseError


def _spread(a: np.ndarray, in_a: np.ndarray, b: np.ndarray, in_b: np.ndarray) -> bool:
    """Gives rows that have no slot that of their partner, and says whether there were any."""
    first, second = a[in_a], b[in_b]
    to_a, to_b = (first < 0) & (second >= 0), (second < 0) & (first >= 0)
    a[in_a[to_a]], b[in_b[to_b]] = second[to_a], first[to_b]
    return bool(to_a.any() or to_b.any())
