"""Polynomials, Chebyshev approximations and iteration to convergence, on values."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value

_NODES = 64
_NOISE = 2e-15
"""Smaller coefficients are the rounding errors of the samples."""


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients go from the constant term up."""
    total = x.builder.full(x.shape, coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@dataclass(frozen=True)
class Approximation:
    """A function that is smooth between two bounds, as a Chebyshev series.

    The coefficients come from evaluating it in float64 on the CPU, once, so no table is kept here.
    """

    exact: Callable[[torch.Tensor], torch.Tensor]
    low: float
    high: float

    @functools.cached_property
    def _coefficients(self) -> np.ndarray:
        def sample(points: np.ndarray) -> np.ndarray:
            values = self.exact(torch.tensor(points, dtype=torch.float64, device="cpu"))
            return np.array(values.tolist())

        bounds = [self.low, self.high]
        return np.polynomial.Chebyshev.interpolate(sample, _NODES - 1, bounds).coef

    def __call__(self, x: Value) -> Value:
        sizes = np.abs(self._coefficients)
        last = np.flatnonzero(sizes > sizes.max() * max(torch.finfo(x.dtype).eps / 16, _NOISE))[-1]
        constant, *rest = self._coefficients[: last + 1].tolist()
        t = (2 * x - (self.low + self.high)) * (1 / (self.high - self.low))
        near = far = x.builder.full(x.shape, 0, x.dtype)
        for coefficient in reversed(rest):  # Clenshaw's recurrence
            near, far = (t + t) * near - far + coefficient, near
        return t * near - far + constant


def iterate(
    going: Value, step: Callable[..., tuple[Value, Sequence[Value]]], state: Sequence[Value]
) -> list[Value]:
    """Repeats `going, state = step(k, *state)` for each element until its own `going` is false.

    `k` counts from one, in the dtype of the state's first value.
    """
    b = going.builder

    def body(k: Value, going: Value, *state: Value) -> list[Value]:
        again, new = step(k.to(state[0].dtype), *state)
        kept = (hlo.where(going, *pair) for pair in zip(new, state, strict=True))
        return [k + 1, going & again, *kept]

    start = [b.constant(1, torch.int32), going, *(b.broadcast(x, going.shape) for x in state)]
    return hlo.while_loop(lambda _, going, *__: hlo.any(going, range(going.rank)), body, start)[2:]
