"""Nothing that changes a program's text is missing from a key."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from lazytpu.ir import numbers
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.usefixtures("relowering")

CALLS = [
    lambda x, n: x < n,
    lambda x, n: x == n,
    lambda x, n: x * n,
    lambda x, n: n - x,
    lambda x, n: x.add(x, alpha=n),
    lambda x, n: x.clone().mul_(n),
    lambda x, n: x.clamp(min=n),
    lambda x, n: x**n,
    lambda x, n: x.masked_fill(x > 1, n),
    lambda x, n: torch.where(x > 1, x, n),
    lambda x, n: torch.full_like(x, n),
    lambda x, n: F.threshold(x, n, 7),
    lambda x, n: torch.isin(x, n),
    lambda x, n: torch.bucketize(n, x),
    lambda x, n: torch._foreach_mul([x, x], n),
    lambda x, n: torch.xlogy(x, n),
]
NUMBERS = [True, False, 0, 1, 2, -3, 300, 0.0, -0.0, 1.0, 2.0, 2.5, -0.5, math.inf]


def outcome(call, x, number):
    try:
        return call(x, number)
    except RuntimeError:
        return "raises"


@pytest.mark.parametrize("call", CALLS, ids=map(str, range(len(CALLS))))
@settings(derandomize=True, database=None, deadline=None, max_examples=4)
@given(st.lists(st.sampled_from(NUMBERS), min_size=5, max_size=5))
def test_each_number_may_change_its_type_and_value_between_steps(call, values):
    hosts = torch.arange(4), torch.arange(4.0)
    for number in values:
        expected = [outcome(call, x, number) for x in hosts]
        assert_same([outcome(call, x.to(DEVICE), number) for x in hosts], expected)


def test_lowering_again_catches_an_incomplete_key(monkeypatch):
    x = torch.arange(5.0).to(DEVICE)
    assert (x**2).tolist() == [0, 1, 4, 9, 16]
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="key leaves out"):
        patch.setattr(numbers.Assumptions, "hold", lambda *_: True)
        (x**3).tolist()


def test_a_compiled_function_follows_the_default_dtype():
    halve, x = torch.compile(lambda x: x / 2, backend="lazytpu"), torch.arange(3).to(DEVICE)
    assert halve(x).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert halve(x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
