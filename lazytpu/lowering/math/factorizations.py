"""Cholesky, LU and QR as loops of plain ops, with LAPACK's conventions.

The matrices here have one batch dimension, at least one element, and a 32-bit or wider dtype.
"""

import torch

from lazytpu import hlo
from lazytpu.hlo import linalg
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir.sizes import lift
from lazytpu.lowering.math import lines

#: Up to this order a plain loop is as fast as XLA's blocked algorithms, and more exact.
_SMALL = 64
_PANEL = 128


def adjoint(a: Value) -> Value:
    return hlo.conj(hlo.matrix_transpose(a))


def _rows(a: Value) -> Value:
    return a.builder.iota((1, a.shape[-2], 1), 1)


def _columns(a: Value) -> Value:
    return a.builder.iota((1, 1, a.shape[-1]), 2)


def _row(a: Value, k: Operand) -> Value:
    return hlo.slice_along(a, 1, k)


def _column(a: Value, k: Operand) -> Value:
    return hlo.slice_along(a, 2, k)


def identity(like: Value) -> Value:
    return like.builder.full(like.shape, _rows(like) == _columns(like), like.dtype)


def lower_part(a: Value, diagonal: int = 0) -> Value:
    return hlo.where(_columns(a) - _rows(a) <= diagonal, a, 0)


def upper_part(a: Value) -> Value:
    return hlo.where(_columns(a) >= _rows(a), a, 0)


def diagonal(a: Value) -> Value:
    sums = hlo.sum(hlo.where(_rows(a) == _columns(a), a, 0), [2])
    return hlo.narrow(sums, 1, 0, lift(min, a.shape[1], a.shape[2]))


def first_set(flags: Value) -> Value:
    """LAPACK's `info`: for each row of flags, the first one set, counted from 1, or else 0."""
    size = flags.shape[1]
    first = hlo.amin(hlo.where(flags, lines.positions(flags, 1), size), [1])
    return hlo.where(first == size, 0, first + 1)


def solve_triangular(a: Value, rhs: Value, lower: bool, unit: bool = False) -> Value:
    size = a.shape[-1]
    if size > _SMALL:
        return linalg.triangular_solve(a, rhs, lower, unit)

    def substitute(i: Value, x: Value) -> list[Value]:
        k = i if lower else size - 1 - i
        column, rows = _column(a, k), _rows(a)
        solved = _row(x, k) if unit else _row(x, k) / _row(column, k)
        unsolved = rows > k if lower else rows < k
        return [hlo.where(rows == k, solved, hlo.where(unsolved, x - column * solved, x))]

    return hlo.for_loop(size, substitute, [rhs])[0]


def _cholesky_by_columns(a: Value, wanted: Value) -> tuple[Value, Value]:
    b, size = a.builder, a.shape[-1]

    def eliminate(k: Value, a: Value, info: Value) -> list[Value]:
        column = _column(a, k)
        pivot = hlo.real(_row(column, k))
        info = hlo.where((info == 0) & ~(pivot > 0), k + 1, info)
        root = hlo.sqrt(pivot).to(a.dtype)
        below = hlo.where(_rows(a) > k, column / root, 0)
        rest = hlo.where(_columns(a) > k, a - below * adjoint(below), a)
        done = hlo.where(_columns(a) == k, hlo.where(_rows(a) == k, root, below), rest)
        return [k + 1, hlo.where(info == 0, done, a), info]

    start = [b.constant(0, torch.int32), a, b.full((a.shape[0], 1, 1), 0, torch.int32)]
    _, factor, info = hlo.while_loop(lambda k, *_: (k < size) & wanted, eliminate, start)
    return lower_part(factor), lines.flat(info)


def cholesky(a: Value) -> tuple[Value, Value]:
    """The lower factor, from the lower triangle, and the order of the first minor that fails."""
    if a.shape[-1] <= _SMALL:
        return _cholesky_by_columns(a, a.builder.constant(True, torch.bool))
    factor = lower_part(linalg.cholesky(a))
    # XLA does not say where it failed. The slow loop does, and runs only then.
    failed = hlo.any(~(hlo.real(diagonal(factor)) > 0), [0, 1])
    slow, info = _cholesky_by_columns(a, failed)
    return hlo.where(failed, slow, factor), info


def _swap_rows(a: Value, k: Value, other: Value) -> Value:
    """`other` has a row for each matrix, in shape (batch, 1, 1)."""
    picked = hlo.gather_along(a, a.builder.broadcast(other, (a.shape[0], 1, a.shape[2])), 1)
    return hlo.where(_rows(a) == k, picked, hlo.where(_rows(a) == other, _row(a, k), a))


def _in_order(like: Value, rows: int) -> Value:
    return like.builder.iota((like.shape[0], rows, 1), 1)


def permute_rows(a: Value, order: Value) -> Value:
    """Row `i` of each result is row `order[i]`, for an order of shape (batch, rows, 1)."""
    batch = a.builder.iota((a.shape[0], 1), 0)
    return hlo.gather(a, [batch, hlo.reshape(order, order.shape[:2])], [0, 1])


def row_order(pivots: Value, rows: int) -> Value:
    """What the swaps that `pivots` lists, counted from 0, make of the row numbers."""
    pivots = hlo.unsqueeze(pivots, 2)
    return hlo.for_loop(
        pivots.shape[1],
        lambda k, order: [_swap_rows(order, k, _row(pivots, k))],
        [_in_order(pivots, rows)],
    )[0]


def _lu_by_columns(a: Value, pivoting: bool) -> list[Value]:
    b, (batch, height, width) = a.builder, a.shape

    def eliminate(k: Value, a: Value, pivots: Value, order: Value) -> list[Value]:
        if pivoting:
            column = _column(a, k)
            size = hlo.absolute(hlo.real(column))
            if a.dtype.is_complex:
                size = size + hlo.absolute(hlo.imag(column))
            best = lines.extreme_with_index(hlo.where(_rows(a) >= k, size, -1), 1, largest=True)[1]
            best = hlo.unsqueeze(best, 1)
            a, order = _swap_rows(a, k, best), _swap_rows(order, k, best)
            pivots = hlo.update_at(pivots, best, [0, k, 0])
        column, below = _column(a, k), _rows(a) > k
        pivot = _row(column, k)
        factors = hlo.exact_divide(column, hlo.where(pivot == 0, 1, pivot))
        a = hlo.where(below & (_columns(a) > k), a - factors * _row(a, k), a)
        return [hlo.where(below & (_columns(a) == k), factors, a), pivots, order]

    steps = lift(min, height, width)
    return hlo.for_loop(steps, eliminate, [a, b.iota((batch, steps, 1), 1), _in_order(a, height)])


def lu(a: Value, pivoting: bool = True) -> tuple[Value, Value, Value]:
    """Both factors in one matrix, the pivots counted from 0, and the order of the rows."""
    factors, pivots, order = _lu_by_halves(a, pivoting)
    return factors, hlo.reshape(pivots, pivots.shape[:2]), order


def _lu_by_halves(a: Value, pivoting: bool) -> list[Value]:
    """Most of the work on a large matrix goes into matrix products."""
    height, width = a.shape[1:]
    if lift(min, height, width) <= _PANEL:
        return _lu_by_columns(a, pivoting)
    half = lift(min, height, width) // 2

    def split(x: Value) -> tuple[Value, Value]:
        return hlo.narrow(x, 1, 0, half), hlo.narrow(x, 1, half, height)

    left, first_pivots, order = _lu_by_halves(hlo.narrow(a, 2, 0, half), pivoting)
    corner, below = split(left)
    beside, rest = split(permute_rows(hlo.narrow(a, 2, half, width), order))
    beside = solve_triangular(corner, beside, lower=True, unit=True)
    rest, later_pivots, later_order = _lu_by_halves(rest - hlo.matmul(below, beside), pivoting)
    top, bottom = [corner, beside], [permute_rows(below, later_order), rest]
    settled, unsettled = split(order)
    return [
        hlo.concatenate([hlo.concatenate(top, 2), hlo.concatenate(bottom, 2)], 1),
        hlo.concatenate([first_pivots, later_pivots + half], 1),
        hlo.concatenate([settled, permute_rows(unsettled, later_order)], 1),
    ]


def solve_lu(factors: Value, order: Value, rhs: Value, conjugate: bool = False) -> Value:
    """Solves `a @ x = rhs` for the factored `a`, or with `conjugate` for its adjoint."""
    if not conjugate:
        halfway = solve_triangular(factors, permute_rows(rhs, order), lower=True, unit=True)
        return solve_triangular(factors, halfway, lower=False)
    factors = adjoint(factors)
    halfway = solve_triangular(factors, rhs, lower=True)
    solved = solve_triangular(factors, halfway, lower=False, unit=True)
    return permute_rows(solved, hlo.scatter_along(order, order, 1, lines.positions(order, 1)))


def _reflector(packed: Value, k: Value) -> Value:
    rows = _rows(packed)
    return hlo.where(rows > k, _column(packed, k), (rows == k).to(packed.dtype))


def _reflect(a: Value, vector: Value, scale: Value) -> Value:
    return a - scale * vector * hlo.sum(hlo.conj(vector) * a, [1], keepdim=True)


def householder(a: Value) -> tuple[Value, Value]:
    """R with the reflectors beneath it, and their scales: what `geqrf` gives."""
    b, steps = a.builder, lift(min, a.shape[1], a.shape[2])

    def eliminate(k: Value, a: Value, scales: Value) -> list[Value]:
        column, rows = _column(a, k), _rows(a)
        head, sizes = _row(column, k), hlo.where(rows >= k, hlo.absolute(column), 0)
        unit = hlo.amax(sizes, [1], keepdim=True)  # so that no square overflows
        norm = unit * hlo.sqrt(hlo.sum((sizes / unit) * (sizes / unit), [1], keepdim=True))
        settled = hlo.all((rows <= k) | (column == 0), [1], keepdim=True) & (head == hlo.conj(head))
        top = hlo.where(settled, head, (-hlo.copysign(norm, hlo.real(head))).to(a.dtype))
        scale = hlo.where(settled, 0, (top - head) / top)
        tail = hlo.where(settled, 0, column / (head - top))
        packed = hlo.where(rows > k, tail, hlo.where(rows == k, top, column))
        a = hlo.update_at(a, packed, [0, 0, k])
        a = hlo.where(_columns(a) > k, _reflect(a, _reflector(a, k), hlo.conj(scale)), a)
        return [a, hlo.update_at(scales, scale, [0, k, 0])]

    a, scales = hlo.for_loop(steps, eliminate, [a, b.full((a.shape[0], steps, 1), 0, a.dtype)])
    return a, hlo.reshape(scales, scales.shape[:2])


def apply_reflectors(packed: Value, scales: Value, x: Value, conjugate: bool = False) -> Value:
    """`Q @ x`, or with `conjugate` the adjoint of Q times `x`."""
    count = scales.shape[1]
    if count == 0:
        return x
    scales = hlo.unsqueeze(hlo.conj(scales) if conjugate else scales, 2)

    def apply_one(i: Value, x: Value) -> list[Value]:
        k = i if conjugate else count - 1 - i
        return [_reflect(x, _reflector(packed, k), _row(scales, k))]

    return hlo.for_loop(count, apply_one, [x])[0]
