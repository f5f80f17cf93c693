"""The gamma function's logarithm and its derivatives, zeta, and the incomplete integrals."""

import math
from collections.abc import Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering.context import Context
from lazytpu.lowering.math.series import iterate, polynomial
from lazytpu.lowering.promotion import pointwise, wide
from lazytpu.lowering.registry import aten, rule

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""The even Bernoulli numbers from the second on, for series that are used beyond `_FAR`."""
_FAR = 10
_HUGE = 1e5
"""From this shape on, the incomplete integrals would take too many terms."""

lgamma = hlo.elementwise_op("chlo.lgamma")
rule(aten.lgamma.default)(pointwise(lgamma))


def _is_whole(x: Value) -> Value:
    return x == hlo.floor(x)


def _digamma(x: Value) -> Value:
    """chlo's has NaN at zero, where eager has the limit from the side of the zero's sign."""
    pole = hlo.copysign(x.builder.constant(math.inf, x.dtype), -x)
    return hlo.where(x == 0, pole, x.builder.elementwise("chlo.digamma", x))


def _zeta(s: Value, q: Value) -> Value:
    """Hurwitz's function: the first terms one by one, and the rest by Euler and Maclaurin.

    `chlo.zeta` and `chlo.polygamma` always sum ten terms or so, which is far off for a `q` below
    about -8. In float32 they also lose a large `q` to underflow.
    """
    s, q = s.builder.align(s, q)
    pole, undefined = (q <= 0) & _is_whole(q), (q <= 0) & ~_is_whole(s)

    def add_term(k: Value, total: Value, _: Value) -> tuple[Value, Sequence[Value]]:
        return (k < _FAR) | (q + k < _FAR), [total + hlo.power(q + (k - 1), -s), q + k]

    total, far = iterate(~pole & ~undefined, add_term, [s.builder.constant(0, s.dtype), q])
    first = hlo.power(far, -s)
    tail, factor = far / (s - 1) + 0.5, s / far
    for k, number in enumerate(_BERNOULLI, 1):
        tail = tail + factor * (number / math.factorial(2 * k))
        factor = factor * ((s + (2 * k - 1)) / far) * ((s + 2 * k) / far)
    rest = hlo.where(first == 0, hlo.power(far, 1 - s) / (s - 1), first * tail)
    total = hlo.where(pole, math.inf, hlo.where(undefined, math.nan, total + rest))
    return hlo.where(s == 1, math.inf, hlo.where(s < 1, math.nan, total))


rule(aten.digamma)(pointwise(_digamma))
rule(aten.special_zeta)(pointwise(_zeta))


@rule(aten.polygamma)
def polygamma(b: Context, n: int, x: Value) -> Value:
    x = wide(x.to(b.result.dtype))
    if n == 0:
        return _digamma(x)
    order = b.constant(n + 1, x.dtype)
    if n > 1:
        return _zeta(order, x) * hlo.exp(b.constant(math.lgamma(n + 1), x.dtype)) * (-1) ** (n + 1)
    sine, mirrored = hlo.sin(math.pi * x), _zeta(order, hlo.where(x < 0.5, 1 - x, x))
    return hlo.where(x < 0.5, math.pi**2 / (sine * sine) - mirrored, mirrored)


def _log_ratio_deficit(a: Value, x: Value) -> Value:
    """`d - log(1 + d)` for `d = x / a - 1`, without the cancellation near zero."""
    d = (x - a) / a
    r = d / (2 + d)
    series = r * d - 2 * r * r * r * polynomial(r * r, [1 / (2 * k + 3) for k in range(16)])
    return hlo.where(hlo.absolute(d) < 0.5, series, d - hlo.log(x / a))


def _density(a: Value, x: Value) -> Value:
    """`x**a * exp(-x) / gamma(a)`."""
    stirling = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]
    exponent = -a * _log_ratio_deficit(a, x) - polynomial(1 / (a * a), stirling) / a
    large = hlo.sqrt(a / (2 * math.pi)) * hlo.exp(exponent)
    return hlo.where(a < _FAR, hlo.exp(a * hlo.log(x) - x - lgamma(a)), large)


def _lower_series(a: Value, x: Value, wanted: Value) -> Value:
    def add_term(k: Value, total: Value, term: Value) -> tuple[Value, Sequence[Value]]:
        term = term * x / (a + k)
        return term > total * (torch.finfo(a.dtype).eps / 4), [total + term, term]

    return iterate(wanted, add_term, [1 / a, 1 / a])[0]


def _upper_fraction(a: Value, x: Value, wanted: Value) -> Value:
    """Legendre's continued fraction, by Lentz's method."""

    def refine(k: Value, total: Value, c: Value, d: Value) -> tuple[Value, Sequence[Value]]:
        numerator, denominator = k * (a - k), x - a + (2 * k + 1)
        c, d = denominator + numerator / c, 1 / (denominator + numerator * d)
        moving = hlo.absolute(c * d - 1) > 2 * torch.finfo(a.dtype).eps
        return moving & (k < 4096), [total * c * d, c, d]

    first = 1 / (x - a + 1)
    return iterate(wanted, refine, [first, a.builder.constant(math.inf, a.dtype), first])[0]


def _incomplete(a: Value, x: Value, upper: bool) -> Value:
    """Computes the smaller of the two regularized integrals, and the other from it."""
    a, x = a.builder.align(a, x)
    ordinary = (a > 0) & (a < _HUGE) & (x > 0) & hlo.is_finite(x)
    beyond = (x > a) & (x > 1)
    parts = _upper_fraction(a, x, ordinary & beyond), _lower_series(a, x, ordinary & ~beyond)
    tail = _density(a, x) * hlo.where(beyond, *parts)

    # Temme's uniform expansion, to first order.
    deficit = _log_ratio_deficit(a, x)
    eta = hlo.minimum(hlo.sqrt(2 * deficit), 1) * hlo.sign(x - a)
    skew = polynomial(eta, [-1 / 3, 1 / 12, -2 / 135, 1 / 864]) * hlo.exp(-a * deficit)
    skew = hlo.where(beyond, skew, -skew) * hlo.rsqrt(2 * math.pi * a)
    tail = hlo.where(a < _HUGE, tail, 0.5 * hlo.erfc(hlo.sqrt(a * deficit)) + skew)

    all_below, all_above = (a == 0) | (x == math.inf), (x == 0) | (a == math.inf)
    result = hlo.where(beyond == upper, tail, 1 - tail)
    result = hlo.where(all_below, float(not upper), hlo.where(all_above, float(upper), result))
    return hlo.where((a < 0) | (x < 0) | ((a == x) & all_below), math.nan, result)


rule(aten.igamma)(pointwise(lambda a, x: _incomplete(a, x, upper=False)))
rule(aten.igammac)(pointwise(lambda a, x: _incomplete(a, x, upper=True)))
