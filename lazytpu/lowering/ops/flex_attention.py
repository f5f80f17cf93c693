"""Attention in tiles, with traced functions of the scores and a table of the blocks in use."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import Function, dtypes
from lazytpu.ir.attention import FLEX, FLEX_BACKWARD
from lazytpu.ir.numbers import Number
from lazytpu.lowering.bodies import Runner
from lazytpu.lowering.context import Context
from lazytpu.lowering.math.attention import Saved, Span
from lazytpu.lowering.math.attention_tiles import Modifier, Tiles
from lazytpu.lowering.ops.attention import described, drawn_seed
from lazytpu.lowering.registry import rule


class _Bodies(Modifier):
    """Its state is the first failed check, and then the gradients of the captured tensors."""

    def __init__(
        self,
        b: Context,
        keys: int,
        forward: Function,
        captured: Sequence[Value],
        numbers: Sequence[Number],
        lists: Sequence[Value],
        block: Sequence[int],
        backward: Function | None = None,
    ) -> None:
        self.runner = Runner(b, numbers, seed=b.full((2,), 0, torch.int32))
        self._forward, self._backward, self._captured = forward, backward, captured
        grads = b.results[3:] if backward else []
        self.state = [*self.runner.no_failure, *(b.full(x, 0, dtypes.widened(t)) for x, t in grads)]
        self._block, self._table = block, None
        if lists:
            pairs = zip(lists[::2], lists[1::2], strict=True)
            tables = [_table(counts, columns, -(-keys // block[1])) for counts, columns in pairs]
            self._table = functools.reduce(operator.or_, tables)

    def forward(
        self, scores: Value, rows: Span, columns: Span, state: Sequence[Value]
    ) -> tuple[Value, Sequence[Value]]:
        inputs = [scores, rows.positions, columns.positions, *self._captured]
        (scores,), failure = self.runner.run(self._forward, inputs, 0, state[:2])
        if self._table is not None:
            listed = hlo.take(self._table, columns.positions / self._block[1], 3)
            scores = hlo.where(
                hlo.take(listed, rows.positions / self._block[0], 2), scores, -torch.inf
            )
        return scores, [*failure, *state[2:]]

    def backward(
        self, scores: Value, grad: Value, rows: Span, columns: Span, state: Sequence[Value]
    ) -> tuple[Value, Sequence[Value]]:
        assert self._backward is not None
        inputs = [scores, rows.positions, columns.positions, *self._captured, grad]
        (grad, *parts), failure = self.runner.run(self._backward, inputs, 0, state[:2])
        sums = (total + part.to(total.dtype) for total, part in zip(state[2:], parts, strict=True))
        return grad, [*failure, *sums]

    def reach(self, rows: Value, columns: Value) -> Value | None:
        if self._table is None:
            return None
        table = hlo.any(hlo.take(hlo.any(self._table, [0, 1]), rows / self._block[0], 0), [1])
        return hlo.any(hlo.take(table, columns / self._block[1], 1), [2])


def _table(counts: Value, columns: Value, width: int) -> Value:
    """Whether each block is among the first `counts` that its row lists."""
    b = columns.builder
    is_listed = b.iota(columns.shape, 3) < hlo.unsqueeze(counts, 3).to(torch.int32)
    empty = b.full((*columns.shape[:3], width), 0, torch.int32)
    return hlo.scatter_along(empty, columns, 3, is_listed.to(torch.int32), hlo.maximum) > 0


@rule(FLEX)
def flex(b: Context, arguments: Sequence[Any], modifier: Sequence[Any], side: int) -> list[Value]:
    seed = drawn_seed(b, arguments)
    a = described(b, seed, *arguments)
    bodies = _Bodies(b, a.k.shape[2], *modifier)
    saved = Tiles(a, side, bodies).forward()
    bodies.runner.finish(bodies.state)
    return [*saved, seed]


@rule(FLEX_BACKWARD)
def flex_backward(
    b: Context,
    arguments: Sequence[Any],
    modifier: Sequence[Any],
    side: int,
    backward: Function,
    grad: Value,
    total_grad: Value | None,
    saved: Sequence[Value],
) -> list[Value]:
    a = described(b, saved[3], *arguments)
    bodies = _Bodies(b, a.k.shape[2], *modifier, backward=backward)  # type: ignore[misc]
    grads = Tiles(a, side, bodies).backward(grad, Saved(*saved[:3]), total_grad, False)
    bodies.runner.finish(bodies.state[:2])
    return [*grads, *bodies.state[2:]]
