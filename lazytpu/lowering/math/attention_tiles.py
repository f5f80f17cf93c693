"""Attention one tile of scores at a time, with a running maximum, so that memory is linear.

Nothing is padded. The last tile is moved back until it fits, and hides what it shares with the one
before. So the instructions are the same at every length. Tiles that no query sees are skipped.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir.sizes import is_one
from lazytpu.lowering.math.attention import (
    COLUMNS,
    ROWS,
    Attention,
    Saved,
    Span,
    or_else,
    summed_like,
)

Body = Callable[..., Sequence[Value]]


class Modifier:
    """Changes each tile's scores. This one leaves them as they are.

    The loops carry its `state`, which it gets and gives with each tile.
    """

    def __init__(self) -> None:
        self.state: Sequence[Value] = []

    def forward(
        self, scores: Value, rows: Span, columns: Span, state: Sequence[Value]
    ) -> tuple[Value, Sequence[Value]]:
        return scores, state

    def backward(
        self, scores: Value, grad: Value, rows: Span, columns: Span, state: Sequence[Value]
    ) -> tuple[Value, Sequence[Value]]:
        """From the gradient of the changed scores, that of `scores`."""
        return grad, state

    def reach(self, rows: Value, columns: Value) -> Value | None:
        """Which tiles it leaves any score in, given the positions that each tile has."""
        return None


class _Axis:
    """The tiles along the queries or along the keys."""

    def __init__(self, x: Value, side: int) -> None:
        self.b, self.length = x.builder, x.shape[2]
        self.side = side if self.length >= side else self.length
        self.count = -(-self.length // self.side)

    def span(self, index: Value) -> Span:
        start = hlo.minimum(index * self.side, self.length - self.side)
        positions = self.b.iota((self.side,), 0) + start
        return Span(positions, start, positions >= index * self.side)

    def positions(self) -> Value:
        """Those of each tile."""
        grid = (self.count, self.side)
        starts = hlo.minimum(self.b.iota(grid, 0) * self.side, self.length - self.side)
        return starts + self.b.iota(grid, 1)


class Tiles:
    def __init__(self, a: Attention, side: int, modifier: Modifier | None = None) -> None:
        self.a, self.b, self.modifier = a, a.q.builder, modifier or Modifier()
        self.rows, self.columns = _Axis(a.q, side), _Axis(a.k, side)
        self.reach = self._reach()

    def forward(self) -> Saved:
        a, modifier = self.a, self.modifier
        for_each_tile = self._loop(self.reach, self.rows, self.columns, *a.window)

        def row_of_tiles(i: Value, *carried: Value) -> list[Value]:
            rows = dataclasses.replace(self.rows.span(i), is_own=None)
            q = rows.cut(a.q, ROWS)

            def tile(j: Value, out: Value, top: Value, total: Value, *state: Value) -> list[Value]:
                columns = self.columns.span(j)
                scores = a.scores(q, columns.cut(a.k, 2))
                scores, after = modifier.forward(scores, rows, columns, state)
                scores = a.masked(scores, rows, columns)
                new_top = hlo.maximum(top, hlo.amax(scores, [COLUMNS], keepdim=True))
                shift = or_else(new_top, -math.inf, 0)
                weights, decay = hlo.exp(scores - shift), hlo.exp(top - shift)
                total = total * decay + hlo.sum(weights, [COLUMNS], keepdim=True)
                added = a.by_rows(a.dropper(rows, columns)(weights), columns.cut(a.v, 2), 2)
                return [out * decay + added, new_top, total, *after]

            start = [self._full(q, a.v.shape[3], 0), self._full(q, 1, -math.inf)]
            start += [self._full(q, 1, 0), *carried[3:]]
            out, top, total, *state = for_each_tile(i, tile, start)
            parts = (out / or_else(total, 0, 1)).to(q.dtype), or_else(top, -math.inf, 0), total
            pairs = zip(carried, parts, strict=False)
            return [*(_update(x, part, rows) for x, part in pairs), *state]

        empty = [self._full(a.q, a.v.shape[3], 0).to(a.q.dtype), *[self._full(a.q, 1, 0)] * 2]
        out, top, total, *modifier.state = hlo.for_loop(
            self.rows.count, row_of_tiles, [*empty, *modifier.state]
        )
        return Saved(out, *(hlo.reshape(x, a.q.shape[:3]) for x in (top, total)))

    def backward(
        self, grad: Value, saved: Saved, total_grad: Value | None, mask_learns: bool
    ) -> list[Value]:
        """The gradients of the queries, keys and values, and of a mask that learns."""
        a, modifier = self.a, self.modifier
        top, share = (hlo.unsqueeze(x, 3) for x in (saved.top, 1 / or_else(saved.total, 0, 1)))
        by_row = [a.q, grad, a.along(grad, saved, total_grad), top, share]
        reach = None if self.reach is None else hlo.matrix_transpose(self.reach)
        for_each_tile = self._loop(reach, self.columns, self.rows, *a.window[::-1])
        masks = [a.mask] if mask_learns and a.mask is not None else []

        def column_of_tiles(j: Value, k_grads: Value, v_grads: Value, *rest: Value) -> list[Value]:
            columns = self.columns.span(j)
            k, v = (columns.cut(x, 2) for x in (a.k, a.v))

            def tile(
                i: Value, k_grad: Value, v_grad: Value, q_grads: Value, *others: Value
            ) -> list[Value]:
                rows, state = self.rows.span(i), others[len(masks) :]
                q, grad, along, top, share = (rows.cut(x, ROWS) for x in by_row)
                plain = a.scores(q, k)
                scores, after = modifier.forward(plain, rows, columns, state)
                weights = hlo.exp(a.masked(scores, rows, columns) - top) * share
                drop = a.dropper(rows, columns)
                scores_grad = weights * (drop(a.by_rows(grad, v, 3)) - along)
                mask_grads = [_added(x, scores_grad, rows, columns) for x in others[: len(masks)]]
                scores_grad, after = modifier.backward(plain, scores_grad, rows, columns, after)
                q_grad = rows.cut(q_grads, ROWS) + a.by_rows(scores_grad, k, 2)
                return [
                    k_grad + a.by_columns(q, scores_grad),
                    v_grad + a.by_columns(grad, drop(weights)),
                    _update(q_grads, q_grad, rows),
                    *mask_grads,
                    *after,
                ]

            # These two are summed transposed, so that no tile of scores has to be.
            start = [hlo.matrix_transpose(columns.cut(x, 2)) for x in (k_grads, v_grads)]
            k_grad, v_grad, *others = for_each_tile(j, tile, [*start, *rest])
            return [
                _update(k_grads, hlo.matrix_transpose(k_grad), columns),
                _update(v_grads, hlo.matrix_transpose(v_grad), columns),
                *others,
            ]

        zeros = [self.b.full(x.shape, 0, a.dtype) for x in (a.k, a.v, a.q, *masks)]
        k_grads, v_grads, q_grads, *others = hlo.for_loop(
            self.columns.count, column_of_tiles, [*zeros, *modifier.state]
        )
        modifier.state = others[len(masks) :]
        return [q_grads * a.scale, k_grads * a.scale, v_grads, *others[: len(masks)]]

    def _full(self, like: Value, width: int, fill: float) -> Value:
        return self.b.full((*like.shape[:3], width), fill, self.a.dtype)

    def _reach(self) -> Value | None:
        """Whether any row of the batch needs each tile. `None` if the window alone says so."""
        a, (before, after) = self.a, self.a.window
        rows, columns = self.rows.positions(), self.columns.positions()
        table = self.modifier.reach(rows, columns)
        if a.segments is None and a.diagonal is None:
            return table

        def bounds(tiles: Value, dim: int) -> list[Value]:
            return [hlo.unsqueeze(bound(tiles, [2]), dim) for bound in (hlo.amin, hlo.amax)]

        diagonal = hlo.unsqueeze(rows, 0) if a.diagonal is None else hlo.take(a.diagonal, rows, 1)
        (low, high), (first, last) = bounds(diagonal, 2), bounds(hlo.unsqueeze(columns, 0), 1)
        found = [self.b.full((1, self.rows.count, self.columns.count), True, torch.bool)]
        found += [] if before is None else [last >= low - before]
        found += [] if after is None else [first <= high + after]
        if a.segments is not None:
            low, high = bounds(hlo.take(a.segments[0], rows, 1), 2)
            first, last = bounds(hlo.take(a.segments[1], columns, 1), 1)
            found += [last >= low, first <= high]
        reach = hlo.any(functools.reduce(Value.__and__, found), [0])
        return reach if table is None else reach & table

    def _loop(
        self, reach: Value | None, outer: _Axis, inner: _Axis, before: int | None, after: int | None
    ) -> Callable[[Value, Body, Sequence[Value]], list[Value]]:
        """What runs a body on each of the inner tiles that one of the outer tiles meets."""
        if reach is not None:
            hidden, indices = (~reach).to(torch.int32), self.b.iota(reach.shape, 1)
            _, orders = hlo.sort([hidden, indices], 1, lambda x, y, *_: x < y)
            counts = hlo.sum(1 - hidden, [1])

        def by_table(index: Value, body: Body, state: Sequence[Value]) -> list[Value]:
            order, count = hlo.row(orders, index), hlo.row(counts, index)
            return hlo.for_loop(count, lambda n, *xs: body(hlo.row(order, n), *xs), state)

        def by_window(index: Value, body: Body, state: Sequence[Value]) -> list[Value]:
            start = hlo.minimum(index * outer.side, outer.length - outer.side)
            first: Operand = 0
            stop: Operand = inner.count
            if before is not None:
                first = hlo.maximum(start - before, 0) / inner.side
            if after is not None:
                stop = hlo.minimum((start + (outer.side - 1 + after)) / inner.side + 1, stop)
            return hlo.for_loop(stop, body, state, first)

        return by_window if reach is None else by_table


def _update(whole: Value, part: Value, span: Span) -> Value:
    assert span.start is not None
    return hlo.update_along(whole, part, 2, span.start)


def _added(whole: Value, part: Value, rows: Span, columns: Span) -> Value:
    """Adds a tile to the gradient of a mask, which may be the same for all rows or columns."""
    part = summed_like(part, whole)
    starts: list[Operand] = [0] * 4
    for dim, span in ((ROWS, rows), (COLUMNS, columns)):
        if span.start is not None and not is_one(whole.shape[dim]):
            starts[dim] = span.start
    return hlo.update_at(whole, hlo.slice_at(whole, starts, part.shape) + part, starts)
