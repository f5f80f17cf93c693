"""Factorizations, and the solves, inverses and determinants that follow from them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.builder import broadcast_shapes
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.ir.sizes import lift
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import factorizations as matrices
from lazytpu.lowering.math import jacobi, lapack, lines
from lazytpu.lowering.math.factorizations import adjoint
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import Selector, aten, rule

_TAYLOR_TERMS = {torch.float32: 10, torch.float64: 18}
#: Up to this order, loops of plain ops are fast enough on the CPU.
_SMALL = 64


def _matrix_rule(*targets: Selector) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a rule that works on one batch dimension. Results get their shapes back here."""

    def register(fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fn)
        def lower(b: Context, *args: Any, **keywords: Any) -> Any:
            if not dtypes.is_inexact(args[0].dtype):
                raise RuntimeError(f"{b.op.name}: Expected a floating point or complex tensor")
            if all(type_.numel == 0 for type_ in b.results):
                results = [b.full(shape, 0, dtype) for shape, dtype in b.results]
            else:
                results = fn(b, *args, **keywords)
            pairs = zip(results, b.results, strict=True)
            shaped = [hlo.reshape(result, type_.shape) for result, type_ in pairs]
            return shaped if len(shaped) > 1 else shaped[0]

        return rule(*targets)(lower)

    return register


def _stacked(x: Value, batch: Sequence[int] | None = None, rank: int = 2) -> Value:
    """With the batch dimensions broadcast, and merged into one."""
    inner = x.shape[x.rank - rank :]
    batch = x.shape[: x.rank - rank] if batch is None else batch
    return hlo.reshape(hlo.expand(wide(x), (*batch, *inner)), (math.prod(batch), *inner))


def _together(a: Value, rhs: Value) -> tuple[Value, Value]:
    if a.dtype != rhs.dtype:
        raise RuntimeError(f"Expected the same dtype, but found {a.dtype} and {rhs.dtype}")
    batch = broadcast_shapes(a.shape[:-2], rhs.shape[:-2])
    return _stacked(a, batch), _stacked(rhs, batch)


def _no_failures(a: Value) -> Value:
    return a.builder.full(a.shape[:1], 0, torch.int32)


#: LAPACK's failures in PyTorch's words, by a part of the function's name.
_FAILURES = {
    "inv": "The diagonal element {} is zero, the inversion could not be completed because the "
    "input matrix is singular.",
    "cholesky": "The factorization could not be completed because the input is not "
    "positive-definite (the leading minor of order {} is not positive-definite).",
    "lu_factor": "U[{},{}] is zero and using it on lu_solve would result in a division by zero.",
    "solve": "The solver failed because the input matrix is singular.",
    "lstsq": "The least squares solution could not be computed because the input matrix does not "
    "have full rank (error code: {}).",
    "": "The algorithm failed with error code {}.",
}


@rule(aten._linalg_check_errors.default)
def check_errors(b: Context, info: Value, name: str) -> None:
    error = RuntimeError if "lu_factor" in name else torch.linalg.LinAlgError
    message = next(message for part, message in _FAILURES.items() if part in name)
    b.check(info != 0, error, f"{name}: {message}", info)


@_matrix_rule(aten.linalg_cholesky_ex.default)
def cholesky(b: Context, a: Value, *, upper: bool) -> list[Value]:
    a = _stacked(a)
    if a.numel == 0:
        return [a, _no_failures(a)]
    factor, info = matrices.cholesky(adjoint(a) if upper else a)
    return [adjoint(factor) if upper else factor, info]


def _solve_cholesky(factor: Value, rhs: Value, upper: bool) -> Value:
    lower = adjoint(factor) if upper else factor
    halfway = matrices.solve_triangular(lower, rhs, lower=True)
    return matrices.solve_triangular(adjoint(lower), halfway, lower=False)


@_matrix_rule(aten.cholesky_solve.default, aten._cholesky_solve_helper.default)
def cholesky_solve(b: Context, rhs: Value, factor: Value, upper: bool) -> list[Value]:
    return [_solve_cholesky(*_together(factor, rhs), upper)]


@_matrix_rule(aten.cholesky_inverse.default)
def cholesky_inverse(b: Context, factor: Value, upper: bool) -> list[Value]:
    factor = _stacked(factor)
    check_errors(b, matrices.first_set(matrices.diagonal(factor) == 0), "cholesky_inverse")
    return [_solve_cholesky(factor, matrices.identity(factor), upper)]


@_matrix_rule(aten.linalg_solve_triangular.default)
def solve_triangular(
    b: Context, a: Value, rhs: Value, *, upper: bool, left: bool, unitriangular: bool
) -> list[Value]:
    a, rhs = _together(a.to(b.result.dtype), rhs.to(b.result.dtype))
    if left:
        return [matrices.solve_triangular(a, rhs, not upper, unitriangular)]
    a, rhs = map(hlo.matrix_transpose, (a, rhs))
    return [hlo.matrix_transpose(matrices.solve_triangular(a, rhs, upper, unitriangular))]


@_matrix_rule(aten.triangular_solve.default)
def triangular_solve(
    b: Context, rhs: Value, a: Value, upper: bool, transpose: bool, unit: bool
) -> list[Value]:
    a, rhs = _together(a, rhs)
    if rhs.numel == 0:
        return [rhs, a]
    system = hlo.matrix_transpose(a) if transpose else a
    return [matrices.solve_triangular(system, rhs, upper == transpose, unit), a]


def _lu(a: Value, pivoting: bool = True) -> tuple[Value, Value, Value, Value]:
    """The factors, LAPACK's pivots and `info`, and the order of the rows."""
    b, (batch, height, width) = a.builder, a.shape
    if a.numel == 0:
        pivots = b.full((batch, lift(min, height, width)), 0, torch.int32)
        return a, pivots, _no_failures(a), b.iota((batch, height, 1), 1)
    factors, pivots, order = matrices.lu(a, pivoting)
    return factors, pivots + 1, matrices.first_set(matrices.diagonal(factors) == 0), order


@_matrix_rule(aten.linalg_lu_factor_ex.default)
def lu_factor(b: Context, a: Value, *, pivot: bool) -> Sequence[Value]:
    return _lu(_stacked(a), pivot)[:3]


def _unpacked(b: Context, factors: Value, order: Value) -> list[Value]:
    """P, L and U. Those that the caller did not ask for are empty."""
    steps = lift(min, *factors.shape[1:])
    lower = hlo.narrow(factors, 2, 0, steps)
    parts = [
        hlo.matrix_transpose(order == b.iota((1, 1, factors.shape[1]), 2)),
        matrices.lower_part(lower, -1) + matrices.identity(lower),
        matrices.upper_part(hlo.narrow(factors, 1, 0, steps)),
    ]
    pairs = zip(parts, b.results, strict=True)
    return [part if type_.numel else b.full(type_.shape, 0, type_.dtype) for part, type_ in pairs]


@_matrix_rule(aten.linalg_lu.default)
def lu(b: Context, a: Value, *, pivot: bool) -> list[Value]:
    factors, _, _, order = _lu(_stacked(a), pivot)
    return _unpacked(b, factors, order)


def _order_from(b: Context, pivots: Value, rows: int) -> Value:
    if pivots.numel == 0:
        return b.iota((pivots.shape[0], rows, 1), 1)
    message = f"pivots must be between 1 and {rows}, but one is {{}}"
    b.check((pivots < 1) | (pivots > rows), RuntimeError, message, pivots)
    return matrices.row_order(pivots.to(torch.int32) - 1, rows)


@_matrix_rule(aten.lu_unpack.default)
def lu_unpack(b: Context, factors: Value, pivots: Value, _: bool, with_order: bool) -> list[Value]:
    factors = _stacked(factors)
    pivots = _stacked(pivots, rank=1) if with_order else b.full((1, 0), 0, torch.int32)
    return _unpacked(b, factors, _order_from(b, pivots, factors.shape[1]))


def _solve_lu(factors: Value, order: Value, rhs: Value, left: bool, conjugate: bool) -> Value:
    if rhs.numel == 0:
        return rhs
    if left:
        return matrices.solve_lu(factors, order, rhs, conjugate)
    return adjoint(matrices.solve_lu(factors, order, adjoint(rhs), not conjugate))


@_matrix_rule(aten.linalg_lu_solve.default)
def lu_solve(
    b: Context, factors: Value, pivots: Value, rhs: Value, *, left: bool, adjoint: bool
) -> list[Value]:
    order = _order_from(b, _stacked(pivots, b.result.shape[:-2], rank=1), factors.shape[-1])
    factors, rhs = _together(factors, rhs)
    return [_solve_lu(factors, order, rhs, left, adjoint)]


@_matrix_rule(aten._linalg_solve_ex.default)
def solve(b: Context, a: Value, rhs: Value, *, left: bool) -> list[Value]:
    if rhs.rank == 1 or rhs.shape == a.shape[:-1]:
        rhs = hlo.unsqueeze(rhs, rhs.rank)
    factors, pivots, info, order = _lu(_stacked(a))
    spread, stacked_rhs = _together(hlo.reshape(factors, a.shape), wide(rhs))
    batch = broadcast_shapes(a.shape[:-2], rhs.shape[:-2])
    order = _stacked(hlo.reshape(order, (*a.shape[:-1], 1)), batch)
    return [_solve_lu(spread, order, stacked_rhs, left, False), factors, pivots, info]


@_matrix_rule(aten.linalg_inv_ex.default)
def inverse(b: Context, a: Value) -> list[Value]:
    factors, _, info, order = _lu(_stacked(a))
    return [_solve_lu(factors, order, matrices.identity(factors), True, False), info]


def _determinant_parts(a: Value) -> tuple[Value, Value, Value]:
    """The numbers whose product is the determinant, the LU factors and the pivots."""
    factors, pivots, _, _ = _lu(_stacked(a))
    terms = matrices.diagonal(factors)
    return hlo.where(pivots == lines.positions(pivots, 1) + 1, terms, -terms), factors, pivots


@_matrix_rule(aten._linalg_det.default)
def determinant(b: Context, a: Value) -> list[Value]:
    terms, factors, pivots = _determinant_parts(a)
    return [hlo.prod(terms, [1]), factors, pivots]


@_matrix_rule(aten._linalg_slogdet.default)
def log_determinant(b: Context, a: Value) -> list[Value]:
    terms, factors, pivots = _determinant_parts(a)
    signs = hlo.sign(terms)
    if not terms.dtype.is_complex:
        signs = hlo.where(hlo.is_nan(terms), 0, signs)
    return [hlo.prod(signs, [1]), hlo.sum(hlo.log(hlo.absolute(terms)), [1]), factors, pivots]


@_matrix_rule(aten.geqrf.default)
def geqrf(b: Context, a: Value) -> Sequence[Value]:
    return matrices.householder(_stacked(a))


@_matrix_rule(aten.linalg_householder_product.default)
def householder_product(b: Context, packed: Value, scales: Value) -> list[Value]:
    packed = _stacked(packed)
    return [matrices.apply_reflectors(packed, _stacked(scales, rank=1), matrices.identity(packed))]


@_matrix_rule(aten.ormqr.default)
def ormqr(
    b: Context, packed: Value, scales: Value, x: Value, left: bool, transpose: bool
) -> list[Value]:
    reflectors, x = (_stacked(packed), _stacked(scales, rank=1)), _stacked(x)
    if left:
        return [matrices.apply_reflectors(*reflectors, x, transpose)]
    return [adjoint(matrices.apply_reflectors(*reflectors, adjoint(x), not transpose))]


@_matrix_rule(aten.linalg_qr.default)
def qr(b: Context, a: Value, mode: str) -> list[Value]:
    a, (q_type, r_type) = _stacked(a), b.results
    by_lapack = (
        lapack.serves(b.target.platform, a) and lift(min, *a.shape[1:]) > _SMALL and a.numel > 0
    )
    factorize = lapack.householder if by_lapack else matrices.householder
    packed, scales = factorize(a) if a.numel else (a, b.full((1, 0), 0, a.dtype))
    r = matrices.upper_part(hlo.narrow(packed, 1, 0, r_type.shape[-2]))
    if mode == "r":
        return [b.full(q_type.shape, 0, a.dtype), r]
    if by_lapack:
        return [lapack.reflectors_product(packed, scales, q_type.shape[-1]), r]
    start = matrices.identity(b.full((a.shape[0], *q_type.shape[-2:]), 0, a.dtype))
    return [matrices.apply_reflectors(packed, scales, start), r]


def _refuse_nan(b: Context, a: Value, name: str) -> None:
    message = (
        "The algorithm failed to converge because the input matrix contained non-finite values."
    )
    b.check(hlo.is_nan(a), torch.linalg.LinAlgError, f"{name}: {message}")


def _finite(a: Value) -> tuple[Value, Value]:
    """The matrices with zeros in place of each that is not finite, and which ones are."""
    good = hlo.all(hlo.is_finite(hlo.absolute(a)), [1, 2], keepdim=True)
    return hlo.where(good, a, 0), lines.flat(good)


def _spectral_results(b: Context, parts: Sequence[Value], good: Value) -> list[Value]:
    """NaN for each matrix that is not `good`. What the caller did not ask for is empty."""
    return [
        hlo.where(b.broadcast(good, part.shape, [0]), part, math.nan)
        if type_.numel
        else b.full(type_.shape, 0, type_.dtype)
        for part, type_ in zip(parts, b.results, strict=True)
    ]


@_matrix_rule(aten._linalg_eigh.default)
def eigh(b: Context, a: Value, triangle: str, with_vectors: bool) -> list[Value]:
    a = _stacked(a) if triangle.upper() == "L" else adjoint(_stacked(a))
    below, diagonal = matrices.lower_part(a, -1), matrices.upper_part(matrices.lower_part(a))
    a = below + adjoint(below) + hlo.real(diagonal).to(a.dtype)
    if a.shape[-1] > 2:  # the CPU has a formula for smaller ones, which gives NaN
        _refuse_nan(b, a, "linalg.eigh")
    a, good = _finite(a)
    if lapack.serves(b.target.platform, a, _SMALL):
        values, vectors, info = lapack.eigh(a, with_vectors)
        return _spectral_results(b, [values, vectors], good & (info == 0))
    return _spectral_results(b, jacobi.eigh(a), good)


@_matrix_rule(aten._linalg_svd.default)
def svd(b: Context, a: Value, full: bool, with_vectors: bool) -> list[Value]:
    a = _stacked(a)
    if a.numel == 0:
        u, values, vh = (b.full(shape, 0, dtype) for shape, dtype in b.results)
        return [matrices.identity(_stacked(u)), values, matrices.identity(_stacked(vh))]
    _refuse_nan(b, a, "linalg.svd")
    a, good = _finite(a)
    if lapack.serves(b.target.platform, a, _SMALL):
        *parts, info = lapack.svd(a, full, with_vectors)
        return _spectral_results(b, parts, good & (info == 0))
    return _spectral_results(b, jacobi.svd(a, full and with_vectors), good)


@_matrix_rule(aten.linalg_matrix_exp.default)
def matrix_exp(b: Context, a: Value) -> list[Value]:
    """Halves the matrix until its norm is at most 1, sums Taylor's series, and squares back."""
    a = _stacked(a)
    if a.shape[-1] == 1:
        return [hlo.exp(a)]
    norm = hlo.amax(hlo.sum(hlo.absolute(a), [1], keepdim=True), [2], keepdim=True)
    finite = hlo.all(hlo.is_finite(hlo.absolute(a)), [1, 2], keepdim=True) & hlo.is_finite(norm)
    halvings = hlo.where(finite & (norm > 1), hlo.ceil(hlo.log(norm) / math.log(2)), 0)
    small, one = a * hlo.power(0.5, halvings).to(a.dtype), matrices.identity(a)
    terms = _TAYLOR_TERMS[a.dtype.to_real()]
    (total,) = hlo.for_loop(
        terms, lambda i, rest: [one + hlo.matmul(small, rest) / (terms - i).to(a.dtype)], [one]
    )
    _, total = hlo.while_loop(
        lambda left, _: hlo.any(left > 0, range(3)),
        lambda left, x: [left - 1, hlo.where(left > 0, hlo.matmul(x, x), x)],
        [halvings, total],
    )
    return [hlo.where(finite, total, math.nan)]
