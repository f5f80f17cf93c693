"""Samplers of uniform and normal numbers, integers, permutations and categories, and dropout."""

import math
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Scalar, Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number, apply
from lazytpu.ir.sizes import is_one
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule


def uniform(b: Context, shape: tuple[int, ...], dtype: torch.dtype) -> Value:
    """In [0, 1), on a grid that `dtype` holds exactly. Half types come back in float32."""
    if dtype.is_complex:
        return hlo.make_complex(*(uniform(b, shape, dtype.to_real()) for _ in range(2)))
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    high, low = b.random_bits(shape)
    if digits > 32:
        top = high.to(dtype) * 2.0**-32
        return top + (low >> (64 - digits)).to(dtype) * 2.0**-digits
    return (high >> (32 - digits)).to(torch.int32).to(torch.float32) * 2.0**-digits


def open_uniform(b: Context, shape: tuple[int, ...], dtype: torch.dtype) -> Value:
    """In (0, 1), in the dtype that `dtype` is computed in."""
    dtype = dtypes.widened(dtype)
    return hlo.maximum(uniform(b, shape, dtype), torch.finfo(dtype).eps / 4)


def normal(b: Context, shape: tuple[int, ...], dtype: torch.dtype) -> Value:
    if dtype.is_complex:
        parts = (normal(b, shape, dtype.to_real()) * math.sqrt(0.5) for _ in range(2))
        return hlo.make_complex(*parts)
    dtype = dtypes.widened(dtype)
    centred = uniform(b, shape, dtype) * 2 - (1 - torch.finfo(dtype).eps / 2)
    return hlo.erf_inv(centred) * math.sqrt(2)


def bernoulli(b: Context, shape: tuple[int, ...], p: Operand) -> Value:
    dtype = torch.float64 if isinstance(p, Value) and p.dtype == torch.float64 else torch.float32
    return uniform(b, shape, dtype) < b.value(p, dtype)


rule(aten.rand.default, aten.rand.generator, aten.rand_like)(lambda b, *_: uniform(b, *b.result))
rule(aten.randn.default, aten.randn.generator, aten.randn_like)(lambda b, *_: normal(b, *b.result))


@rule(aten.uniform)
def uniform_between(b: Context, x: Value, low: Number, high: Number) -> Value:
    message = "uniform_ expects to return a [from, to) range, but found from={} > to={}"
    b.require(low <= high, RuntimeError, message, low, high)
    real = x.dtype.to_real()

    def sample() -> Value:
        drawn = (uniform(b, x.shape, real) * (high - low) + low).to(real)
        return hlo.where(drawn == high, low, drawn)  # rounding can reach the open end

    return hlo.make_complex(sample(), sample()) if x.dtype.is_complex else sample()


def _scaled_normal(b: Context, mean: Operand, std: Operand) -> Value:
    if isinstance(std, Value):
        b.check(~(std >= 0), RuntimeError, "normal expects all elements of std >= 0.0")
    else:
        std = Number.of(std)
        b.require(std >= 0, RuntimeError, "normal expects std >= 0.0, but found std {}", std)
    drawn = normal(b, *b.result)
    if drawn.dtype.is_complex and not isinstance(mean, Value):
        mean = mean * (1 + 1j)  # PyTorch gives each part that mean
    return drawn * b.value(std, drawn.dtype) + b.value(mean, drawn.dtype)


rule(aten.normal)(lambda b, mean, std, *_: _scaled_normal(b, mean, std))
rule(aten.normal_functional)(lambda b, x, mean, std: _scaled_normal(b, mean, std))


@rule(aten.bernoulli)
def bernoulli_like(b: Context, x: Value, p: Operand | None = None) -> Value:
    p, message = x if p is None else p, "bernoulli expects p to be in [0, 1]"
    if isinstance(p, Value):
        b.check(~((p >= 0) & (p <= 1)), RuntimeError, message)
    else:
        p = Number.of(p)
        b.require((p >= 0) & (p <= 1), RuntimeError, f"{message}, but got p={{}}", p)
    return bernoulli(b, x.shape, p)


@rule(aten.native_dropout)
def dropout(b: Context, x: Value, p: Number, training: bool | None) -> tuple[Value, Value]:
    if training is False:
        return x, b.full(x.shape, True, torch.bool)
    b.require((p >= 0) & (p <= 1), RuntimeError, "dropout probability {} is not in [0, 1]", p)
    kept = bernoulli(b, x.shape, 1 - p)
    return dropout_backward(b, x, kept, apply(lambda q: 1 / (1 - q) if q < 1 else 0.0, p)), kept


@rule(aten.native_dropout_backward)
def dropout_backward(b: Context, grad: Value, kept: Value, scale: Number) -> Value:
    grad = wide(grad.to(b.result.dtype))
    return grad * (kept.to(grad.dtype) * scale)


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
    if length == 0 or is_one(length):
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
