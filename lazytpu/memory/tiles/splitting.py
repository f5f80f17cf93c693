"""Splits the ops on wide values that mix rows into one that does not, and a narrow one."""

import dataclasses
from collections.abc import Callable
from typing import Any

from lazytpu.ir import Layout, Node, Op, OperandRef, TensorType, dtypes, primitives
from lazytpu.ir.editing import Editor, can_splice
from lazytpu.memory.tiles.rows import MEAN, NLL_LOSSES, SUM, argument, aten, dims_of

#: For a reduction over several dimensions, the one that goes along the first of them.
_FIRST_HALVES = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), aten.sum.dim_IntList),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), aten.mean.dim),
    **dict.fromkeys((aten.max.default, aten.amax.default), aten.amax.default),
    **dict.fromkeys((aten.min.default, aten.amin.default), aten.amin.default),
}


def aten_op(target: Any, operands: list[TensorType], result: TensorType, *args: Any) -> Op:
    refs = tuple(map(OperandRef, range(len(operands))))
    return Op(str(target), target, (*operands,), (Layout.contiguous(*result),), refs + args)


def split(editor: Editor, width: int, least_elements: int) -> None:
    """For the values that have this many elements, and a dimension of this width."""

    def is_wide(type_: TensorType) -> bool:
        return width in type_.shape and type_.numel >= least_elements

    def has_body(op: Op) -> bool:
        return can_splice(op) and any(map(is_wide, op.types))

    while any(has_body(node.op) for node in editor.function.nodes):
        for node in editor.nodes():
            editor.splice(node) if has_body(node.op) else editor.keep(node)
        editor.finish()
    for node in editor.nodes():
        if not _split(editor, node, width, is_wide):
            editor.keep(node)
    editor.finish()


def _split(editor: Editor, node: Node, width: int, is_wide: Callable[[TensorType], bool]) -> bool:
    op = node.op
    if op.target == primitives.VIEW and op.results[0].expanded and is_wide(op.results[0].type):
        _split_expansion(editor, node)
    elif not (op.operands and is_wide(op.operands[0])):
        return False
    elif op.target in NLL_LOSSES and argument(op, "reduction") == MEAN:
        _split_mean_loss(editor, node)
    elif op.target in _FIRST_HALVES and op.operands[0].dtype.is_floating_point:
        along = [dim for dim in sorted(dims_of(op)) if op.operands[0].shape[dim] == width]
        if not along or len(dims_of(op)) == 1:
            return False
        _split_reduction(editor, node, along[-1])
    else:
        return False
    return True


def _split_expansion(editor: Editor, node: Node) -> None:
    base, view = node.op.args[1:3]
    shape = [size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True)]
    narrow = Layout.get(shape, view.strides, view.dtype, view.conj, view.neg)
    read = editor.add(
        node, primitives.view_op(base, narrow), node.operands, editor.numbers_of(node)
    )
    spread = primitives.cast_op(narrow.type, Layout.contiguous(*view.type))
    editor.moved[node.value] = editor.add(node, spread, [read.value]).value


def _split_mean_loss(editor: Editor, node: Node) -> None:
    op, result = node.op, node.op.results[0]
    wide = Layout.contiguous((), dtypes.widened(result.dtype))
    summing = dataclasses.replace(op, args=(*op.args[:3], SUM, *op.args[4:]), results=(wide, wide))
    editor.effects.pop(node.value, None)
    total, weight = editor.add(node, summing, node.operands, editor.numbers_of(node)).results
    mean = editor.add(node, aten_op(aten.div.Tensor, [wide.type] * 2, wide.type), [total, weight])
    for old, new in zip(node.results, (mean.value, weight), strict=True):
        editor.moved[old] = editor.add(node, primitives.cast_op(wide.type, result), [new]).value


def _split_reduction(editor: Editor, node: Node, axis: int) -> None:
    op, (shape, dtype) = node.op, node.op.operands[0]
    kept = TensorType((*shape[:axis], 1, *shape[axis + 1 :]), dtypes.widened(dtype))
    first = aten_op(_FIRST_HALVES[op.target], [op.operands[0]], kept, [axis], True)
    rows = editor.add(node, first, node.operands).value
    editor.moved[node.value] = editor.add(
        node, dataclasses.replace(op, operands=(kept,)), [rows]
    ).value
