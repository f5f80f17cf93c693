"""Elementary functions of one operand, and the error functions."""

import math
from collections.abc import Callable

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.lowering.context import Context
from lazytpu.lowering.math.series import Approximation
from lazytpu.lowering.promotion import pointwise, wide
from lazytpu.lowering.registry import aten, rule

_FORMULAS: dict[str, Callable[[Value], Value]] = {
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "frac": lambda x: x - hlo.trunc(x),
    "sqrt": hlo.sqrt,
    "rsqrt": hlo.rsqrt,
    "exp": hlo.exp,
    "expm1": hlo.expm1,
    "exp2": lambda x: hlo.power(2, x),
    "log": hlo.log,
    "log1p": hlo.log1p,
    "sin": hlo.sin,
    "cos": hlo.cos,
    "tan": hlo.tan,
    "tanh": hlo.tanh,
    "sigmoid": hlo.logistic,
    "erf": hlo.erf,
    "erfc": hlo.erfc,
    "erfinv": hlo.erf_inv,
    "_conj_physical": hlo.conj,
    **{
        name: hlo.elementwise_op(f"chlo.{name}")
        for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")
    },
}
for _name, _formula in _FORMULAS.items():
    rule(getattr(aten, _name))(pointwise(_formula))


def _half_exp(x: Value) -> Value:
    """`exp(x) / 2`, finite wherever that is. XLA's `exp(x - log(2))` loses the last digits."""
    root = hlo.exp(x * 0.5)
    return root * 0.5 * root


@rule(aten.cosh, example=lambda: (torch.tensor([0.0, -1e-3, 64.0, -88.0]),))
@pointwise
def cosh(x: Value) -> Value:
    if x.dtype.is_complex:
        return hlo.elementwise_op("chlo.cosh")(x)
    half = _half_exp(hlo.absolute(x))
    return half + 0.25 / half


@rule(aten.sinh, example=lambda: (torch.tensor([0.0, -1e-3, 64.0, -88.0]),))
@pointwise
def sinh(x: Value) -> Value:
    plain = hlo.elementwise_op("chlo.sinh")(x)
    if x.dtype.is_complex:
        return plain
    half = _half_exp(hlo.absolute(x))
    return hlo.where(hlo.absolute(x) < 1, plain, hlo.copysign(half - 0.25 / half, x))


def _rounding(formula: Callable[[Value], Value]) -> Callable[..., Value]:
    return pointwise(lambda x: formula(x) if x.dtype.is_floating_point else x)


rule(aten.floor)(_rounding(hlo.floor))
rule(aten.ceil)(_rounding(hlo.ceil))
rule(aten.trunc)(_rounding(hlo.trunc))
rule(aten.round.default)(_rounding(hlo.round_to_even))


@rule(aten.round.decimals)
@pointwise
def round_to_decimals(x: Value, *, decimals: int) -> Value:
    scale = 10.0 ** abs(decimals)
    if not x.dtype.is_floating_point:
        return x
    if decimals < 0:
        return hlo.round_to_even(hlo.exact_divide(x, scale)) * scale
    return hlo.exact_divide(hlo.round_to_even(x * scale), scale)


def _logarithm(base: int) -> Callable[..., Value]:
    def formula(x: Value) -> Value:
        result = hlo.log(x) * (1 / math.log(base))
        if x.dtype.is_complex:
            return result
        # Programs take floor(log2(x)), so a power of the base must give a whole number.
        nearest = hlo.round_to_even(result)
        return hlo.where(hlo.power(base, nearest) == x, nearest, result)

    return pointwise(formula)


rule(aten.log2)(_logarithm(2))
rule(aten.log10)(_logarithm(10))


@rule(aten.frexp.Tensor, example=lambda: (torch.tensor([0.0, 1.0, -0.3, 1e30, math.inf]),))
def frexp(b: Context, x: Value) -> tuple[Value, Value]:
    x = wide(x)
    limits = torch.finfo(x.dtype)
    digits, bias = -round(math.log2(limits.eps)), -round(math.log2(limits.tiny))
    bits = hlo.bitcast(x, dtypes.SIGNED[x.dtype.itemsize])
    field, fraction = 2 * bias + 3, bits & (2**digits - 1)
    # XLA's float ops take a subnormal for zero. Its fraction, as a whole number, is normal.
    subnormal = (((bits >> digits) & field) == 0) & (fraction != 0)
    bits = hlo.where(
        subnormal, hlo.bitcast(fraction.to(x.dtype), bits.dtype) | (bits ^ fraction), bits
    )
    exponent = ((bits >> digits) & field) - bias
    exponent = hlo.where(hlo.is_finite(x) & ((bits << 1) != 0), exponent, 0)
    mantissa = hlo.bitcast(bits - (exponent << digits), x.dtype)
    return mantissa, hlo.where(subnormal, exponent - (bias + digits), exponent)


@rule(aten.abs)
def absolute(b: Context, x: Value) -> Value:
    return hlo.absolute(x)


@rule(aten.sign, aten.sgn)
@pointwise
def sign(x: Value) -> Value:
    if x.dtype.is_complex:
        return hlo.where(x == 0, 0, x / hlo.absolute(x).to(x.dtype))
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@rule(aten.angle)
def angle(b: Context, x: Value) -> Value:
    if x.dtype.is_complex:
        return hlo.atan2(hlo.imag(x), hlo.real(x))
    x = wide(x if dtypes.is_inexact(x.dtype) else x.to(b.result.dtype))
    return hlo.where(hlo.is_nan(x), x, (x < 0).to(x.dtype) * math.pi)


_ERFCX = Approximation(lambda t: torch.special.erfcx(2 / t - 2) / t, 0, 1)
"""By `t = 2 / (2 + x)`."""
_QUANTILE_TAIL = Approximation(
    lambda log: torch.special.ndtri(torch.exp(-torch.exp(2 * log) / 2)) / log.exp(), 0.5, 3.63
)
"""The quantile over `s = sqrt(-2 log p)`, by the logarithm of `s`."""


@rule(aten.special_erfcx)
@pointwise
def erfcx(x: Value) -> Value:
    t = 2 / (2 + hlo.absolute(x))
    positive = _ERFCX(t) * t
    return hlo.where(x < 0, 2 * hlo.exp(x * x) - positive, positive)


@rule(aten.special_ndtri)
@pointwise
def ndtri(p: Value) -> Value:
    smaller = hlo.minimum(p, 1 - p)
    s = hlo.sqrt(-2 * hlo.log(smaller))
    tail = hlo.where(smaller == 0, -math.inf, _QUANTILE_TAIL(hlo.log(s)) * s)
    middle = math.sqrt(2) * hlo.erf_inv(2 * p - 1)
    return hlo.where(smaller < 0.25, hlo.where(p < 0.5, tail, -tail), middle)
