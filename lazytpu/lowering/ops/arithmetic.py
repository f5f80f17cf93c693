"""Arithmetic on two or three operands."""

import math
from functools import partial

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Scalar, Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number
from lazytpu.lowering.context import Context
from lazytpu.lowering.promotion import pointwise, wide
from lazytpu.lowering.registry import aten, override, rule


def scaled(x: Value, factor: Operand) -> Value:
    if not isinstance(factor, Value) and Number.of(factor).equals_constant(1):
        return x
    return x * factor


@rule(aten.add.Tensor, aten.add.Scalar)
@pointwise
def add(x: Value, y: Value, factor: Operand = 1, *, alpha: Scalar | None = None) -> Value:
    y = scaled(y, factor if alpha is None else alpha)
    return x | y if x.dtype == torch.bool else x + y


@override("cuda", aten.add.Tensor, aten.add.Scalar)
@override("tpu", aten.add.Tensor, aten.add.Scalar)
def add_halves(b: Context, x: Operand, y: Operand, alpha: Scalar = 1) -> Value:
    """It rounds as a sum in float32 does. Given that, XLA would all-reduce the sum in float32."""
    if b.result.dtype not in (torch.bfloat16, torch.float16):
        return NotImplemented
    if not (isinstance(x, Value) and isinstance(y, Value) and x.dtype == y.dtype == b.result.dtype):
        return NotImplemented
    return x + y if Number.of(alpha).equals_constant(1) else NotImplemented


@rule(aten.sub.Tensor, aten.sub.Scalar)
@pointwise
def sub(x: Value, y: Value, factor: Operand = 1, *, alpha: Scalar | None = None) -> Value:
    return x - scaled(y, factor if alpha is None else alpha)


@rule(aten.rsub)
@pointwise
def rsub(x: Value, y: Value, factor: Operand = 1, *, alpha: Scalar | None = None) -> Value:
    return y - scaled(x, factor if alpha is None else alpha)


def _nonzero_divisor(b: Context, x: Operand, y: Operand) -> tuple[Value, Value]:
    dtype = b.result.dtype
    if dtypes.is_inexact(dtype):
        dtype = dtypes.widened(dtype)
    elif isinstance(y, Value):
        if b.result.numel:
            b.check(y.to(dtype) == 0, RuntimeError, "ZeroDivisionError")
    elif b.result.numel:
        b.require(y != 0, RuntimeError, "ZeroDivisionError")
    dividend, divisor = b.align(b.value(x, dtype), b.value(y, dtype))
    return dividend, divisor


def _needs_wrapping(remainder: Value, divisor: Value) -> Value:
    return (remainder != 0) & ((remainder < 0) != (divisor < 0))


def _floor_divide(x: Value, y: Value) -> Value:
    remainder = x % y
    wraps = _needs_wrapping(remainder, y).to(x.dtype)
    if not x.dtype.is_floating_point:
        return x / y - wraps
    # Python's way: `floor(x / y)` is one too many when the quotient rounds up to a whole number.
    quotient = hlo.exact_divide(x - remainder, y) - wraps
    rounded = hlo.floor(quotient)
    rounded = hlo.where(quotient - rounded > 0.5, rounded + 1, rounded)
    plain = hlo.exact_divide(x, y)
    zero = hlo.copysign(x.builder.constant(0, x.dtype), plain)
    return hlo.where(y == 0, plain, hlo.where(quotient == 0, zero, rounded))


@rule(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(b: Context, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Value:
    x, y = _nonzero_divisor(b, x, y)
    if rounding_mode == "floor":
        return _floor_divide(x, y)
    quotient = hlo.exact_divide(x, y)
    if rounding_mode == "trunc" and x.dtype.is_floating_point:
        return hlo.trunc(wide(quotient.to(b.result.dtype)))
    return quotient


rule(aten.floor_divide.default, aten.floor_divide.Scalar)(partial(div, rounding_mode="floor"))


@rule(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(b: Context, x: Operand, y: Operand) -> Value:
    x, y = _nonzero_divisor(b, x, y)
    return x % y


@rule(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(b: Context, x: Operand, y: Operand) -> Value:
    x, y = _nonzero_divisor(b, x, y)
    rest = x % y
    return hlo.where(_needs_wrapping(rest, y), rest + y, rest)


def _integer_power(base: Value, exponent: Value) -> Value:
    """By squaring over every bit, so that it wraps as PyTorch does. XLA stops after six bits."""
    base, exponent = base.builder.align(base, exponent)
    one = base.builder.full(base.shape, 1, base.dtype)

    def step(_: Value, total: Value, square: Value, bits: Value) -> list[Value]:
        return [hlo.where((bits & 1) != 0, total * square, total), square * square, bits >> 1]

    total = hlo.for_loop(8 * base.dtype.itemsize, step, [one, base, exponent])[0]
    return hlo.where((exponent < 0) & (hlo.absolute(base) != 1), 0, total)


def power(base: Value, exponent: Value) -> Value:
    if base.dtype == torch.bool:
        return base | ~exponent
    if dtypes.is_integer(base.dtype):
        return _integer_power(base, exponent)
    return hlo.power(base, exponent)


rule(aten.pow.Tensor_Tensor, aten.pow.Scalar)(pointwise(power))


@rule(aten.pow.Tensor_Scalar)
def power_of_number(b: Context, x: Value, exponent: Number) -> Value:
    x = wide(x.to(b.result.dtype))
    if not dtypes.is_inexact(x.dtype):
        message = "Integers to negative integer powers are not allowed."
        b.require(exponent >= 0, RuntimeError, message)
    exponent = exponent.specialize()
    shortcuts = {
        0: lambda: b.full(x.shape, 1, x.dtype),
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
    }
    if dtypes.is_inexact(x.dtype):
        shortcuts |= {-1: lambda: 1 / x, -2: lambda: 1 / (x * x)}
        shortcuts |= {0.5: lambda: hlo.sqrt(x), -0.5: lambda: hlo.rsqrt(x)}  # type: ignore[dict-item]
    if exponent.is_constant and exponent.peek() in shortcuts:
        return shortcuts[exponent.peek()]()
    return power(x, b.value(exponent, x.dtype))


@rule(aten.addcmul.default)
@pointwise
def addcmul(x: Value, first: Value, second: Value, *, value: Number) -> Value:
    return x + scaled(first, value) * second


@rule(aten.addcdiv.default)
@pointwise
def addcdiv(x: Value, first: Value, second: Value, *, value: Number) -> Value:
    return x + scaled(first, value) / second


@rule(aten.lerp)
@pointwise
def lerp(start: Value, end: Value, weight: Value) -> Value:
    # From the nearer end, so that a weight of one gives `end` exactly.
    near_start = hlo.absolute(weight) < 0.5
    slope = hlo.where(near_start, weight, weight - 1)
    return hlo.where(near_start, start, end) + slope * (end - start)


@rule(aten.clamp)
@pointwise
def clamp(x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else hlo.maximum(x, low)
    return x if high is None else hlo.minimum(x, high)


@rule(aten.hypot, example=lambda: (torch.tensor([3e30, 0.0, -1.0]), torch.tensor([4e30, 0.0, 2.0])))
@pointwise
def hypot(x: Value, y: Value) -> Value:
    x, y = hlo.absolute(x), hlo.absolute(y)
    large, small = hlo.maximum(x, y), hlo.minimum(x, y)
    ratio = hlo.where(large == 0, 0, small / large)  # squares of the sides could overflow
    length = large * hlo.sqrt(1 + ratio * ratio)
    return hlo.where((x == math.inf) | (y == math.inf), math.inf, length)


@rule(aten.gcd.default, example=lambda: (torch.tensor([12, 0, -35]), torch.tensor([18, 5, 14])))
@pointwise
def gcd(x: Value, y: Value) -> Value:
    def step(low: Value, high: Value) -> list[Value]:
        return [hlo.where(low == 0, 0, high % low), hlo.where(low == 0, high, low)]

    pair = x.builder.align(hlo.absolute(x), hlo.absolute(y))
    return hlo.while_loop(lambda low, _: hlo.any(low, range(low.rank)), step, pair)[1]


def _in_range(shift: Value) -> Value:
    return (shift >= 0) & (shift < 8 * shift.dtype.itemsize)


@rule(aten.bitwise_left_shift, aten.__lshift__)
@pointwise
def shift_left(x: Value, shift: Value) -> Value:
    return hlo.where(_in_range(shift), x << shift, 0)


@rule(aten.bitwise_right_shift, aten.__rshift__)
@pointwise
def shift_right(x: Value, shift: Value) -> Value:
    if not x.dtype.is_signed:
        return hlo.where(_in_range(shift), x >> shift, 0)
    return hlo.shift_right_arithmetic(
        x, hlo.where(_in_range(shift), shift, 8 * x.dtype.itemsize - 1)
    )


rule(aten.mul.Tensor, aten.mul.Scalar)(pointwise(lambda x, y: x * y))
rule(aten.maximum, aten.clamp_min)(pointwise(hlo.maximum))
rule(aten.minimum, aten.clamp_max)(pointwise(hlo.minimum))
rule(aten.fmax)(pointwise(lambda x, y: hlo.where(hlo.is_nan(y) | (x > y), x, y)))
rule(aten.fmin)(pointwise(lambda x, y: hlo.where(hlo.is_nan(y) | (x < y), x, y)))
rule(aten.atan2)(pointwise(hlo.atan2))
rule(aten.copysign)(pointwise(hlo.copysign))
rule(aten.nextafter)(lambda b, x, y: hlo.next_after(x.to(b.result.dtype), y.to(b.result.dtype)))
rule(aten.complex)(lambda b, re, im: hlo.make_complex(re, im))
