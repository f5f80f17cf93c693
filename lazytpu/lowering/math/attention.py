"""One call of attention, and its lowering from the whole matrix of scores.

Every kind of attention is an `Attention`. `attention_tiles.py` and `attention_kernels.py` have its
other two lowerings. Each has a forward and a backward pass, and takes what any other has saved.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Scalar, Value
from lazytpu.ir import dtypes
from lazytpu.ir.attention import EVERYTHING, Window
from lazytpu.ir.numbers import Number, apply
from lazytpu.ir.sizes import is_one

ROWS, COLUMNS = 2, 3


@dataclass(frozen=True)
class Dropout:
    rate: Number
    seed: Value
    """As `hlo.seed_of` gives it."""

    @property
    def gain(self) -> Number:
        return apply(_gain, self.rate)


def _gain(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


class Saved(NamedTuple):
    """What the forward pass gives. A row that sees no key has zeros in all three."""

    out: Value
    top: Value
    """For each row, what was subtracted from its scores."""
    total: Value
    """For each row, the sum of the exponentials of what was left."""


@dataclass(frozen=True)
class Span:
    """Some consecutive queries or keys."""

    positions: Value
    start: Value | None = None
    """`None` if they are all that there are."""
    is_own: Value | None = None
    """False for those that another span has covered."""

    def cut(self, x: Value, dim: int) -> Value:
        if self.start is None:
            return x
        return hlo.slice_along(x, dim, self.start, self.positions.shape[0])


@dataclass(frozen=True)
class Attention:
    """Tensors are (batch, head, position, feature). Several heads of `q` may share one of `k`."""

    q: Value
    k: Value
    v: Value
    scale: Scalar
    precision: str
    mask: Value | None = None
    """Added to the scores, or false where they are hidden. Any of its four sizes may be 1."""
    window: Window = EVERYTHING
    segments: tuple[Value, Value] | None = None
    """Numbers for the queries and the keys, as (batch, position). Only equal ones meet."""
    diagonal: Value | None = None
    """For each query, the key that its window is around. By default, that at its own position."""
    dropout: Dropout | None = None

    @property
    def dtype(self) -> torch.dtype:
        """That of the scores."""
        return dtypes.widened(self.q.dtype)

    def scores(self, q: Value, k: Value) -> Value:
        return self.by_rows(q, k, 3) * self.scale

    def by_rows(self, x: Value, y: Value, dim: int) -> Value:
        """`x`, which has the queries' heads, times `y` along `dim`, which has the keys' heads."""
        product = self._dot(self._grouped(x), y, 3, dim)
        return hlo.reshape(product, (*x.shape[:3], product.shape[3]))

    def by_columns(self, x: Value, y: Value) -> Value:
        """The transpose of `x` times `y`, summed over the heads that share their keys."""
        return self._dot(self._grouped(x), self._grouped(y), 2, 2)

    def _grouped(self, x: Value) -> Value:
        """With the rows of all heads that share their keys as those of one head."""
        (batch, heads, rows, width), groups = x.shape, self.k.shape[1]
        if heads == groups:
            return x
        return hlo.reshape(x, (batch, groups, heads // groups * rows, width))

    def _dot(self, x: Value, y: Value, x_dim: int, y_dim: int) -> Value:
        x, y = x.to(self.q.dtype), y.to(self.q.dtype)
        return hlo.dot_general(x, y, ([x_dim], [y_dim]), ([0, 1], [0, 1]), self.precision)

    def masked(self, scores: Value, rows: Span, columns: Span) -> Value:
        """The scores of these queries and keys, with minus infinity for those that do not meet."""
        conditions = self._conditions(rows, columns)
        if (mask := self.mask) is not None:
            for dim, span in ((ROWS, rows), (COLUMNS, columns)):
                mask = mask if is_one(mask.shape[dim]) else span.cut(mask, dim)
            if mask.dtype == torch.bool:
                conditions.append(mask)
            else:
                scores = scores + mask.to(scores.dtype)
        if not conditions:
            return scores
        return hlo.where(functools.reduce(Value.__and__, conditions), scores, -math.inf)

    def _conditions(self, rows: Span, columns: Span) -> list[Value]:
        (before, after), keys = self.window, columns.positions
        diagonal = hlo.unsqueeze(rows.positions, 1)
        if self.diagonal is not None:
            diagonal = _along(rows.cut(self.diagonal, 1), ROWS)
        found = [] if before is None else [keys >= diagonal - before]
        found += [] if after is None else [keys <= diagonal + after]
        found += [] if rows.is_own is None else [hlo.unsqueeze(rows.is_own, 1)]
        found += [] if columns.is_own is None else [columns.is_own]
        if self.segments is not None:
            of_rows, of_columns = rows.cut(self.segments[0], 1), columns.cut(self.segments[1], 1)
            found.append(_along(of_rows, ROWS) == _along(of_columns, COLUMNS))
        return found

    def stream_positions(self, rows: Span) -> Value:
        """Where each row starts in the random stream, as `native_dropout` would count."""
        b, shape = self.q.builder, (*self.q.shape[:2], rows.positions.shape[0])
        head = (b.iota(shape, 0) * shape[1] + b.iota(shape, 1)).to(torch.int64)
        return (head * self.q.shape[2] + rows.positions.to(torch.int64)) * self.k.shape[2]

    def dropper(self, rows: Span, columns: Span) -> Callable[[Value], Value]:
        """It drops what `native_dropout` would drop from the whole matrix of weights."""
        if (dropout := self.dropout) is None:
            return lambda x: x
        starts = hlo.unsqueeze(self.stream_positions(rows), COLUMNS)
        bits, _ = hlo.random_bits_at(dropout.seed, starts, columns.positions)
        is_kept = (bits >> 8).to(torch.int32).to(torch.float32) * 2.0**-24 < 1 - dropout.rate
        gain = is_kept.to(self.dtype) * dropout.gain
        return lambda x: x * gain

    def along(self, grad: Value, saved: Saved, total_grad: Value | None) -> Value:
        """For each row, what the softmax's backward pass subtracts from its weights' gradients.

        `total_grad` is the gradient of the logarithm of the softmax's denominator.
        """
        along = hlo.sum(grad.to(self.dtype) * saved.out.to(self.dtype), [3])
        return hlo.unsqueeze(along if total_grad is None else along - total_grad, 3)


def _along(x: Value, dim: int) -> Value:
    """(batch, position), to broadcast against scores."""
    batch, length = x.shape
    return hlo.reshape(x, (batch, 1, length, 1) if dim == ROWS else (batch, 1, 1, length))


def or_else(x: Value, unwanted: float, fill: Operand) -> Value:
    return hlo.where(x == unwanted, fill, x)


def summed_like(grad: Value, mask: Value) -> Value:
    return hlo.sum(grad, [dim for dim in range(4) if is_one(mask.shape[dim])], keepdim=True)


class Whole:
    """Both passes compute the weights alike, so that within one step the two share them."""

    def __init__(self, a: Attention) -> None:
        rows, columns = (Span(a.q.builder.iota((x.shape[2],), 0)) for x in (a.q, a.k))
        scores = a.masked(a.scores(a.q, a.k), rows, columns)
        self.a, self.drop = a, a.dropper(rows, columns)
        self.top = or_else(hlo.amax(scores, [COLUMNS], keepdim=True), -math.inf, 0)
        weights = hlo.exp(scores - self.top)
        self.total = hlo.sum(weights, [COLUMNS], keepdim=True)
        self.weights = weights / or_else(self.total, 0, 1)

    def forward(self) -> Saved:
        a = self.a
        top, total = (hlo.reshape(x, a.q.shape[:3]) for x in (self.top, self.total))
        return Saved(a.by_rows(self.drop(self.weights), a.v, 2), top, total)

    def backward(
        self, grad: Value, saved: Saved, total_grad: Value | None, mask_learns: bool
    ) -> list[Value]:
        """The gradients of the queries, keys and values, and of a mask that learns."""
        a = self.a
        weights_grad = self.drop(a.by_rows(grad, a.v, 3))
        scores_grad = self.weights * (weights_grad - a.along(grad, saved, total_grad))
        scaled = scores_grad * a.scale
        return [
            a.by_rows(scaled, a.k, 2),
            a.by_columns(scaled, a.q),
            a.by_columns(self.drop(self.weights), grad),
            *([summed_like(scores_grad, a.mask)] if mask_learns and a.mask is not None else []),
        ]
