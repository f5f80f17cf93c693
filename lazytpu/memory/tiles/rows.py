"""Which ops treat each row of a wide value by itself, and what their other operands are to it.

A value's *axis* is the dimension along which it is wide. All its other dimensions number its rows.
"""

import dataclasses
import enum
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from lazytpu.ir import Layout, Node, Op, ResultRef, primitives
from lazytpu.ir.types import Shape, strides_in_order
from lazytpu.memory.liveness import is_elementwise

aten = torch.ops.aten
NLL_LOSSES = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
NO_REDUCTION, MEAN, SUM = range(3)

_NLL_GRADIENTS = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
_FILLS = (aten.zeros.default, aten.ones.default, aten.full.default, primitives.UNSET)
_ALONG_A_DIM = {
    *(aten._softmax, aten._log_softmax, aten._softmax_backward_data),
    *(aten._log_softmax_backward_data, aten.gather, aten.scatter, aten.scatter_add),
    *(aten.sum, aten.mean, aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin),
    *(aten.any, aten.all, aten.var, aten.linalg_vector_norm, aten.cumsum, aten.topk, aten.sort),
}
JOINS = (
    *(primitives.WRITE, aten.slice_backward.default, aten.select_backward.default),
    *(aten.cat.default, aten.stack.default),
)


class Whole(enum.Enum):
    SHARED = enum.auto()
    """An operand that every tile needs all of."""
    SUMMED = enum.auto()
    """A result that is the sum of the tiles'."""
    COUNTED = enum.auto()
    """An index that must be an `arange` along its dimension. Each tile has its own."""


@dataclasses.dataclass
class Rows:
    """An operand or result, as the node's own rows see it."""

    shape: Shape
    axis: int | None
    """`None` if a row is one element."""
    index: np.ndarray = None  # type: ignore[assignment]
    """For each of the node's rows, its row, or -1. By default they are the same."""
    column: int = 0
    """For a view or a join, where the columns of the part begin in the whole."""

    def __post_init__(self) -> None:
        if self.index is None:
            self.index = np.arange(self.count)

    @property
    def grid(self) -> Shape:
        return tuple(size for dim, size in enumerate(self.shape) if dim != self.axis)

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    @property
    def width(self) -> int:
        return 1 if self.axis is None else self.shape[self.axis]

    def layout(self, dtype: torch.dtype, height: int | None = None) -> Layout:
        """In which it lies as a matrix of its rows does. With `height`, that of a tile."""
        dims = [dim for dim in range(len(self.shape)) if dim != self.axis]
        shape = list(self.shape)
        for dim in dims if height else ():
            shape[dim] = height if dim == dims[-1] else 1  # type: ignore[assignment]
        order = dims if self.axis is None else [*dims, self.axis]
        return Layout.get(shape, strides_in_order(shape, order), dtype)


Roles = list[Rows | Whole]
"""Those of a node's operands, and then of its results."""


def argument(op: Op, name: str) -> Any:
    names = [x.name for x in op.target._schema.arguments]
    given = dict(zip(names, op.args, strict=False)) | op.kwargs
    return given.get(name)


def dims_of(op: Op) -> set[int]:
    """Those of its first operand that it works along."""
    dims, rank = argument(op, "dim"), len(op.operands[0].shape)
    return {dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}


def roles_in(node: Node, member: int, axis: int) -> Roles | None:
    """Given the axis of one operand or result. `None` if the node mixes rows."""
    op = node.op
    shapes = [x.shape for x in op.types]
    known = Rows(shapes[member], axis)
    if op.body or op.random or op.writes or not known.grid or not all(map(math.prod, shapes)):
        return None
    if op.target == primitives.VIEW:
        return _of_view(node, member, axis)
    if op.target in JOINS:
        return _of_join(node, member, axis)
    if is_elementwise(op.target) or op.target in _FILLS:
        return _of_elementwise(shapes, known)
    if op.target in (aten.index.Tensor, aten.index_put.default):
        return _of_indexing(op, known)
    axes = _axes(op, member, axis)
    if axes is None or axes[member] != axis:
        return None
    roles = [x if isinstance(x, Whole) else Rows(s, x) for s, x in zip(shapes, axes, strict=True)]
    return roles if all(x.grid == known.grid for x in roles if isinstance(x, Rows)) else None


def _of_elementwise(shapes: list[Shape], known: Rows) -> Roles | None:
    if known.shape != shapes[-1]:
        return None
    roles: Roles = []
    for shape in shapes:
        own = Rows((1,) * (len(known.shape) - len(shape)) + shape, known.axis)
        own.index = np.broadcast_to(own.index.reshape(own.grid), known.grid).ravel()
        roles.append(Whole.SHARED if own.count == 1 < known.count or not shape else own)
    return roles


def _of_indexing(op: Op, known: Rows) -> Roles | None:
    """For `x[arange(n), labels]` and its gradient, with any number of leading dimensions."""
    grid, rank = known.grid, len(known.shape)
    shapes = [x.shape for x in op.types]
    is_plain = len(op.args[1]) == rank and all(x.dtype == torch.int64 for x in op.operands[1:rank])
    if not is_plain or None in op.args[1] or (known.shape, known.axis) != (shapes[0], rank - 1):
        return None
    for dim, shape in enumerate(shapes[1:rank]):
        if shape[dim - len(grid) :] != (grid[dim], *[1] * (len(grid) - dim - 1)):
            return None
    rest = {(): Whole.SHARED, grid: Rows(grid, None), known.shape: known}
    if grid[-1] == 1 or shapes[rank] != grid or not all(x in rest for x in shapes[rank:]):
        return None
    return [known, *[Whole.COUNTED] * len(grid), *map(rest.__getitem__, shapes[rank:])]  # type: ignore[list-item]


def _axes(op: Op, member: int, axis: int) -> list[Any] | None:
    target, count, shared, summed = op.target, len(op.operands), Whole.SHARED, Whole.SUMMED
    ranks = [len(x.shape) for x in op.types]
    if target is aten.linear.default:
        return [ranks[0] - 1, *[shared] * (count - 1), ranks[-1] - 1] if ranks[1] == 2 else None
    if target is aten.linear_backward.default:
        pairs = zip(op.returns, [ranks[0] - 1, summed, summed], strict=True)
        wanted = [axis for result, axis in pairs if isinstance(result, ResultRef)]
        return [ranks[0] - 1, ranks[1] - 1, shared, *wanted] if ranks[2] == 2 else None
    if target is aten.addmm.default:
        return [shared, 1, shared, 1] if ranks[0] < 2 else None
    if target is aten.mm.default or (target is aten.bmm.default and op.results[0].shape[0] == 1):
        i, j = ranks[0] - 2, ranks[0] - 1  # `einsum` makes a batch of one
        ways: list[list[Any]] = [[j, shared, j], [shared, i, i], [i, j, summed]]
        return next((way for way in ways if way[member] == axis), None)
    if target in NLL_LOSSES:
        losses = None if argument(op, "reduction") == NO_REDUCTION else summed
        return [1, None, *[shared] * (count - 2), losses, summed]
    if target in _NLL_GRADIENTS:
        grad = None if argument(op, "reduction") == NO_REDUCTION else shared
        return [grad, 1, None, *[shared] * (count - 3), 1]
    if getattr(target, "overloadpacket", None) not in _ALONG_A_DIM:
        return None
    if dims_of(op) == {axis}:
        return [axis if rank == ranks[0] else None for rank in ranks]
    if target.overloadpacket is aten.sum and dims_of(op) == {*range(ranks[0])} - {axis}:
        return [axis, summed]
    return None


class _Part(NamedTuple):
    layout: Layout
    offset: int


def _of_view(node: Node, member: int, axis: int) -> Roles | None:
    whole, layout = node.op.args[1:3]
    whole_axis = axis if member == 0 else _axis_with_stride(whole, layout.strides[axis])
    part = _locate(whole, whole_axis, _Part(layout, int(node.numbers[0])))  # type: ignore[arg-type]
    if part is None:
        return None
    base = Rows(whole.shape, whole_axis, part.index, part.column)
    return [base, Rows(part.shape, part.axis)]


def _of_join(node: Node, member: int, axis: int) -> Roles | None:
    whole, parts = _parts(node)
    if member < len(parts):
        axis = _axis_with_stride(whole, parts[member].layout.strides[axis])  # type: ignore[assignment]
    result, roles = Rows(whole.shape, axis), Roles()
    for part in parts:
        if (rows := _locate(whole, axis, part)) is None:
            return None
        index = np.full(result.count, -1)
        index[rows.index] = np.arange(rows.count)
        roles.append(dataclasses.replace(rows, index=index))
    return [*roles, result]


def _parts(node: Node) -> tuple[Layout, list[_Part]]:
    """A layout for the result, and where each operand lies in that."""
    op, numbers = node.op, list(map(int, node.numbers))  # type: ignore[arg-type]
    if op.target == primitives.WRITE:
        return op.args[2], [_Part(op.args[2], 0), _Part(op.args[3], numbers[0])]
    whole = Layout.contiguous(*op.results[0].type)
    dim = (argument(op, "dim") or 0) % len(whole.shape)
    size, strides, start = whole.shape[dim], list(whole.strides), 0
    if op.target is aten.select_backward.default:
        start = numbers[0] % size
    if op.target is aten.slice_backward.default:
        start = slice(*numbers).indices(size)[0]
        strides[dim] *= argument(op, "step")
    parts = []
    for shape, dtype in op.operands:
        has_dim = len(shape) == len(whole.shape)
        own = strides if has_dim else strides[:dim] + strides[dim + 1 :]
        parts.append(_Part(Layout.get(shape, own, dtype), start * whole.strides[dim]))
        start += shape[dim] if has_dim else 1
    return whole, parts


def _axis_with_stride(layout: Layout, stride: int) -> int | None:
    pairs = enumerate(zip(layout.shape, layout.strides, strict=True))
    return next((dim for dim, (size, own) in pairs if size > 1 and own == stride), None)


def _locate(whole: Layout, axis: int | None, part: _Part) -> Rows | None:
    """The part, with the whole's row for each of its own, if each lies within one."""
    layout = part.layout
    if axis is None or layout.dtype != whole.dtype or layout.expanded or layout.conj or layout.neg:
        return None
    rows = Rows(layout.shape, _axis_with_stride(layout, whole.strides[axis]))
    addresses = np.array([part.offset])
    for dim, (size, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
        if dim != rows.axis:
            addresses = np.add.outer(addresses, np.arange(size) * stride).ravel()
    pairs = zip(whole.shape, whole.strides, strict=True)
    coordinates = [addresses // max(stride, 1) % size for size, stride in pairs]
    columns, grid = coordinates.pop(axis), Rows(whole.shape, axis).grid
    if not grid or np.ptp(columns) or columns[0] + rows.width > whole.shape[axis]:
        return None
    index = np.ravel_multi_index(coordinates, grid)
    if len(np.unique(index)) < len(index):
        return None
    return Rows(rows.shape, rows.axis, index, int(columns[0]))
