"""Applies a fixed, banded linear map along one dimension. Resizing and averaging are such maps."""

import math
import operator
from dataclasses import dataclass

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir.sizes import lift

_LARGEST_DENSE_MATRIX = 2**20
_MOST_SLICES = 4


@dataclass(frozen=True)
class Band:
    """Output `rows[i]` gets `weights[i]` times input `columns[i]`. These are CPU tensors."""

    inputs: int
    outputs: int
    rows: torch.Tensor
    columns: torch.Tensor
    weights: torch.Tensor

    @classmethod
    def from_taps(cls, inputs: int, columns: torch.Tensor, weights: torch.Tensor) -> "Band":
        """From tables with a row for each output. Taps without weight are dropped."""
        used = (weights != 0) & (columns >= 0) & (columns < inputs)
        return cls(inputs, len(columns), used.nonzero()[:, 0], columns[used], weights[used])

    def transposed(self) -> "Band":
        return Band(self.outputs, self.inputs, self.columns, self.rows, self.weights)

    def selects(self) -> bool:
        """Whether each output is a copy of one input."""
        return self.rows.tolist() == list(range(self.outputs)) and bool((self.weights == 1).all())


def repeat(x: Value, dim: int, count: int) -> Value:
    """Each element `count` times in a row."""
    before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    kept = [d for d in range(x.rank + 1) if d != dim + 1]
    repeated = hlo.expand(x, (*before, size, count, *after), kept)
    return hlo.reshape(repeated, (*before, size * count, *after))


def take_fixed(x: Value, index: torch.Tensor, dim: int) -> Value:
    """`x` at the places in a CPU vector. Regular patterns need no gather."""
    if x.builder.any_size:
        return take_listed(x, index, dim)
    places, size = index.tolist(), x.shape[dim]
    count = len(places) // size
    if places == [place for place in range(size) for _ in range(count)]:
        return repeat(x, dim, count)
    step = places[1] - places[0] if len(places) > 1 else 1
    if step > 0 and places == list(range(places[0], places[-1] + 1, step)):
        return hlo.narrow(x, dim, places[0], places[-1] + 1, step)
    return take_listed(x, index, dim)


def take_listed(x: Value, index: torch.Tensor, dim: int) -> Value:
    return hlo.take(
        x, x.builder.tensor(lift(torch.Tensor.to, index, hlo.index_dtype(x.shape[dim]))), dim
    )


def apply_band(x: Value, band: Band, dim: int) -> Value:
    """A NaN or an infinity reaches only the outputs that give it weight.

    The band may be lifted from symbolic sizes.
    """
    if x.numel == 0 or lift(lambda band: len(band.rows) == 0, band):
        outputs = lift(getattr, band, "outputs")
        return x.builder.full((*x.shape[:dim], outputs, *x.shape[dim + 1 :]), 0, x.dtype)
    if x.builder.same(lift(Band.selects, band), True):
        return take_fixed(x, lift(getattr, band, "columns"), dim)
    if not x.builder.any_size:
        if band.inputs % band.outputs == 0 or band.outputs % band.inputs == 0:
            return _by_blocks(x, band, dim)
        is_small = band.inputs * band.outputs <= _LARGEST_DENSE_MATRIX
        # A GPU gathers well, and its compiler cannot tile these products.
        if is_small and x.dtype.is_floating_point and x.builder.platform != "cuda":
            return _by_matrix(x, band, dim)
    columns, weights = _taps(x, band, dim)
    return _weighted_sum(hlo.take(x, columns, dim), weights, dim)


def _weighted_sum(x: Value, weights: Value, dim: int) -> Value:
    """The dimensions of `weights` start at `dim`, and the last of them is summed over."""
    dims = range(dim, dim + weights.rank)
    shape = (*x.shape[:dim], *weights.shape, *x.shape[dims.stop :])
    weights = x.builder.broadcast(weights, shape, dims)
    terms = hlo.where(weights == 0, 0, x * weights)
    return hlo.select(terms, dims[-1], 0) if shape[dims[-1]] == 1 else hlo.sum(terms, dims[-1:])


def _by_blocks(x: Value, band: Band, dim: int) -> Value:
    """For whole ratios, where a block of outputs draws on a few neighbouring blocks of inputs."""
    blocks = math.gcd(band.inputs, band.outputs)
    made, used = band.outputs // blocks, band.inputs // blocks
    is_sum = made == 1 and band.columns.numel() == band.inputs and bool((band.weights == 1).all())
    if is_sum and used <= _MOST_SLICES and torch.equal(band.columns // used, band.rows):
        # The gradient of `repeat`. Unlike a reduction, slices fuse and suit any layout.
        parts = [hlo.narrow(x, dim, start, band.inputs, used) for start in range(used)]
        return sum(parts[1:], parts[0])
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    x = hlo.reshape(x, (*before, blocks, 1, used, *after))
    shifts, terms = band.columns // used - band.rows // made, []
    for shift in shifts.unique().tolist():
        chosen = shifts == shift
        table = band.weights.new_zeros(band.outputs, used)
        table[band.rows[chosen], band.columns[chosen] % used] = band.weights[chosen]
        weights = x.builder.tensor(table.view(blocks, made, used).to(x.dtype))
        terms.append(_weighted_sum(hlo.pad_dim(x, dim, -shift, shift), weights, dim))
    return hlo.reshape(sum(terms[1:], terms[0]), (*before, band.outputs, *after))


def _taps(x: Value, band: Band, dim: int) -> tuple[Value, Value]:
    """For each output, a run of neighbouring inputs and their weights."""
    b, dtype = x.builder, hlo.index_dtype(x.shape[dim])
    # One tap takes other instructions than several do.
    tables = lift(_tap_tables, band, 1 + b.any_size, dtype, x.dtype)
    starts, weights = (lift(operator.getitem, tables, index) for index in range(2))
    first, shape = b.tensor(starts), [lift(torch.Tensor.size, weights, axis) for axis in range(2)]
    return first + b.iota(shape, 1, dtype), b.tensor(weights)


def _tap_tables(
    band: Band, least_taps: int, index_dtype: torch.dtype, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    first = band.columns.new_zeros(band.outputs)
    first.scatter_reduce_(0, band.rows, band.columns, "amin", include_self=False)
    taps = band.columns - first[band.rows]
    table = band.weights.new_zeros(band.outputs, max(int(taps.max()) + 1, least_taps))
    table[band.rows, taps] = band.weights
    return first[:, None].to(index_dtype), table.to(dtype)


def _by_matrix(x: Value, band: Band, dim: int) -> Value:
    b = x.builder
    columns, weights = _taps(x, band, dim)
    hits = hlo.unsqueeze(columns, 2) == b.iota((band.inputs,), 0, columns.dtype)
    matrix = hlo.sum(hlo.where(hits, hlo.unsqueeze(weights, 2), 0), [1])

    def product(operand: Value, factors: Value) -> Value:
        return hlo.movedim(hlo.dot_general(operand, factors, ([dim], [1])), x.rank - 1, dim)

    # The matrix's zeros would spread a NaN along the whole row, so those are counted apart.
    finite, signs = hlo.is_finite(x), hlo.sign(matrix).to(torch.bfloat16)
    count = product((~finite).to(signs.dtype), signs * signs)
    balance = product((x == math.inf).to(signs.dtype) - (x == -math.inf).to(signs.dtype), signs)
    special = hlo.where(hlo.absolute(balance) == count, balance * math.inf, math.nan)
    return hlo.where(count == 0, product(hlo.where(finite, x, 0), matrix), special.to(x.dtype))
