"""Samplers of the other distributions: by a formula where there is one, or else by rejection."""

import math
from collections.abc import Callable

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number, apply
from lazytpu.lowering.context import Context
from lazytpu.lowering.ops.random import normal, open_uniform
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

#: Each round accepts most proposals, so only a NaN parameter lasts this long.
_MOST_ROUNDS = 64
#: Below this mean, a count is drawn by adding up its probabilities, of which so many matter.
_SMALL_MEAN, _SMALL_COUNTS = 10, 64


def _unit(b: Context, x: Value) -> Value:
    return open_uniform(b, x.shape, x.dtype if x.dtype.is_floating_point else torch.float32)


@rule(aten.exponential.default)
def exponential(b: Context, x: Value, rate: Number) -> Value:
    b.require(rate > 0, RuntimeError, "exponential_ expects lambda > 0.0, but found {}", rate)
    return -hlo.log(_unit(b, x)) / rate


@rule(aten.geometric.default)
def geometric(b: Context, x: Value, p: Number) -> Value:
    b.require((p > 0) & (p < 1), RuntimeError, "geometric_ expects p in (0, 1), but got p={}", p)
    return hlo.ceil(hlo.log(_unit(b, x)) / apply(lambda q: math.log1p(-q) if q < 1 else 1.0, p))


@rule(aten.cauchy.default)
def cauchy(b: Context, x: Value, median: Number, sigma: Number) -> Value:
    b.require(sigma > 0, RuntimeError, "cauchy_ expects sigma > 0.0, but found sigma={}", sigma)
    return hlo.tan((_unit(b, x) - 0.5) * math.pi) * sigma + median


@rule(aten.log_normal.default)
def log_normal(b: Context, x: Value, mean: Number, std: Number) -> Value:
    b.require(std > 0, RuntimeError, "log_normal_ expects std > 0.0, but found std={}", std)
    return hlo.exp(normal(b, x.shape, x.dtype) * std + mean)


def _by_rejection(b: Context, like: Value, propose: Callable[..., tuple[Value, Value]]) -> Value:
    """`propose` turns two uniform values into a candidate, and says whether it is accepted."""
    key, digits = b.random_bits(like.shape), 32 if like.dtype == torch.float64 else 23

    def attempt(i: Value, kept: Value, done: Value) -> list[Value]:
        bits = hlo.threefry(key, i, i)
        uniforms = (((part >> 32 - digits).to(like.dtype) + 0.5) * 2.0**-digits for part in bits)
        candidate, accepted = propose(*uniforms)
        return [i + 1, hlo.where(done, kept, candidate), done | accepted]

    return hlo.while_loop(
        lambda i, _, done: (i < _MOST_ROUNDS) & ~hlo.all(done, range(done.rank)),
        attempt,
        [b.constant(0, torch.uint32), like, b.full(like.shape, False, torch.bool)],
    )[1]


def _log_gamma_sample(b: Context, shape: Value) -> Value:
    """Marsaglia and Tsang's method. A logarithm, because small shapes give tiny samples."""
    small = shape < 1
    d = hlo.where(small, shape + 1, shape) - 1 / 3

    def propose(u: Value, v: Value) -> tuple[Value, Value]:
        x = hlo.erf_inv(u * 2 - 1) * math.sqrt(2)
        step = x * hlo.rsqrt(d * 9)
        log_cube = hlo.log1p(step) * 3
        bound = x * x * 0.5 + d * (log_cube - hlo.expm1(log_cube))
        return hlo.log(d) + log_cube, (step > -1) & (hlo.log(v) < bound)

    return _by_rejection(b, d, propose) + hlo.where(small, hlo.log(_unit(b, d)) / shape, 0)


@rule(aten._standard_gamma.default)
def gamma(b: Context, shape: Value, _generator: None) -> Value:
    return hlo.maximum(hlo.exp(_log_gamma_sample(b, wide(shape))), torch.finfo(shape.dtype).tiny)


@rule(aten._sample_dirichlet.default)
def dirichlet(b: Context, concentration: Value, _generator: None) -> Value:
    logs, limits = _log_gamma_sample(b, wide(concentration)), torch.finfo(concentration.dtype)
    last = range(logs.rank)[-1:]
    shares = hlo.exp(logs - hlo.amax(logs, last, keepdim=True))
    return hlo.clamp(shares / hlo.sum(shares, last, keepdim=True), limits.tiny, 1 - limits.eps / 2)


def _log_poisson(k: Value, mean: Value) -> Value:
    """By Stirling's series, in a form whose large terms do not cancel."""
    r = 1 / k
    correction = r * (1 / 12 - r * r * (1 / 360 - r * r / 1260))
    deviance = k * hlo.log1p((k - mean) / mean) - (k - mean)
    return hlo.where(k == 0, -mean, -deviance - hlo.log(k * (2 * math.pi)) * 0.5 - correction)


def _by_inversion(b: Context, first: Value, ratio: Callable[[Value], Value]) -> Value:
    """`first` is the probability of 0, and `ratio(k)` that of `k + 1` over that of `k`."""

    def count(i: Value, k: Value, rest: Value, probability: Value) -> list[Value]:
        following = probability * ratio(i.to(first.dtype))
        # The last test keeps a sum that rounds to below 1 from running on.
        beyond = (rest > probability) & (following > torch.finfo(first.dtype).eps / 16)
        return [k + beyond.to(k.dtype), rest - probability, following]

    start = [b.full(first.shape, 0, first.dtype), _unit(b, first), first]
    return hlo.for_loop(_SMALL_COUNTS, count, start)[0]


def _transformed(u: Value, a: Value, width: Value, centre: Value) -> tuple[Value, Value]:
    """Hörmann's transformed rejection: a candidate, and the slope of the map that gave it."""
    u = u - 0.5
    margin = 0.5 - hlo.absolute(u)
    return hlo.floor((a * 2 / margin + width) * u + centre), a / (margin * margin) + width


@rule(aten.poisson.default)
def poisson(b: Context, rate: Value, _generator: None) -> Value:
    rate = wide(rate)
    b.check(~(rate >= 0), RuntimeError, "invalid Poisson rate, expected rate to be non-negative")
    mean = hlo.maximum(rate, _SMALL_MEAN)
    width = hlo.sqrt(mean) * 2.53 + 0.931

    def propose(u: Value, v: Value) -> tuple[Value, Value]:
        k, slope = _transformed(u, width * 0.02483 - 0.059, width, mean + 0.43)
        height = hlo.log(v * (1.1239 + 1.1328 / (width - 3.4)) / slope)
        return k, (k >= 0) & (height <= _log_poisson(k, mean))

    few = _by_inversion(b, hlo.exp(-rate), lambda k: rate / (k + 1))
    return hlo.where(rate < _SMALL_MEAN, few, _by_rejection(b, mean, propose))


@rule(aten.binomial.default)
def binomial(b: Context, trials: Value, chance: Value, _generator: None) -> Value:
    dtype = dtypes.widened(b.result.dtype)
    trials, chance = (b.full(b.result.shape, x, dtype) for x in (trials, chance))
    trials, rarer = hlo.maximum(trials, 0), hlo.maximum(hlo.minimum(chance, 1 - chance), 0)
    small = ~(trials * rarer >= _SMALL_MEAN)
    n, p = hlo.where(small, 2 * _SMALL_MEAN, trials), hlo.where(small, 0.5, rarer)
    spread = hlo.sqrt(n * p * (1 - p))
    width = spread * 2.53 + 1.15

    def log_weight(k: Value) -> Value:
        return _log_poisson(k, n * p) + _log_poisson(n - k, n * (1 - p))

    def propose(u: Value, v: Value) -> tuple[Value, Value]:
        k, slope = _transformed(u, width * 0.0248 + p * 0.01 - 0.0873, width, n * p + 0.5)
        height = hlo.log(v * (2.83 + 5.1 / width) * spread / slope)
        bound = log_weight(k) - log_weight(hlo.floor((n + 1) * p))
        return k, (k >= 0) & (k <= n) & (height <= bound)

    none = hlo.exp(trials * hlo.log1p(-rarer))
    few = _by_inversion(b, none, lambda k: (trials - k) / (k + 1) * rarer / (1 - rarer))
    count = hlo.where(small, few, _by_rejection(b, n, propose))
    return hlo.where(hlo.is_nan(chance), chance, hlo.where(chance > 0.5, trials - count, count))
