"""Ops that act on each element. They broadcast, and take numbers beside a value."""

from collections.abc import Callable

import torch

from lazytpu.hlo.builder import Builder, broadcast_shapes
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import TensorType, dtypes


def _builder(*operands: Operand) -> Builder:
    return next(operand.builder for operand in operands if isinstance(operand, Value))


def elementwise_op(name: str) -> Callable[..., Value]:
    """The function for a `stablehlo.` or `chlo.` op whose result has its operands' type."""

    def emit(*operands: Operand) -> Value:
        return _builder(*operands).elementwise(name, *operands)

    return emit


atan2 = elementwise_op("stablehlo.atan2")
ceil = elementwise_op("stablehlo.ceil")
cos = elementwise_op("stablehlo.cosine")
erf = elementwise_op("chlo.erf")
erfc = elementwise_op("chlo.erfc")
erf_inv = elementwise_op("chlo.erf_inv")
exp = elementwise_op("stablehlo.exponential")
expm1 = elementwise_op("stablehlo.exponential_minus_one")
floor = elementwise_op("stablehlo.floor")
log = elementwise_op("stablehlo.log")
log1p = elementwise_op("stablehlo.log_plus_one")
logistic = elementwise_op("stablehlo.logistic")
maximum = elementwise_op("stablehlo.maximum")
minimum = elementwise_op("stablehlo.minimum")
next_after = elementwise_op("chlo.next_after")
power = elementwise_op("stablehlo.power")
round_to_even = elementwise_op("stablehlo.round_nearest_even")
rsqrt = elementwise_op("stablehlo.rsqrt")
shift_right_arithmetic = elementwise_op("stablehlo.shift_right_arithmetic")
sign = elementwise_op("stablehlo.sign")
sin = elementwise_op("stablehlo.sine")
sqrt = elementwise_op("stablehlo.sqrt")
tan = elementwise_op("stablehlo.tan")
tanh = elementwise_op("stablehlo.tanh")


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """At least one of the two choices must be a value."""
    b = condition.builder
    choices = b.align(if_true, if_false)
    shape = broadcast_shapes(condition.shape, choices[0].shape)
    values = [b.broadcast(value, shape) for value in (condition, *choices)]
    return b.emit("stablehlo.select", values, values[1].type)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def absolute(x: Value) -> Value:
    if x.dtype == torch.bool or not x.dtype.is_signed:
        return x
    return x.builder.elementwise("stablehlo.abs", x, dtype=x.dtype.to_real())


def is_nan(x: Value) -> Value:
    return x != x


def is_finite(x: Value) -> Value:
    return x.builder.elementwise("stablehlo.is_finite", x, dtype=torch.bool)


def real(x: Value) -> Value:
    return x.to(x.dtype.to_real())


def imag(x: Value) -> Value:
    return x.builder.elementwise("stablehlo.imag", x, dtype=x.dtype.to_real())


def make_complex(re: Value, im: Operand) -> Value:
    return re.builder.elementwise("stablehlo.complex", re, im, dtype=re.dtype.to_complex())


def conj(x: Value) -> Value:
    return make_complex(real(x), -imag(x)) if x.dtype.is_complex else x


def exact_divide(a: Value, b: Operand) -> Value:
    """`a / b`, rounded once.

    XLA turns division by a broadcast or a constant into multiplication by its reciprocal, after
    which `x / x.max()` can miss 1. A divisor that depends on `a` is left alone.
    """
    if not a.dtype.is_floating_point:
        return a / b
    return a / where(is_nan(a), a, b)


def bitcast(x: Value, dtype: torch.dtype) -> Value:
    """The same bits as another real dtype. A change of width adds or takes a last dimension."""
    if x.dtype == dtype:
        return x
    ratio, shape = x.dtype.itemsize // dtype.itemsize, x.shape
    shape = shape[:-1] if ratio == 0 else shape if ratio == 1 else (*shape, ratio)
    return x.builder.emit("stablehlo.bitcast_convert", [x], TensorType(shape, dtype))


def sign_bit(x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return x < 0
    return bitcast(x, dtypes.SIGNED[x.dtype.itemsize]) < 0


def copysign(magnitude: Value, sign_of: Value) -> Value:
    return where(sign_bit(sign_of), -absolute(magnitude), absolute(magnitude))


def trunc(x: Value) -> Value:
    return where(x < 0, ceil(x), floor(x))
