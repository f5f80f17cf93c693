"""`segment_reduce`, and its gradient."""

import math
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir.numbers import Number
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

_REDUCTIONS: dict[str, tuple[hlo.Combine, float]] = {
    **dict.fromkeys(("sum", "mean"), (Value.__add__, 0)),
    **dict.fromkeys(("max", "amax"), (hlo.maximum, -math.inf)),
    **dict.fromkeys(("min", "amin"), (hlo.minimum, math.inf)),
    "prod": (Value.__mul__, 1),
}


class _Segments:
    """Values here are (outer, place or segment, inner)."""

    def __init__(self, x: Value, lengths: Value | None, offsets: Value | None, axis: int) -> None:
        b, given, axis = x.builder, lengths if offsets is None else offsets, axis % max(x.rank, 1)
        if given is None or not x.rank or given.shape[:-1] != x.shape[:axis] or not given.rank:
            raise RuntimeError("segment_reduce: lengths or offsets must end at the reduced axis")
        if given.dtype not in (torch.int32, torch.int64) or not x.dtype.is_floating_point:
            raise RuntimeError(f"segment_reduce is not implemented for {x.dtype} by {given.dtype}")
        self._outer, self._inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        size = x.shape[axis]
        edges = hlo.reshape(given, (self._outer, given.shape[-1])).to(hlo.index_dtype(size))
        if offsets is None:
            edges = hlo.pad_dim(lines.running_sum(edges, 1), 1, 1, 0)
        self.count = edges.shape[1] - 1
        ends, starts = hlo.narrow(edges, 1, 1, self.count + 1), hlo.narrow(edges, 1, 0, self.count)
        self.lengths, self.x = hlo.unsqueeze(ends - starts, 2), self.folded(x, size)
        places = b.iota((self._outer, size), 1, edges.dtype)
        self._index = [b.iota(places.shape, 0), lines.search(edges, places, right=True) - 1]

    def folded(self, x: Value, size: int) -> Value:
        return hlo.reshape(wide(x), (self._outer, size, self._inner))

    def reduce(self, x: Value, start: Operand = 0, combine: hlo.Combine = Value.__add__) -> Value:
        totals = x.builder.full((self._outer, self.count, self._inner), start, x.dtype)
        return hlo.scatter(totals, self._index, [0, 1], x, combine)

    def spread(self, totals: Value) -> Value:
        """Each place gets its segment's value, or zero if it is in none."""
        inside = (self._index[1] >= 0) & (self._index[1] < self.count)
        return hlo.where(hlo.unsqueeze(inside, 2), hlo.gather(totals, self._index, [0, 1]), 0)


def _reduction(how: str, initial: Number | None) -> tuple[Operand, hlo.Combine]:
    if how not in _REDUCTIONS:
        raise RuntimeError(
            f"reduce argument must be either sum, prod, mean, amax or amin, got {how}"
        )
    combine, identity = _REDUCTIONS[how]
    return identity if initial is None else initial, combine


@rule(aten.segment_reduce.default)
def segment_reduce(b: Context, x: Value, how: str, **given: Any) -> Value:
    s = _Segments(x, given["lengths"], given["offsets"], given["axis"])
    if given["offsets"] is None and not given["unsafe"]:
        bad = (s.lengths < 0) | (hlo.sum(s.lengths, [1], keepdim=True) != s.x.shape[1])
        message = "segment_reduce(): lengths must not be negative, and must sum to data.size(axis)"
        b.check(bad, RuntimeError, message)
    total = s.reduce(s.x, *_reduction(how, given["initial"]))
    if how == "mean":
        divisor = s.lengths if given["initial"] is None else hlo.maximum(s.lengths, 1)
        total = total / divisor.to(total.dtype)
    return hlo.reshape(total, b.result.shape)


@rule(aten._segment_reduce_backward.default)
def segment_reduce_backward(
    b: Context, grad: Value, out: Value, x: Value, how: str, **given: Any
) -> Value:
    s = _Segments(x, given["lengths"], given["offsets"], given["axis"])
    grad, out, x = s.folded(grad, s.count), s.spread(s.folded(out, s.count)), s.x
    grad = s.spread(grad / s.lengths.to(grad.dtype) if how == "mean" else grad)
    if how == "prod":
        # Where an element cannot be divided out, the product of the others is put together.
        is_odd = (x == 0) | hlo.is_nan(x)
        rest = s.spread(s.reduce(hlo.where(is_odd, 1, x), *_reduction(how, given["initial"])))
        for marks, factor in ((x == 0, 0), (hlo.is_nan(x), math.nan)):
            own = marks.to(torch.int32)
            rest = hlo.where(s.spread(s.reduce(own)) > own, rest * factor, rest)
        grad = hlo.where(is_odd, grad * rest, grad * out / x)
    elif how not in ("sum", "mean"):
        wins = (x == out) | hlo.is_nan(x)
        winners = s.spread(s.reduce(wins.to(x.dtype)))
        # The CPU shares out only a positive gradient among equal elements.
        grad = hlo.where(wins, hlo.where(grad > 0, grad / winners, grad), 0)
    return hlo.reshape(grad, b.result.shape)
