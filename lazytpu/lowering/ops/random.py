"""Uniform, normal and Bernoulli samplers, and dropout."""

import math

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number, apply
from lazytpu.lowering.context import Context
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
