"""Samplers of integers, permutations and categories."""

import math
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Scalar, Value
from lazytpu.ir.numbers import Number, apply
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.ops.random import open_uniform
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule


def _exact_up_to(dtype: torch.dtype) -> int:
    """The dtype holds every integer from 0 to this."""
    if dtype.is_floating_point:
        return round(2 / torch.finfo(dtype).eps)
    return 1 if dtype == torch.bool else torch.iinfo(dtype).max


def _toward_zero(number: int, dtype: torch.dtype) -> int:
    """The nearest integer that the float dtype holds, and that is no larger in magnitude."""
    dropped = max(abs(number).bit_length() - _exact_up_to(dtype).bit_length() + 1, 0)
    return (abs(number) >> dropped << dropped) * (-1 if number < 0 else 1)


def _below(b: Context, shape: tuple[int, ...], span: Number) -> Value:
    """The top half of `span` times 64 random bits. A remainder would be slow on a TPU."""
    high, low = (bits.to(torch.uint64) for bits in b.random_bits(shape))
    upper, lower = (b.value(n, torch.int64).to(torch.uint64) for n in (span // 2**32, span % 2**32))
    first = high * lower + (low * lower >> 32)
    second = low * upper + (first & 2**32 - 1)
    return (high * upper + (first >> 32) + (second >> 32)).to(torch.int64)


def _integers(b: Context, low: Scalar, high: Scalar) -> Value:
    (shape, dtype), low, high = b.result, Number.of(low), Number.of(high)
    message = "random_ expects 'from' to be less than 'to', but got from={} >= to={}"
    b.require(low < high, RuntimeError, message, low, high)
    limits: Any = torch.finfo if dtype.is_floating_point else torch.iinfo
    least, most = (0, 1) if dtype == torch.bool else (limits(dtype).min, limits(dtype).max)
    message = f"random_ expects its range to be within {dtype}'s, but got from={{}} and to={{}}"
    b.require((low >= least) & (high - 1 <= most), RuntimeError, message, low, high)
    drawn = _below(b, shape, high - low) + low
    if not dtype.is_floating_point:
        return drawn
    # Rounding must not leave the range.
    return hlo.clamp(drawn, *(apply(lambda n: _toward_zero(n, dtype), n) for n in (low, high - 1)))


@rule(aten.randint, moving=("low", "high"))
def randint(b: Context, *args: Any) -> Value:
    low, high, _size = (0, *args)[-3:]
    return _integers(b, low, high)


_LIKE = [
    getattr(aten.randint_like, name)
    for name in ("default", "generator", "low_dtype", "low_generator_dtype")
    if name in aten.randint_like.overloads()
]


@rule(aten.random, *_LIKE, moving=("low", "high", "from", "to"))
def random_like(b: Context, _x: Value, *bounds: Number | None) -> Value:
    low, high = (None, None, *bounds)[-2:]
    end = _exact_up_to(b.result.dtype) + 1
    return _integers(b, 0 if low is None else low, end if high is None else high)


@rule(aten.randperm)
def randperm(b: Context, length: int) -> Value:
    high, low = b.random_bits((length,))
    order = lines.positions(high, 0)
    if length < 2:
        return order
    keyed = [high, low, order]
    return hlo.sort(keyed, 0, lambda a, c, d, e, *_: hlo.where(a == c, d < e, a < c))[2]


@rule(aten.multinomial.default)
def multinomial(b: Context, weights: Value, count: int, replacement: bool) -> Value:
    weights, last = wide(weights), weights.rank - 1
    if count <= 0 or (count > weights.shape[-1] and not replacement):
        raise RuntimeError(f"cannot sample n_sample={count} from {weights.shape[-1]} categories")
    message = "probability tensor contains either `inf`, `nan` or element < 0"
    b.check(~((weights >= 0) & (weights < math.inf)), RuntimeError, message)
    message = "invalid multinomial distribution (sum of probabilities <= 0)"
    b.check(~hlo.any(weights > 0, [last]), RuntimeError, message)
    if count == 1 or not replacement:  # the Gumbel-max trick
        noise = hlo.log(-hlo.log(open_uniform(b, weights.shape, weights.dtype)))
        return lines.top(hlo.log(weights) - noise, count, last)[1]
    sums = lines.running_sum(weights / hlo.amax(weights, [last], keepdim=True), last)
    # Sums made by a tree can step up at a weight of zero, which must never be drawn.
    sums = lines.running_max(hlo.where(weights > 0, sums, 0), last)
    total = hlo.narrow(sums, last, sums.shape[-1] - 1, sums.shape[-1])
    drawn = lines.search(sums, open_uniform(b, b.result.shape, sums.dtype) * total, right=False)
    return hlo.minimum(drawn, sums.shape[-1] - 1)
