"""Bessel functions of orders zero and one, and Airy's function.

Each is split into a known factor or singularity, and a smooth rest that is approximated.
"""

import math
from collections.abc import Callable

import torch
from torch import special

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering.math.series import Approximation, polynomial
from lazytpu.lowering.promotion import pointwise
from lazytpu.lowering.registry import aten, rule

Formula = Callable[[Value], Value]
Exact = Callable[[torch.Tensor], torch.Tensor]


def _register(formula: Formula, *names: str) -> None:
    rule(*(getattr(aten, name) for name in names))(pointwise(formula))


def _in_squares(exact: Exact, limit: float) -> Formula:
    """An even function, up to `limit`."""
    series = Approximation(lambda square: exact(square.sqrt()), 0, limit * limit)
    return lambda x: series(x * x)


def _decaying(exact: Exact, start: float) -> Formula:
    """A function that falls like `1 / sqrt(x)`, from `start` on."""
    series = Approximation(lambda inverse: exact(1 / inverse) * inverse.rsqrt(), 0, 1 / start)
    return lambda x: series(1 / x) * hlo.rsqrt(x)


def _define_modified(order: int) -> None:
    names = ("i{}e", "modified_bessel_k{}", "scaled_modified_bessel_k{}")
    scaled_i, exact_k, scaled_k = (getattr(special, name.format(order)) for name in names)

    def exact_i(x: torch.Tensor) -> torch.Tensor:
        return scaled_i(x) * x.exp()

    def times_power(y: Value, x: Value) -> Value:
        return y * x if order else y

    near_i = Approximation(lambda x: scaled_i(x) / x**order * (1 + x) ** (order + 0.5), 0, 8)
    far_i, far_k = _decaying(scaled_i, 8), _decaying(scaled_k, 2)
    sign = (-1) ** order
    smooth_k = _in_squares(lambda x: (exact_k(x) + sign * x.log() * exact_i(x)) * x**order, 2)

    def i_scaled(x: Value) -> Value:
        size = hlo.absolute(x)
        near = times_power(near_i(size) * hlo.rsqrt(1 + size), size / (1 + size))
        result = hlo.where(size <= 8, near, far_i(size))
        return hlo.copysign(result, x) if order else result

    def i(x: Value) -> Value:
        return i_scaled(x) * hlo.exp(hlo.absolute(x))

    def near_k(x: Value) -> Value:
        smooth = smooth_k(x) / x if order else smooth_k(x)
        return hlo.where(x == 0, math.inf, smooth - sign * hlo.log(x) * i(x))

    _register(i_scaled, f"special_i{order}e")
    _register(i, "special_i1" if order else "i0", f"special_modified_bessel_i{order}")
    _register(
        lambda x: hlo.where(x <= 2, near_k(x), far_k(x) * hlo.exp(-x)),
        f"special_modified_bessel_k{order}",
    )
    _register(
        lambda x: hlo.where(x <= 2, near_k(x) * hlo.exp(x), far_k(x)),
        f"special_scaled_modified_bessel_k{order}",
    )


def _define_oscillating(order: int) -> None:
    exact_j, exact_y = (getattr(special, f"bessel_{kind}{order}") for kind in "jy")
    limit, lag = 5, (2 * order + 1) * math.pi / 4

    def envelope(x: torch.Tensor) -> torch.Tensor:
        return torch.complex(exact_j(x), exact_y(x)) * torch.exp(-1j * (x - lag))

    near_j = _in_squares(lambda x: exact_j(x) / x**order, limit)
    near_y = _in_squares(
        lambda x: (exact_y(x) - 2 / math.pi * x.log() * exact_j(x)) * x**order, limit
    )
    p = _decaying(lambda x: envelope(x).real, limit)
    q = _decaying(lambda x: envelope(x).imag, limit)

    def j(x: Value) -> Value:
        size = hlo.absolute(x)
        far = p(size) * hlo.cos(size - lag) - q(size) * hlo.sin(size - lag)
        if order:
            return hlo.where(size <= limit, near_j(x) * x, far * hlo.sign(x))
        return hlo.where(size <= limit, near_j(x), far)

    def y(x: Value) -> Value:
        near = (near_y(x) / x if order else near_y(x)) + 2 / math.pi * hlo.log(x) * j(x)
        far = p(x) * hlo.sin(x - lag) + q(x) * hlo.cos(x - lag)
        return hlo.where(x == 0, -math.inf, hlo.where(x <= limit, near, far))

    _register(j, f"special_bessel_j{order}")
    _register(y, f"special_bessel_y{order}")


for _order in (0, 1):
    _define_modified(_order)
    _define_oscillating(_order)


@rule(aten.special_spherical_bessel_j0)
@pointwise
def spherical_j0(x: Value) -> Value:
    return hlo.where(x == 0, 1, hlo.where(hlo.absolute(x) == math.inf, 0, hlo.sin(x) / x))


def _airy_without_decay(log: torch.Tensor) -> torch.Tensor:
    return special.airy_ai(log.exp()) * torch.exp(2 / 3 * (1.5 * log).exp() + log / 4)


_AIRY_SEAM = -2.09
"""PyTorch changes formula here, and its two differ in the sixth digit."""
_AIRY_NEAR_LEFT = Approximation(special.airy_ai, -8, _AIRY_SEAM)
_AIRY_MIDDLE = Approximation(special.airy_ai, _AIRY_SEAM, 2)
_AIRY_RIGHT = Approximation(_airy_without_decay, math.log(2), math.log(100))
_AIRY_LEFT = [
    (-1) ** (k // 2) * math.prod(range(2 * k + 1, 6 * k, 2)) / (216**k * math.factorial(k))
    for k in range(16)
]
"""The asymptotic series in 1 / phase. The even terms go with a cosine and the odd with a sine."""


@rule(aten.special_airy_ai)
@pointwise
def airy_ai(x: Value) -> Value:
    root = hlo.sqrt(hlo.absolute(x))
    phase, fall = 2 * hlo.absolute(x) * root / 3, hlo.rsqrt(root)
    right = _AIRY_RIGHT(hlo.log(hlo.minimum(x, 100))) * hlo.exp(-phase) * fall
    even, odd = (polynomial(1 / (phase * phase), _AIRY_LEFT[start::2]) for start in (0, 1))
    waves = even * hlo.sin(phase + math.pi / 4) - odd / phase * hlo.cos(phase + math.pi / 4)
    rest = hlo.where(x < _AIRY_SEAM, _AIRY_NEAR_LEFT(x), _AIRY_MIDDLE(x))
    rest = hlo.where(x < -8, waves * fall / math.sqrt(math.pi), rest)
    return hlo.where(x == math.inf, math.nan, hlo.where(x > 2, right, rest))
