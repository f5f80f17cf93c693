"""The tails of the normal distribution."""

import math

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering.math.series import Approximation
from lazytpu.lowering.promotion import pointwise
from lazytpu.lowering.registry import aten, rule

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
