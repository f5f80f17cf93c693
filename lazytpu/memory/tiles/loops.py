"""Builds one loop over tiles. Its body computes anew each wide value that its results need."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lazytpu.ir import (
    Function,
    Layout,
    Node,
    NumberRef,
    Op,
    OperandRef,
    ResultRef,
    TensorType,
    bodies,
    dtypes,
    primitives,
)
from lazytpu.ir.editing import Editor
from lazytpu.memory.tiles.regions import Region
from lazytpu.memory.tiles.rows import JOINS, NLL_LOSSES, Rows, Whole, argument, aten
from lazytpu.memory.tiles.splitting import aten_op


class Loop:
    """In its body every tile is a matrix, and is reshaped for the op that reads it."""

    def __init__(self, editor: Editor, region: Region, sinks: Sequence[Node], count: int) -> None:
        """Adds it to the editor, in place of the sinks. They have the results that leave it."""
        self._editor, self._region = editor, region
        self._origin = next((node for node in sinks if node.op.can_fail), sinks[0])
        self._slots = np.unique(np.concatenate([region.slots[node.value] for node in sinks]))
        self._count = min(count, len(self._slots))
        self._height = -(-len(self._slots) // self._count)
        self._inside = {x for node in sinks for x in node.results}.union(region.wide)
        self._nodes: list[Node] = []
        self._types = dict(editor.function.types)
        #: The body's inputs, each with the value outside, by what tells them apart.
        self._sliced: dict[Any, tuple[int, int]] = {}
        self._shared: dict[int, int] = {}
        self._tiles: dict[int, int] = {}
        summed, rows = [], []
        for node in sinks:
            self._emit(node)
            for value, role in zip(node.results, self._result_roles(node), strict=True):
                if role is Whole.SUMMED:
                    summed.append((node, value))
                elif value not in region.wide or value in region.escaping:
                    rows.append((node, value))
        results = self._add_loop([self._tiles[x] for _, x in summed + rows], len(summed))
        for (node, value), result in zip(summed + rows, results, strict=True):
            editor.moved[value] = self._restored(node, value, result)

    def _result_roles(self, node: Node) -> Sequence[Any]:
        return self._region.roles[node.value][len(node.operands) :]

    def _add_loop(self, outputs: list[int], summed: int) -> range:
        pairs = [*self._sliced.values(), *((own, x) for x, own in self._shared.items())]
        inputs, operands = zip(*pairs, strict=True)
        checks = [node.value for node in self._nodes if node.op.can_fail]
        nodes = [Node.input(x, self._types[x]) for x in inputs] + self._nodes
        scratch = Function.of(nodes, outputs, checks, inputs)
        body, numbers = scratch.renumbered().with_numbers_passed()
        types = [self._types[x] for x in outputs]
        types[summed:] = [
            TensorType((len(self._slots), x.shape[1]), x.dtype) for x in types[summed:]
        ]
        loop = bodies.Tiles(body, len(self._sliced), summed, self._count)
        refs = [*map(OperandRef, range(len(operands)))], [*map(NumberRef, range(len(numbers)))]
        op = Op(
            bodies.TILES,
            bodies.TILES,
            tuple(self._types[x] for x in operands),
            tuple(Layout.contiguous(*type_) for type_ in types),
            (*refs, loop),
            returns=[*map(ResultRef, range(len(types)))],
            can_fail=bool(checks),
        )
        return self._outer(op, operands, numbers).results

    def _restored(self, node: Node, value: int, result: int) -> int:
        """The loop's result in the type, and in the order of rows, that the node gave it."""
        role, type_ = self._result_roles(node)[value - node.value], self._types[value]
        if role is Whole.SUMMED:
            cast = primitives.cast_op(self._types[result], Layout.contiguous(*type_))
            return self._outer(cast, [result]).value
        result = self._taken(result, np.searchsorted(self._slots, self._region.slots[node.value]))
        view = primitives.view_op(Layout.contiguous(*self._types[result]), role.layout(type_.dtype))
        return self._outer(view, [result], [0]).value

    # Outside the loop

    def _outer(self, op: Op, operands: Sequence[int], numbers: Sequence[Any] = ()) -> Node:
        node = self._editor.add(self._origin, op, operands, numbers)
        self._types.update(zip(node.results, (x.type for x in op.results), strict=True))
        return node

    def _table(self, array: np.ndarray) -> int:
        return self._outer(_constant(array), ()).value

    def _taken(self, matrix: int, index: np.ndarray) -> int:
        if np.array_equal(index, np.arange(self._types[matrix].shape[0])):
            return matrix
        table = self._table(index.clip(0).astype(np.int32))
        op = primitives.take_op(self._types[matrix], self._types[table])
        return self._outer(op, [matrix, table]).value

    def _index(self, node: Node, role: Rows) -> np.ndarray:
        """For each of the loop's slots, the operand's row, or -1."""
        rows = np.full(self._region.slot_count, -1)
        rows[self._region.slots[node.value]] = role.index
        return rows[self._slots]

    # The body's inputs

    def _input(self, type_: TensorType) -> int:
        value = self._editor.new(self._origin, primitives.input_op(Layout.contiguous(*type_)), ())
        self._types[value.value] = type_
        return value.value

    def _slice(self, key: Any, matrix: int) -> int:
        shape, dtype = self._types[matrix]
        self._sliced[key] = self._input(TensorType((self._height, shape[1]), dtype)), matrix
        return self._sliced[key][0]

    def _mask(self, node: Node, role: Rows) -> int:
        """Which rows of a tile the operand has."""
        has = self._index(node, role)[:, None] >= 0
        if (key := has.tobytes()) in self._sliced:
            return self._sliced[key][0]
        return self._slice(key, self._table(has))

    def _operand(self, node: Node, value: int, role: Rows | Whole) -> int:
        if role is Whole.COUNTED:  # a tile's rows all lie along its last leading dimension
            count = self._height if self._types[value].shape[-1] > 1 else 1
            return self._inner(node, _constant(np.arange(count)), ()).value
        if value in self._inside:
            if value not in self._tiles:
                self._emit(self._region.makers[value])
            return self._tiles[value]
        type_, (outer,) = self._types[value], self._editor.now([value])
        self._types[outer] = type_
        if not isinstance(role, Rows):
            if outer not in self._shared:
                self._shared[outer] = self._input(type_)
            return self._shared[outer]
        index = self._index(node, role)
        if (key := (outer, role.shape, role.axis, index.tobytes())) in self._sliced:
            return self._sliced[key][0]
        if role.shape != type_.shape:
            aligned = primitives.cast_op(type_, Layout.contiguous(role.shape, type_.dtype))
            outer = self._outer(aligned, [outer]).value
        flat = Layout.contiguous((role.count, role.width), type_.dtype)
        matrix = self._outer(primitives.view_op(role.layout(type_.dtype), flat), [outer], [0]).value
        return self._slice(key, self._taken(matrix, index))

    # The body

    def _inner(
        self, origin: Node, op: Op, operands: Sequence[int], numbers: Sequence[Any] = ()
    ) -> Node:
        self._nodes.append(node := self._editor.new(origin, op, operands, numbers))
        self._types.update(zip(node.results, (x.type for x in op.results), strict=True))
        return node

    def _matrix(self, width: int, dtype: torch.dtype, pitch: int | None = None) -> Layout:
        return Layout.get((self._height, width), (pitch or width, 1), dtype)

    def _emit(self, node: Node) -> None:
        if node.value in self._tiles:
            return
        roles: list[Any] = self._region.roles[node.value]
        tiles = [self._operand(node, *pair) for pair in zip(node.operands, roles, strict=False)]
        if node.op.target == primitives.VIEW:
            (base, part), dtype = roles, node.op.results[0].dtype
            layouts = self._matrix(base.width, dtype), self._matrix(part.width, dtype, base.width)
            view = self._inner(node, primitives.view_op(*layouts), tiles, [base.column])
            self._tiles[node.value] = view.value
        elif node.op.target in JOINS:
            self._tiles[node.value] = self._joined(node, tiles, roles)
        else:
            self._tiles.update(zip(node.results, self._applied(node, tiles, roles), strict=True))

    def _joined(self, node: Node, tiles: list[int], roles: list[Rows]) -> int:
        width, dtype = roles[-1].width, node.op.results[0].dtype
        whole = self._matrix(width, dtype)
        joined = self._inner(node, primitives.unset_op(whole), ()).value
        for tile, role in zip(tiles, roles, strict=False):
            if role.width < width:
                write = primitives.write_op(whole, self._matrix(role.width, dtype, width))
                tile = self._inner(node, write, [joined, tile], [role.column]).value
            joined = self._where(node, role, tile, joined) if role.index.min() < 0 else tile
        return joined

    def _where(self, node: Node, role: Rows, tile: int, otherwise: int) -> int:
        operands = [self._mask(node, role), tile, otherwise]
        op = aten_op(aten.where.self, [self._types[x] for x in operands], self._types[tile])
        return self._inner(node, op, operands).value

    def _applied(self, node: Node, tiles: list[int], roles: list[Any]) -> list[int]:
        op, height, count = node.op, self._height, len(tiles)
        if Whole.SUMMED in roles:
            self._neutralize(node, tiles, roles)
        for i, role in enumerate(roles[:count]):
            if isinstance(role, Rows):
                dtype = op.operands[i].dtype
                view = primitives.view_op(
                    self._matrix(role.width, dtype), role.layout(dtype, height)
                )
                tiles[i] = self._inner(node, view, [tiles[i]], [0]).value
        results = [
            role.layout(x.dtype, height)
            if isinstance(role, Rows)
            else Layout.contiguous(x.shape, dtypes.widened(x.dtype))
            for x, role in zip(op.results, roles[count:], strict=True)
        ]
        operands = tuple(self._types[x] for x in tiles)
        args = op.args if operands or not op.args else (list(results[0].shape), *op.args[1:])
        resized = dataclasses.replace(op, operands=operands, results=(*results,), args=args)
        made = list(self._inner(node, resized, tiles, self._editor.numbers_of(node)).results)
        for i, (layout, role) in enumerate(zip(results, roles[count:], strict=True)):
            if isinstance(role, Rows):
                view = primitives.view_op(layout, self._matrix(role.width, layout.dtype))
                made[i] = self._inner(node, view, [made[i]], [0]).value
        return made

    def _neutralize(self, node: Node, tiles: list[int], roles: list[Any]) -> None:
        """A tile may have rows that the node has not. They must add nothing to its sums."""
        if node.op.target in NLL_LOSSES:
            fills = {1: _constant(np.array(argument(node.op, "ignore_index")))}
        else:
            zeros = (primitives.unset_op(Layout.contiguous((), x.dtype)) for x in node.op.operands)
            fills = {i: zero for i, zero in enumerate(zeros) if isinstance(roles[i], Rows)}
        for i, fill in fills.items():
            tiles[i] = self._where(node, roles[i], tiles[i], self._inner(node, fill, ()).value)


def _constant(array: np.ndarray) -> Op:
    values = torch.from_numpy(array)
    return primitives.constant_op(values, Layout.contiguous(values.shape, values.dtype))
