"""`eigh` and `svd` in plain ops, by the block Jacobi method.

The columns of `a @ v` and of `v` are rotated until `v.mH @ a @ v` is diagonal, for `eigh`, or the
first are orthogonal, for `svd`. Blocks of columns meet in pairs, in a round robin. Each pair gets
one sweep of plane rotations on its small *pivot* matrix, and all else is matrix products.

The matrices here have one batch dimension, at least one element, and only finite values.
"""

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir.sizes import lift
from lazytpu.lowering.math import factorizations as matrices
from lazytpu.lowering.math import lines
from lazytpu.lowering.math.factorizations import adjoint

#: The largest pivot fills a TPU's tile.
_PIVOT = 128
#: Convergence is quadratic, and takes about ten.
_MOST_SWEEPS = 50
#: Off the diagonal, this many roundings of the matrix's norm count as zero.
_ROUNDINGS = 4


def eigh(a: Value) -> tuple[Value, Value]:
    """The ascending eigenvalues of a Hermitian matrix, and its eigenvectors."""
    v = _rotations(a, hermitian=True)
    values, order = lines.sort(hlo.real(hlo.sum(hlo.conj(v) * hlo.matmul(a, v), [1])), 1)
    return values, _with_columns(v, order)


def svd(a: Value, full: bool) -> tuple[Value, Value, Value]:
    """U, the descending singular values, and the adjoint of V."""
    b, (batch, height, width) = a.builder, a.shape
    if height < width:
        u, values, vh = svd(adjoint(a), full)
        return adjoint(vh), values, adjoint(u)
    v = _rotations(a, hermitian=False)
    w = hlo.matmul(a, v)
    sizes, unit = hlo.absolute(w), _largest(w, [1])
    ratios = hlo.exact_divide(sizes, unit)
    norms = hlo.select(unit, 1, 0) * hlo.sqrt(hlo.sum(ratios * ratios, [1]))
    values, order = lines.sort(norms, 1, descending=True)
    # Scaling the columns would not do: those beyond the rank are zero, or only rounding errors.
    packed, scales = matrices.householder(_with_columns(w, order))
    heads = hlo.real(matrices.diagonal(packed))
    start = matrices.identity(b.full((batch, height, height if full else width), 0, a.dtype))
    flips = hlo.unsqueeze(hlo.pad_dim(heads < 0, 1, 0, start.shape[2] - width), 1)
    u = matrices.apply_reflectors(packed, scales, hlo.where(flips, -start, start))
    return u, values, adjoint(_with_columns(v, order))


def _with_columns(a: Value, order: Value) -> Value:
    rows = matrices.permute_rows(hlo.matrix_transpose(a), hlo.unsqueeze(order, 2))
    return hlo.matrix_transpose(rows)


def _largest(a: Value, dims: list[int]) -> Value:
    """A divisor after which no square overflows."""
    largest = hlo.amax(hlo.absolute(a), dims, keepdim=True)
    return hlo.where(largest == 0, 1, largest)


def _scaled(a: Value) -> Value:
    unit = _largest(a, [1, 2])
    if not a.dtype.is_complex:
        return hlo.exact_divide(a, unit)
    return hlo.make_complex(*(hlo.exact_divide(part(a), unit) for part in (hlo.real, hlo.imag)))


def _rotations(a: Value, hermitian: bool) -> Value:
    """The unitary `v`, with its columns in no order."""
    b, (batch, height, width) = a.builder, a.shape
    pairs = (width - 1) // _PIVOT + 1
    block = lift(max, (width - 1) // (2 * pairs) + 1, 2)
    # Each row here is a column of `a @ v` and of `v`. The rows of zeros that fill the last block
    # are never rotated, and a whole sweep brings each row back to its place.
    one = matrices.identity(b.full((batch, width, width), 0, a.dtype))
    rows = hlo.concatenate([hlo.matrix_transpose(_scaled(a)), one], 2)
    rows = hlo.pad_dim(rows, 1, 0, 2 * pairs * block - width)
    paired = hlo.reshape(rows, (batch, pairs, 2 * block, height + width))

    def meet(_: Value, x: Value, unsettled: Value) -> list[Value]:
        w, v = hlo.narrow(x, 3, 0, height), hlo.narrow(x, 3, height, height + width)
        pivots = hlo.dot_general(hlo.conj(v if hermitian else w), w, ([3], [3]), ([0, 1], [0, 1]))
        pivots = (pivots + adjoint(pivots)) / 2
        x = hlo.dot_general(_sweep(pivots), x, ([2], [2]), ([0, 1], [0, 1]))
        if pairs > 1:
            x = hlo.concatenate(_next_round(*_halves(x, 2), 1), 2)
        return [x, unsettled | _is_unsettled(pivots, hermitian)]

    def sweep(count: Value, x: Value, _: Value) -> list[Value]:
        return [count + 1, *hlo.for_loop(2 * pairs - 1, meet, [x, b.constant(False, torch.bool)])]

    _, paired, _ = hlo.while_loop(
        lambda count, _, unsettled: unsettled & (count < _MOST_SWEEPS),
        sweep,
        [b.constant(0, torch.int32), paired, b.constant(True, torch.bool)],
    )
    rows = hlo.reshape(paired, rows.shape)
    v = hlo.matrix_transpose(hlo.slice(rows, (0, 0, height), (batch, width, height + width)))
    # One step of Newton and Schulz takes out the drift of thousands of rotations.
    return v + hlo.matmul(v, one - hlo.matmul(adjoint(v), v)) / 2


def _on_diagonal(p: Value) -> Value:
    return p.builder.iota(p.shape, 2) == p.builder.iota(p.shape, 3)


def _diagonal(p: Value) -> Value:
    return hlo.sum(hlo.where(_on_diagonal(p), p, 0), [3])


def _is_unsettled(pivots: Value, hermitian: bool) -> Value:
    """Whether to drop what is off the diagonal would change a matrix by more than rounding."""
    sizes = hlo.unsqueeze(hlo.absolute(_diagonal(pivots)), 3)
    scale = hlo.amax(sizes, [1, 2], keepdim=True)
    if not hermitian:  # the diagonal holds the squares of the columns' lengths
        scale = hlo.sqrt(scale * hlo.maximum(sizes, hlo.matrix_transpose(sizes)))
    limit = scale * (_ROUNDINGS * torch.finfo(scale.dtype).eps)
    return hlo.any(~_on_diagonal(pivots) & (hlo.absolute(pivots) > limit), range(4))


def _halves(x: Value, dim: int) -> tuple[Value, Value]:
    size = x.shape[dim]
    return hlo.narrow(x, dim, 0, size // 2), hlo.narrow(x, dim, size // 2, size)


def _next_round(first: Value, second: Value, dim: int) -> list[Value]:
    """Those at the same place are paired. One stays, and the others move on in a ring."""
    count = first.shape[dim]
    upper = [(first, 0, 1), (second, 0, 1), (first, 1, count - 1)]
    lower = [(second, 1, count), (first, count - 1, count)]
    return [
        hlo.concatenate([hlo.narrow(x, dim, *bounds) for x, *bounds in parts], dim)
        for parts in (upper, lower)
    ]


def _sweep(pivots: Value) -> Value:
    """The product of plane rotations, one for each element above the pivots' diagonal."""
    b, dtype = pivots.builder, pivots.dtype

    def turn(_: Value, p: Value, q: Value) -> list[Value]:
        top, bottom = _halves(p, 2)
        first, link = map(_diagonal, _halves(top, 3))
        first, second = hlo.real(first), hlo.real(_diagonal(_halves(bottom, 3)[1]))
        size, limits = hlo.absolute(link), torch.finfo(first.dtype)
        # Between equal eigenvalues, a rounding error would call for half a right angle.
        noise = hlo.sqrt(hlo.absolute(first * second)) * limits.eps + limits.eps**3
        ratio = (second - first) / (2 * size)
        tangent = 1 / (ratio + hlo.copysign(hlo.sqrt(1 + ratio * ratio), ratio))
        tangent = hlo.where(size > noise, tangent, 0)
        cosine = hlo.rsqrt(1 + tangent * tangent)
        sine = tangent * cosine
        # A cosine that is rounded to 1 would lengthen the vectors at each small rotation.
        versine, sine = (sine * sine / (1 + cosine)).to(dtype), sine.to(dtype) * hlo.sign(link)

        def rotate(x: Value, dim: int, sine: Value) -> Value:
            left, right = _halves(x, dim)
            s, k = (b.broadcast(factor, left.shape, [0, 1, dim]) for factor in (sine, versine))
            moved = left - (k * left + hlo.conj(s) * right), right + (s * left - k * right)
            return hlo.concatenate(_next_round(*moved, dim), dim)

        return [rotate(rotate(p, 2, hlo.conj(sine)), 3, sine), rotate(q, 3, sine)]

    return hlo.for_loop(pivots.shape[2] - 1, turn, [pivots, _on_diagonal(pivots).to(dtype)])[1]
