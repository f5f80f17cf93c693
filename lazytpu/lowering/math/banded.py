"""Applies a fixed, banded linear map along one dimension. Resizing and averaging are such maps."""

import math
from dataclasses import dataclass

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value

_LARGEST_DENSE_MATRIX = 2**20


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

    @property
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
    places, size = index.tolist(), x.shape[dim]
    if x.builder.any_size:
        return _take_listed(x, index, dim)
    count = len(places) // size
    if places == [place for place in range(size) for _ in range(count)]:
        return repeat(x, dim, count)
    step = places[1] - places[0] if len(places) > 1 else 1
    if step > 0 and places == list(range(places[0], places[-1] + 1, step)):
        return hlo.narrow(x, dim, places[0], places[-1] + 1, step)
    return _take_listed(x, index, dim)


def _take_listed(x: Value, index: torch.Tensor, dim: int) -> Value:
    return hlo.take(x, x.builder.tensor(index.to(hlo.index_dtype(x.shape[dim]))), dim)


def apply_band(x: Value, band: Band, dim: int) -> Value:
    """A NaN or an infinity reaches only the outputs that give it weight."""
    if x.numel == 0 or len(band.rows) == 0:
        return x.builder.full((*x.shape[:dim], band.outputs, *x.shape[dim + 1 :]), 0, x.dtype)
    if band.selects:
        return take_fixed(x, band.columns, dim)
    if not x.builder.any_size:
        if band.inputs % band.outputs == 0 or band.outputs % band.inputs == 0:
            return _by_blocks(x, band, dim)
        if band.inputs * band.outputs <= _LARGEST_DENSE_MATRIX:
            return _by_matrix(x, band, dim)
    columns, weights = _taps(x, band)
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


def _taps(x: Value, band: Band) -> tuple[Value, Value]:
    """For each output, a run of neighbouring inputs and their weights."""
    first = band.columns.new_zeros(band.outputs)
    first.scatter_reduce_(0, band.rows, band.columns, "amin", include_self=False)
    taps = band.columns - first[band.rows]
    b, dtype = x.builder, hlo.index_dtype(band.inputs)
    # One tap takes other instructions than several do.
    table = band.weights.new_zeros(band.outputs, max(int(taps.max()), b.any_size) + 1)
    table[band.rows, taps] = band.weights
    columns = b.tensor(first[:, None].to(dtype)) + b.iota(table.shape, 1, dtype)
    return columns, b.tensor(table.to(x.dtype))


def _by_matrix(x: Value, band: Band, dim: int) -> Value:
    b = x.builder
    columns, weights = _taps(x, band)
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
