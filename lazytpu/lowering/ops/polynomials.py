"""The classical orthogonal polynomials, whose degree may differ from element to element."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering.math.series import iterate
from lazytpu.lowering.promotion import pointwise
from lazytpu.lowering.registry import aten, rule

Recurrence = Callable[[Value, Value, Value], Value]
"""From `k` and the polynomials of degrees `k` and `k - 1`, the next one."""


def _recur(n: Value, first: Value, following: Recurrence, known: Value, answer: Value) -> Value:
    """The polynomial of degree `n`, or `answer` where that is `known` without the loop."""

    def step(k: Value, current: Value, previous: Value) -> tuple[Value, Sequence[Value]]:
        new = following(k, current, previous)
        return (k + 1 < n) & ~hlo.is_nan(new), [new, current]

    result = iterate((n > 1) & ~known, step, [first, first.builder.constant(1, first.dtype)])[0]
    return hlo.where(n == 0, 1, hlo.where(n > 0, hlo.where(known, answer, result), 0))


def _alternating(x: Value, n: Value) -> Value:
    return hlo.where((x < 0) & (n % 2 != 0), x, 1)


def _chebyshev(kind: str, shifted: bool, x: Value, n: Value) -> Value:
    x, n = x + x - 1 if shifted else x, hlo.trunc(n)
    angle, one = hlo.elementwise_op("chlo.acos")(x), x.builder.constant(1, x.dtype)
    if kind == "t":
        first, inside, size = x, hlo.cos(n * angle), one
    elif kind == "u":
        first, inside, size = x + x, hlo.sin((n + 1) * angle) / hlo.sin(angle), n + 1
    else:
        wave, side = (hlo.cos, -1) if kind == "v" else (hlo.sin, 1)
        first, inside = x + x + side, wave((n + 0.5) * angle) / wave(angle / 2)
        size = hlo.where(x == side, 2 * n + 1, one)
    at_end = hlo.absolute(x) == 1
    known = at_end | ((hlo.absolute(x) < 1) & (n > 8))
    answer = hlo.where(at_end, size * _alternating(x, n), inside)
    return _recur(n, first, lambda _, now, before: (x + x) * now - before, known, answer)


def _hermite(scale: int, x: Value, n: Value) -> Value:
    n, first = hlo.trunc(n), x * scale
    overflows = n > (512 if x.dtype == torch.float64 else 128)  # PyTorch gives up here
    nan = x.builder.constant(math.nan, x.dtype)
    return _recur(n, first, lambda k, now, before: first * now - k * scale * before, overflows, nan)


def _laguerre(x: Value, n: Value) -> Value:
    def following(k: Value, now: Value, before: Value) -> Value:
        return ((k + k + (1 - x)) * now - k * before) / (k + 1)

    return _recur(hlo.trunc(n), 1 - x, following, x == 0, 1 - x)


def _legendre(x: Value, n: Value) -> Value:
    def following(k: Value, now: Value, before: Value) -> Value:
        return ((k + k + 1) * x * now - k * before) / (k + 1)

    n = hlo.trunc(n)
    return _recur(n, x, following, hlo.absolute(x) == 1, _alternating(x, n))


def _register(name: str, formula: Callable[[Value, Value], Value]) -> None:
    rule(getattr(aten, f"special_{name}"))(pointwise(lambda x, n: formula(*x.builder.align(x, n))))


for _kind in "tuvw":
    _register(f"chebyshev_polynomial_{_kind}", functools.partial(_chebyshev, _kind, False))
    _register(f"shifted_chebyshev_polynomial_{_kind}", functools.partial(_chebyshev, _kind, True))
_register("hermite_polynomial_h", functools.partial(_hermite, 2))
_register("hermite_polynomial_he", functools.partial(_hermite, 1))
_register("laguerre_polynomial_l", _laguerre)
_register("legendre_polynomial_p", _legendre)
