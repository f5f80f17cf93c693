"""Whether two sets of draws from a random op come from one distribution."""

import math

import torch

from conformance.comparing import MismatchError

DRAWS = 48
#: Both limits are passed by chance less than once in 10**7 tests.
_STANDARD_ERRORS = 6
_KOLMOGOROV_SMIRNOV = math.sqrt(math.log(2e9) / DRAWS)
_ELEMENTS_TESTED_ALONE = 256


def check(actual: torch.Tensor, expected: torch.Tensor, rtol: float, atol: float) -> None:
    """The first dimension counts the draws. Differences within the tolerances are ignored."""
    if expected.numel() == 0:
        return
    got, want = _as_rows(actual), _as_rows(expected)
    for low, high in ((got, want), (want, got)):
        raised = low + (atol + rtol * low.abs())
        _check_pooled(raised, high)
        _check_each_element(raised[:, :_ELEMENTS_TESTED_ALONE], high[:, :_ELEMENTS_TESTED_ALONE])


def _as_rows(draws: torch.Tensor) -> torch.Tensor:
    draws = torch.view_as_real(draws) if draws.is_complex() else draws
    return draws.reshape(len(draws), -1).double().nan_to_num(2e300, 1e300, -1e300)


def _check_pooled(low: torch.Tensor, high: torch.Tensor) -> None:
    """Compares the share of each draw that lies below a quantile.

    The elements of one draw may depend on each other, but the draws do not.
    """
    ordered = torch.cat([low, high]).flatten().sort().values
    for fraction in (0.01, *(tenth / 10 for tenth in range(1, 10)), 0.99):
        cut = ordered[int(fraction * len(ordered))]
        a, b = ((rows <= cut).double().mean(1) for rows in (low, high))
        error = ((a.var() + b.var()) / len(a)).sqrt()
        if a.mean() - b.mean() > _STANDARD_ERRORS * error + 1 / low.numel():
            raise MismatchError(
                f"the distributions differ: {a.mean():.1%} of one and {b.mean():.1%} of the other "
                f"lie below {cut:.6g}"
            )


def _check_each_element(low: torch.Tensor, high: torch.Tensor) -> None:
    below = [(rows[None] <= low[:, None]).double().mean(1) for rows in (low, high)]
    if (below[0] - below[1]).max() > _KOLMOGOROV_SMIRNOV:
        raise MismatchError("the distribution of one element differs")
