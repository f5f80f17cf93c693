"""Rewrites the ops that are too large, or too changeable, to be shared between pieces."""

import itertools
from collections.abc import Container

import torch

from lazytpu.ir import Function, Layout, Node, Op, primitives
from lazytpu.ir.editing import Editor, can_splice
from lazytpu.pieces.history import Site, site_of
from lazytpu.pieces.policy import POLICY

_JOINS = (torch.ops.aten.cat.default, torch.ops.aten.stack.default)


class Expansion(Editor):
    """A step's function, with its large bodies spliced in, and with some joins made of writes."""

    def __init__(self, function: Function, variadic: Container[Site] = ()) -> None:
        """A `cat` or `stack` at a `variadic` site has a changing number of parts."""
        super().__init__(function)
        for node in self.nodes():
            if _is_large(node.op):
                self.splice(node)
            elif node.op.target in _JOINS and site_of(node) in variadic and _is_plain_join(node):
                self._write(node)
            else:
                self.keep(node)
        self._finish_if_changed()
        self._read_old_values()
        self._copy_shared_outputs()
        #: The function's nodes, without the inputs.
        self.ops = [node for node in self.function.nodes if node.op.target != primitives.INPUT]

    def _finish_if_changed(self) -> None:
        if self.moved:
            self.finish()
        self.made = []

    def _read_old_values(self) -> None:
        """A gated update may keep the old value, so the piece that makes it must have that."""
        types = self.function.types
        olds = {new: old for old, new in self.function.updates or () if old in types and old != new}
        for node in self.nodes() if olds else ():
            self.keep(node)
            for value in olds.keys() & node.results:
                (old,) = self.now([olds[value]])
                if old not in node.operands and types[olds[value]] == types[value]:
                    op = primitives.overwrite_op(Layout.contiguous(*types[value]))
                    self.moved[value] = self.add(node, op, [value, old]).value
        self._finish_if_changed()

    def _copy_shared_outputs(self) -> None:
        """No two storages share a buffer."""
        function = self.function
        outputs, taken = list(function.outputs), {*function.inputs}
        if len(taken.union(outputs)) < len(taken) + len(outputs):
            self.made = list(function.nodes)
            makers = {value: node for node in function.nodes for value in node.results}
            for position, value in enumerate(function.outputs):
                if value in taken:
                    type_ = function.types[value]
                    op = primitives.cast_op(type_, Layout.contiguous(*type_))
                    outputs[position] = self.add(makers[value], op, [value]).value
                taken.add(value)
            self.finish(outputs)

    def _write(self, node: Node) -> None:
        """Into a buffer whose size seldom changes, of which the result is then a view."""
        op, (shape, dtype) = node.op, node.op.results[0].type
        dim = (op.args[1] if len(op.args) > 1 else op.kwargs.get("dim", 0)) % len(shape)
        lengths = [x.shape[dim] if len(x.shape) == len(shape) else 1 for x in op.operands]
        room = max(256 * lengths[0], 1 << (shape[dim] - 1).bit_length())
        if op.results[0].type.nbytes // shape[dim] * room > POLICY.small_bytes:
            room = 1 << (shape[dim] - 1).bit_length()
        buffer = Layout.contiguous((*shape[:dim], room, *shape[dim + 1 :]), dtype)
        last = self.add(node, primitives.unset_op(buffer), ())
        count, offsets = len(lengths), [0, *itertools.accumulate(lengths)]
        is_even = len({*op.operands}) == 1 and count >= POLICY.parts_per_write
        step = POLICY.parts_per_write if is_even else 1
        for first in range(0, count, step):
            first = min(first, count - step)  # the last write is moved back to fit
            put = primitives.put_op(buffer, op.operands[first : first + step], dim)
            parts = node.operands[first : first + step]
            last = self.add(node, put, [last.value, *parts], [offsets[first]])
        view = primitives.view_op(buffer, Layout.get(shape, buffer.strides, dtype))
        self.moved[node.value] = self.add(node, view, [last.value], [0]).value


def _is_large(op: Op) -> bool:
    size = len(op.body.nodes) - len(op.body.inputs) if op.body else 0
    return size >= POLICY.least_expanded and can_splice(op)


def _is_plain_join(node: Node) -> bool:
    return node.op.body is None and all(x.numel for x in node.op.operands)
