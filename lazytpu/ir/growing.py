"""Primitives on a flat storage with room to spare. Lengths and strides are numbers to them."""

import functools

from lazytpu.ir.op import NumberRef, Op, OperandRef
from lazytpu.ir.types import Layout, TensorType

WINDOW, EXTEND = "window", "extend"


def _op(name: str, operands: tuple[TensorType, ...], result: TensorType, numbers: int) -> Op:
    args = (*map(OperandRef, range(len(operands))), *map(NumberRef, range(numbers)))
    return Op(name, name, operands, (Layout.contiguous(*result),), args)


@functools.lru_cache(maxsize=1024)
def window_op(flat: TensorType, view: TensorType) -> Op:
    """Reads a view. Its numbers are the view's offset and strides."""
    return _op(WINDOW, (flat,), view, 1 + len(view.shape))


@functools.lru_cache(maxsize=1024)
def extend_op(rows: TensorType, tails: TensorType, result: TensorType) -> Op:
    """Lengthens each of some packed rows with copies of its own element of `tails`.

    Its numbers are the rows' old and new lengths. The result starts with the new rows, packed.
    """
    return _op(EXTEND, (rows, tails), result, 2)
