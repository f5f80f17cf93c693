"""Attention one tile of scores at a time, with a running maximum, so that memory is linear.

Nothing is padded. The last tile is moved back until it fits, and hides what it shares with the one
before. So the instructions are the same at every length.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Scalar, Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number, apply

#: A CPU wants a tile that stays in its cache, and an accelerator few turns of the loop.
_SIDES, _USUAL_SIDE = {"cpu": 256}, 512
#: Dimensions, once the heads of the queries are split into those of the keys and their groups.
_ROWS, _COLUMNS = 3, 4
_FAR = 2**31 - 1


@dataclass(frozen=True)
class Dropout:
    rate: Number
    seed: Value
    """As `hlo.seed_of` gives it."""


@dataclass(frozen=True)
class _Span:
    """One tile's share of the queries or of the keys."""

    start: Value
    positions: Value
    marks: Value
    """The positions, with a sentinel that masks those which the previous tile has covered."""


class Tiles:
    def __init__(
        self,
        inputs: Sequence[Value],
        mask: Value | None,
        dropout: Dropout | None,
        causal: bool,
        scale: Scalar,
        precision: str,
        platform: str,
    ) -> None:
        q, self.k, self.v = inputs
        self.b, self.dtype, self.shape = q.builder, dtypes.widened(q.dtype), q.shape
        self.q, self.mask = self._grouped(q), None if mask is None else self._grouped(mask)
        self.dropout, self.causal, self.scale, self.precision = dropout, causal, scale, precision
        self.queries, self.keys = q.shape[2], self.k.shape[2]
        self.side = _SIDES.get(platform, _USUAL_SIDE)

    def forward(self) -> list[Value]:
        """The output, and each row's largest score and sum of weights. Hidden rows get 0, 0, 1."""

        def row_of_tiles(i: Value, *whole: Value) -> list[Value]:
            rows = self._span(i, self.queries, hidden=None)
            q = self._cut(self.q, _ROWS, rows)

            def tile(j: Value, out: Value, top: Value, total: Value) -> list[Value]:
                columns = self._span(j, self.keys, hidden=_FAR)
                scores = self._scores(q, self._cut(self.k, 2, columns), rows, columns)
                new_top = hlo.maximum(top, hlo.amax(scores, [_COLUMNS], keepdim=True))
                shift = hlo.where(new_top == -math.inf, 0, new_top)
                weights, decay = hlo.exp(scores - shift), hlo.exp(top - shift)
                total = total * decay + hlo.sum(weights, [_COLUMNS], keepdim=True)
                weights = self._dropper(rows, columns)(weights)
                added = self._dot(weights, self._cut(self.v, 2, columns), [_COLUMNS], [2])
                return [out * decay + added, new_top, total]

            count = self._count(self.keys)
            stop = hlo.minimum(i + 1, count) if self.causal else count
            start = [self._full(q, self.v.shape[3], 0), self._full(q, 1, -math.inf)]
            out, top, total = hlo.for_loop(stop, tile, [*start, self._full(q, 1, 0)])
            total = hlo.where(total == 0, 1, total)
            parts = (out / total).to(q.dtype), hlo.where(top == -math.inf, 0, top), total
            pairs = zip(whole, parts, strict=True)
            return [hlo.update_along(x, part, _ROWS, rows.start) for x, part in pairs]

        empty = [self._full(self.q, self.v.shape[3], 0, self.q.dtype)]
        empty += [self._full(self.q, 1, 0)] * 2
        out, *sums = hlo.for_loop(self._count(self.queries), row_of_tiles, empty)
        shape = self.shape[:3]
        return [hlo.reshape(out, (*shape, out.shape[4])), *(hlo.reshape(x, shape) for x in sums)]

    def backward(
        self, grad: Value, out: Value, top: Value, total: Value, mask_learns: bool
    ) -> list[Value]:
        """The gradients of the queries, keys and values, and of a mask that learns."""
        along = hlo.sum(grad.to(self.dtype) * out.to(self.dtype), [3], keepdim=True)
        saved = (grad, along, hlo.unsqueeze(top, 3), 1 / hlo.unsqueeze(total, 3))
        by_row = [self.q, *map(self._grouped, saved)]

        def column_of_tiles(j: Value, k_grads: Value, v_grads: Value, *rest: Value) -> list[Value]:
            columns = self._span(j, self.keys, hidden=_FAR)
            k, v = (self._cut(x, 2, columns) for x in (self.k, self.v))

            def tile(
                i: Value, k_grad: Value, v_grad: Value, q_grads: Value, *mask_grads: Value
            ) -> list[Value]:
                rows = self._span(i, self.queries, hidden=-1)
                q, grad, along, top, share = (self._cut(x, _ROWS, rows) for x in by_row)
                weights = hlo.exp(self._scores(q, k, rows, columns) - top) * share
                drop = self._dropper(rows, columns)
                scores_grad = weights * (drop(self._dot(grad, v, [4], [3])) - along)
                q_grad = self._cut(q_grads, _ROWS, rows) + self._dot(scores_grad, k, [4], [2])
                return [
                    k_grad + self._dot(q, scores_grad, [2, _ROWS], [2, _ROWS]),
                    v_grad + self._dot(grad, drop(weights), [2, _ROWS], [2, _ROWS]),
                    hlo.update_along(q_grads, q_grad, _ROWS, rows.start),
                    *(self._add_to_mask(x, scores_grad, rows, columns) for x in mask_grads),
                ]

            # These two are summed transposed, so that no tile of scores has to be.
            start = [hlo.matrix_transpose(self._cut(x, 2, columns)) for x in (k_grads, v_grads)]
            first, count = j if self.causal else 0, self._count(self.queries)
            k_grad, v_grad, *others = hlo.for_loop(count, tile, [*start, *rest], first)
            return [
                hlo.update_along(k_grads, hlo.matrix_transpose(k_grad), 2, columns.start),
                hlo.update_along(v_grads, hlo.matrix_transpose(v_grad), 2, columns.start),
                *others,
            ]

        learners = [self.k, self.v, self.q, *([self.mask] if mask_learns else [])]
        zeros = [self.b.full(x.shape, 0, self.dtype) for x in learners if x is not None]
        k_grads, v_grads, *grouped = hlo.for_loop(self._count(self.keys), column_of_tiles, zeros)
        q_grads, *mask_grads = (
            hlo.reshape(x, (x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])) for x in grouped
        )
        return [q_grads * self.scale, k_grads * self.scale, v_grads, *mask_grads]

    def _grouped(self, x: Value) -> Value:
        batch, heads, *rest = x.shape
        shared = min(heads, self.k.shape[1])
        return hlo.reshape(x, (batch, shared, heads // shared, *rest))

    def _count(self, length: int) -> int:
        return -(-length // self.side)

    def _full(
        self, like: Value, width: int, fill: float, dtype: torch.dtype | None = None
    ) -> Value:
        return self.b.full((*like.shape[:4], width), fill, dtype or self.dtype)

    def _span(self, index: Value, length: int, hidden: int | None) -> _Span:
        start = hlo.minimum(index * self.side, length - self.side)
        positions = self.b.iota((self.side,), 0) + start
        is_own = positions >= index * self.side
        marks = positions if hidden is None else hlo.where(is_own, positions, hidden)
        return _Span(start, positions, marks)

    def _cut(self, x: Value, dim: int, span: _Span) -> Value:
        return hlo.slice_along(x, dim, span.start, self.side)

    def _dot(self, x: Value, y: Value, x_dims: list[int], y_dims: list[int]) -> Value:
        batch = ([0, 1], [0, 1])
        x, y = x.to(self.q.dtype), y.to(self.q.dtype)
        return hlo.dot_general(x, y, (x_dims, y_dims), batch, self.precision)

    def _window(self, mask: Value, rows: _Span, columns: _Span) -> tuple[list[Operand], list[int]]:
        """Where a tile lies in a mask, which may be the same for all rows or for all columns."""
        starts: list[Operand] = [0] * mask.rank
        sizes = list(mask.shape)
        for dim, span in ((_ROWS, rows), (_COLUMNS, columns)):
            if sizes[dim] > 1:
                starts[dim], sizes[dim] = span.start, self.side
        return starts, sizes

    def _add_to_mask(self, whole: Value, part: Value, rows: _Span, columns: _Span) -> Value:
        starts, sizes = self._window(whole, rows, columns)
        part = hlo.sum(part, [dim for dim, size in enumerate(sizes) if size == 1], keepdim=True)
        return hlo.update_at(whole, hlo.slice_at(whole, starts, sizes) + part, starts)

    def _scores(self, q: Value, k: Value, rows: _Span, columns: _Span) -> Value:
        scores = self._dot(q, k, [4], [3]) * self.scale
        if self.mask is not None:
            mask = hlo.slice_at(self.mask, *self._window(self.mask, rows, columns))
            if mask.dtype == torch.bool:
                mask = hlo.where(mask, self.b.constant(0, self.dtype), -math.inf)
            scores = scores + mask.to(self.dtype)
        last = rows.marks if self.causal else hlo.where(rows.marks < 0, rows.marks, _FAR - 1)
        grid = (self.side, self.side)
        is_visible = self.b.broadcast(columns.marks, grid, [1]) <= self.b.broadcast(last, grid, [0])
        return hlo.where(is_visible, scores, -math.inf)

    def _dropper(self, rows: _Span, columns: _Span) -> Callable[[Value], Value]:
        """It drops what `native_dropout` would drop from the whole matrix of weights."""
        if self.dropout is None:
            return lambda x: x
        shape = (*self.q.shape[:3], self.side, 1)
        row = self.b.full(shape, 0, torch.int32)
        for dim in range(3):
            row = row * shape[dim] + self.b.iota(shape, dim)
        row = row.to(torch.int64) * self.queries
        row += (self.b.iota(shape, _ROWS) + rows.start).to(torch.int64)
        bits, _ = hlo.random_bits_at(self.dropout.seed, row * self.keys, columns.positions)
        rate = self.dropout.rate
        is_kept = (bits >> 8).to(torch.int32).to(torch.float32) * 2.0**-24 < 1 - rate
        gain = is_kept.to(self.dtype) * apply(lambda p: 1 / (1 - p) if p < 1 else 0.0, rate)
        return lambda x: x * gain
