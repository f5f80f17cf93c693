import math
from functools import partial

import pytest
import torch
from torch import special

from tests.lowering.ops.nn_cases import assert_cases_match, assert_float32_cases_match

EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 1e-20, 1e4, math.inf, -math.inf, math.nan]
UNARY = """
gammaln digamma erfcx log_ndtr i0 i0e i1 i1e bessel_j0 bessel_j1 bessel_y0 bessel_y1 airy_ai
modified_bessel_k0 modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1
spherical_bessel_j0
"""


def points(dtype):
    spread = torch.cat([torch.randn(100) * 3, torch.randn(100) * 20])
    return torch.cat([spread, torch.tensor(EDGES)]).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_of_one_argument(dtype):
    x = points(dtype)
    chances = torch.cat([torch.rand(50), torch.logspace(-35, -1, 50), torch.tensor(EDGES)])
    cases = [(getattr(special, name), x) for name in UNARY.split()]
    cases += [(special.ndtri, chances.to(dtype)), (torch.frexp, x)]
    cases += [(partial(special.polygamma, n), x[:200].abs()) for n in (1, 4)]
    if dtype == torch.float32:
        assert_float32_cases_match(cases, rtol=2e-5, atol=1e-5)
    else:
        assert_cases_match(cases)


def test_polygamma_of_negative_numbers():
    x = -torch.arange(30.0) - 0.25
    assert_cases_match([(partial(special.polygamma, n), x) for n in (1, 2)], rtol=1e-4, atol=1e-4)


def test_the_gamma_family_near_poles_and_far_from_zero():
    near = (-torch.arange(20.0)[:, None] + torch.tensor([-1e-3, 1e-5])).flatten()
    large = torch.logspace(2, 30, 15)
    cases = [(special.digamma, torch.cat([near, large, 1 / large, -1 / large, -large - 0.25]))]
    cases += [(partial(special.polygamma, 1), large), (special.zeta, torch.tensor(2.0), large)]
    cases += [(special.zeta, torch.tensor(4.0), -torch.arange(60.0) - 0.25)]
    assert_cases_match(cases, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_of_two_arguments(dtype):
    sizes = torch.tensor([0, 1e-3, 0.4, 1, 1.5, 3, 9, 11, 40, 45, 900, 930, 1e6, 1.001e6, math.inf])
    a, x = sizes.to(dtype)[:, None], torch.cat([sizes, torch.tensor([-1.0, -2.25])]).to(dtype)
    wide = torch.tensor([3, 4, 0, 1e30, 1e-30, math.inf, math.nan], dtype=dtype)
    assert_cases_match(
        [
            (special.gammainc, a, x),
            (special.gammaincc, a, x),
            (special.zeta, a[:9], x[:-3]),
            (special.zeta, a[:9], x[-2:]),
            (torch.hypot, wide[:, None], wide),
            (torch.logaddexp, a, x),
            (torch.xlogy, a, x),
        ]
    )


def test_integers_and_bits():
    x, y = torch.randint(-99, 99, (2, 50))
    tiny = torch.tensor([1e-40, -3e-45])
    assert_cases_match(
        [(torch.gcd, x, y), (torch.lcm, x, y), (torch.gcd, x * 0, y), (torch.frexp, tiny)]
    )


def test_polynomials():
    names = [name for name in special.__all__ if "polynomial" in name]
    x = torch.tensor([-2.0, -1.0, -0.3, 0.0, 0.2, 0.9, 1.0, 1.5])[:, None]
    n = torch.tensor([-1, 0, 1, 2, 5.5, 12])
    cases = [(getattr(special, name), x, n) for name in names]
    assert_float32_cases_match(
        [*cases, (special.legendre_polynomial_p, x, 3)], rtol=1e-4, atol=1e-5
    )
