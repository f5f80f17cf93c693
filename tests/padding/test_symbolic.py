"""A rule that knows nothing of symbolic sizes stays right, and is padded where it can be."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from lazytpu import hlo
from lazytpu.ir.numbers import apply
from lazytpu.lowering.registry import aten, rules
from lazytpu.padding.symbolic import SymbolicStep
from tests.support import DEVICE, assert_matches_cpu, assert_same

pytestmark = pytest.mark.usefixtures("nothing_compiled_yet")
LENGTHS = [7, 9, 6, 12, 5, 11, 10, 8]


@pytest.fixture
def lowered_by(monkeypatch):
    """Gives `leaky_relu` another lowering."""
    by_platform = rules()[aten.leaky_relu.default].by_platform
    return lambda fn: monkeypatch.setitem(by_platform, "cpu", fn)


@functools.cache
def cached_double(n):
    return 2 * n


#: Each is a function of the length and a number, with how many programs `LENGTHS` then need.
FACTORS = {
    "arithmetic": (lambda n, k: (n * n - 1) / 4 * k, 3),
    "closure": (lambda n, k: apply(lambda value: value * math.sqrt(n), k), 3),
    "type test": (lambda n, k: n if isinstance(n, int) else -1, 3),
    "branch": (lambda n, k: n if n % 2 else -n, 5),
    "root": (lambda n, k: math.sqrt(n), 8),
    "loop": (lambda n, k: sum(range(n)), 8),
    "set": (lambda n, k: 2 if n in {5, 8} else 3, 8),
    "cache": (lambda n, k: cached_double(n), 8),
    "tensor": (lambda n, k: torch.arange(n).sum().item(), 8),
}


@pytest.mark.parametrize("name", FACTORS)
def test_a_rule_that_uses_a_size(name, lowered_by):
    factor, programs = FACTORS[name]
    lowered_by(lambda b, x, slope: x * factor(x.shape[0], slope))
    for length in LENGTHS:
        x, slope = torch.randn(length), 1 / length
        expected = factor(length, slope)
        expected = expected.peek() if name == "closure" else expected
        assert_same(F.leaky_relu(x.to(DEVICE), slope), x * expected)
    assert lazytpu.metrics().compiles == programs


def test_explain_names_a_rule_that_pins_its_size(lowered_by):
    lowered_by(lambda b, x, slope: hlo.stack([hlo.select(x, 0, i) for i in range(x.numel)], 0))
    for length in LENGTHS[:5]:
        F.leaky_relu(torch.ones(length).to(DEVICE)).cpu()
    text = " ".join(str(lazytpu.explain()).split())
    assert "cannot be padded because of leaky_relu" in text and "another way at each size" in text


def test_an_error_quotes_the_size_of_its_own_step():
    for length in LENGTHS:
        picked = torch.ones(length).to(DEVICE).index_select(0, torch.tensor([20]).to(DEVICE))
        with pytest.raises(IndexError, match=rf"\b20\b.*\b{length}\b"):
            picked.cpu()
    assert lazytpu.metrics().compiles == 3


def test_a_scale_that_changes_with_the_size_is_padded():
    for length in LENGTHS:
        resize = functools.partial(F.interpolate, scale_factor=1 + length / 10, mode="linear")
        assert_matches_cpu(resize, torch.randn(1, 2, length))
    assert lazytpu.metrics().compiles <= 4


def written(x):
    y = x.clone()
    y[::2, 1::2] += x[::2, ::2]
    return y


def shuffled(x):
    return x[torch.randperm(len(x), device=x.device)].sum(0)


OF_ROWS = {
    "broadcast": lambda x: (x[:, None, :2] * x.new_ones(7, 2)).sum(2) + x[:, :1],
    "columns": lambda x: torch.stack(x.unbind(1)[::-1], 1),
    "transpose": lambda x: x @ x.t(),
    "scan": lambda x: x.flip(0).cumsum(0),
    "write": written,
    "randperm": shuffled,
}


@pytest.mark.parametrize("name", OF_ROWS)
@pytest.mark.parametrize("lengths", [(7, 9, 5, 1, 3), (1, 9, 5, 7, 1)])
def test_a_size_of_one_shares_the_program_of_the_others(name, lengths):
    for length in lengths:
        assert_matches_cpu(OF_ROWS[name], torch.randn(length, 6))
    assert lazytpu.metrics().compiles == 3


def test_a_crop_that_spans_its_image_or_needs_no_resizing_shares_the_program():
    def crop(x, top, height, width):
        return F.interpolate(x[..., top : top + height, :width], (8, 8), mode="bilinear")

    for box in [(1, 5, 7), (2, 9, 6), (3, 7, 10), (0, 12, 5), (2, 6, 12), (1, 8, 9), (3, 6, 8)]:
        x = torch.randn(2, 3, 12, 12)
        assert_same(crop(x.to(DEVICE), *box), crop(x, *box), rtol=1e-4, atol=1e-5)
    assert lazytpu.metrics().compiles == 3


def test_a_new_length_within_the_bounds_runs_no_rule(monkeypatch):
    def step(x):
        return x[1:].softmax(0).t() @ x[:-1] + x[-1].mean()

    for length in range(20, 24):
        assert_matches_cpu(step, torch.randn(length, 8))
    monkeypatch.setattr(SymbolicStep, "_lower", lambda *_: pytest.fail("it was lowered again"))
    lazytpu.reset_metrics()
    for length in (30, 8, 9, 64, 3):
        assert_matches_cpu(step, torch.randn(length, 8))
    assert lazytpu.metrics().compiles == 0
