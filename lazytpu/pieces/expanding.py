"""Rewrites the ops that are too large, or too changeable, to be shared between pieces."""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch

from lazytpu.ir import Function, Layout, Node, Op, primitives
from lazytpu.ir.op import PyNumber
from lazytpu.pieces.history import Site, site_of
from lazytpu.pieces.policy import POLICY

_JOINS = (torch.ops.aten.cat.default, torch.ops.aten.stack.default)


class Expansion:
    """A step's function, with its large bodies spliced in, and with some joins made of writes."""

    def __init__(self, function: Function, variadic: Container[Site] = ()) -> None:
        """A `cat` or `stack` at a `variadic` site has a changing number of parts."""
        #: For each new node, the step's node that it is a part of, and that has its numbers.
        self.origins: dict[int, Node] = {}
        self._next = 1 + max((x.value + len(x.op.results) for x in function.nodes), default=0)
        self._moved: dict[int, int] = {}
        self._effects = dict.fromkeys(function.effects)
        self._nodes: list[Node] = []
        self.function = function
        for node in self._each(function.nodes):
            if _is_large(node):
                self._nodes += self._spliced(node)
            elif node.op.target in _JOINS and site_of(node) in variadic and _is_plain_join(node):
                self._nodes += self._written(node)
            else:
                self._nodes.append(node)
        self._rebuild()
        self._read_old_values()
        self._copy_shared_outputs()
        self.nodes = [node for node in self.function.nodes if node.op.target != primitives.INPUT]

    def _each(self, nodes: Iterable[Node]) -> Iterator[Node]:
        """With the operands that have taken the place of their own by then."""
        for x in nodes:
            yield (
                Node(x.value, x.op, self._now(x.operands), x.numbers, x.source)
                if self._moved
                else x
            )

    def _rebuild(self, outputs: Sequence[int] | None = None) -> None:
        old = self.function
        if self._moved or outputs:
            updates: Any = old.updates and tuple(map(self._now, old.updates))
            outputs = outputs or self._now(old.outputs)
            self.function = Function.of(self._nodes, outputs, self._effects, (), updates)
        self._nodes, self._moved = [], {}

    def _read_old_values(self) -> None:
        """A gated update may keep the old value, so the piece that makes it must have that."""
        types = self.function.types
        olds = {new: old for old, new in self.function.updates or () if old in types and old != new}
        for node in self._each(self.function.nodes) if olds else ():
            self._nodes.append(node)
            for value in olds.keys() & node.results:
                (old,) = self._now([olds[value]])
                if old not in node.operands and types[olds[value]] == types[value]:
                    op = primitives.overwrite_op(Layout.contiguous(*types[value]))
                    self._nodes.append(self._new(node, op, [value, old]))
                    self._moved[value] = self._nodes[-1].value
        self._rebuild()

    def _copy_shared_outputs(self) -> None:
        """No two storages share a buffer."""
        function = self.function
        outputs, taken = list(function.outputs), {*function.inputs}
        if len(taken.union(outputs)) < len(taken) + len(outputs):
            self._nodes = list(function.nodes)
            makers = {value: node for node in function.nodes for value in node.results}
            for position, value in enumerate(function.outputs):
                if value in taken:
                    type_ = function.types[value]
                    op = primitives.cast_op(type_, Layout.contiguous(*type_))
                    self._nodes.append(self._new(makers[value], op, [value]))
                    outputs[position] = self._nodes[-1].value
                taken.add(value)
            self._rebuild(outputs)

    def _now(self, values: Sequence[int]) -> tuple[int, ...]:
        return (*map(self._moved.get, values, values),)

    def _new(
        self, origin: Node, op: Op, operands: Sequence[int], numbers: Sequence[PyNumber] = ()
    ) -> Node:
        node = Node(self._next, op, tuple(operands), numbers, origin.source)
        self._next += max(len(op.results), 1)
        self.origins[node.value] = self.origins.get(origin.value, origin)
        return node

    def _spliced(self, node: Node) -> Iterator[Node]:
        body = node.op.body
        assert body is not None
        values = dict(zip(body.inputs, node.operands, strict=True))
        self._effects.pop(node.value, None)
        for inner in body.nodes:
            if inner.value not in values:
                new = self._new(node, inner.op, [values[x] for x in inner.operands], inner.numbers)
                values.update(zip(inner.results, new.results, strict=True))
                if inner.value in body.effects:
                    self._effects[new.value] = None
                yield new
        self._moved.update(zip(node.results, map(values.__getitem__, body.outputs), strict=True))

    def _written(self, node: Node) -> Iterator[Node]:
        """Into a buffer whose size seldom changes, of which the result is then a view."""
        op, (shape, dtype) = node.op, node.op.results[0].type
        dim = (op.args[1] if len(op.args) > 1 else op.kwargs.get("dim", 0)) % len(shape)
        lengths = [x.shape[dim] if len(x.shape) == len(shape) else 1 for x in op.operands]
        room = max(256 * lengths[0], 1 << (shape[dim] - 1).bit_length())
        if op.results[0].type.nbytes // shape[dim] * room > POLICY.small_bytes:
            room = 1 << (shape[dim] - 1).bit_length()
        buffer = Layout.contiguous((*shape[:dim], room, *shape[dim + 1 :]), dtype)
        yield (last := self._new(node, primitives.unset_op(buffer), ()))
        count, offsets = len(lengths), [0, *itertools.accumulate(lengths)]
        is_even = len({*op.operands}) == 1 and count >= POLICY.parts_per_write
        step = POLICY.parts_per_write if is_even else 1
        for first in range(0, count, step):
            first = min(first, count - step)  # the last write is moved back to fit
            put = primitives.put_op(buffer, op.operands[first : first + step], dim)
            parts = node.operands[first : first + step]
            last = self._new(node, put, [last.value, *parts], [offsets[first]])
            yield last
        view = primitives.view_op(buffer, Layout.get(shape, buffer.strides, dtype))
        yield (last := self._new(node, view, [last.value], [0]))
        self._moved[node.value] = last.value


def _is_large(node: Node) -> bool:
    """Random ops without labels count their draws through the body, which must then stay whole."""
    body = node.op.body
    if body is None or len(body.nodes) - len(body.inputs) < POLICY.least_expanded:
        return False
    return not node.op.random or all(any(x.numbers[-2:]) for x in body.nodes if x.op.random)


def _is_plain_join(node: Node) -> bool:
    return node.op.body is None and all(x.numel for x in node.op.operands)
