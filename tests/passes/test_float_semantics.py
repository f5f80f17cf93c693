"""Two ops in one program give what they give one after the other."""

import math

import pytest
import torch

from tests.support import DEVICE, assert_same

EXTREMES = [0.0, 1.0, -1.0, 3.0, 200.0, -200.0, 1e30, 1e-30, math.inf, -math.inf, math.nan]
FORMULAS = {
    "mask": lambda a, b, c: a * (b > 0),
    "float mask": lambda a, b, c: (b > 0).float() * a,
    "broadcast mask": lambda a, b, c: a[:4, None] * (b > 0).half().float(),
    "log of exp": lambda a, b, c: a.exp().log(),
    "log of power": lambda a, b, c: a.pow(2.5).log(),
    "product of exps": lambda a, b, c: a.exp() * b.exp(),
    "exp over itself": lambda a, b, c: a.exp() / a.exp(),
    "quotient of exps": lambda a, b, c: c.addcdiv(a.exp(), b.exp()),
    "power of exp": lambda a, b, c: a.exp() ** b,
    "root of a square": lambda a, b, c: (a * a).sqrt(),
    "two divisions": lambda a, b, c: a / b / c,
    "division by a quotient": lambda a, b, c: torch.ones_like(a).addcdiv(c, a / b),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_overflow_and_nan_are_eagers(name):
    operands = torch.cartesian_prod(*[torch.tensor(EXTREMES)] * 3).T.contiguous()
    expected = FORMULAS[name](*operands)
    assert_same(FORMULAS[name](*operands.to(DEVICE)), expected, rtol=1e-4, atol=1e-30)


def test_constants_of_a_compiled_function_are_not_merged():
    def fn(x):
        return (x + 1e10) - 1e10, (x * 1e38) * 1e-37

    x = torch.tensor([1.0, 300.0])
    assert_same(torch.compile(fn, backend="lazytpu")(x.to(DEVICE)), fn(x))
