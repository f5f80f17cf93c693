"""Errors and strides are eager CPU's, whatever the size of a call and whatever came before it."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from lazytpu.record import dispatch_table
from lazytpu.record.dispatch import entry_for
from lazytpu.record.signatures import trials
from tests.support import DEVICE, assert_same

aten = torch.ops.aten
#: Rows of 64 elements: too few for a miniature, enough for one, and too many to confirm its error.
ROWS = (8, 400, 2**15)


def outcome(call, *args):
    try:
        result = call(*args)
    except (RuntimeError, IndexError, ValueError) as error:
        return type(error).__name__
    return result.dtype, sorted(range(result.dim()), key=result.stride)


def rows(count, device, dtype=torch.float32):
    return torch.ones(count, 64, dtype=dtype, device=device)


def images(x):
    return x.view(-1, 4, 2, 8).permute(0, 3, 1, 2)


def into_double(fn):
    return lambda x: fn(x, out=x.new_empty(0, dtype=torch.float64))


REFUSED = {
    "var of integers": lambda x: x.long().var(),
    "std of integers along rows": lambda x: x.long().std(1),
    "softmax of integers": lambda x: x.long().softmax(1),
    "argmax of bools": lambda x: x.bool().argmax(1),
    "layer norm of integers": lambda x: F.layer_norm(x.long(), [64]),
    "group norm of integers": lambda x: aten.native_group_norm(
        x.long().view(-1, 16, 2, 2), None, None, len(x), 16, 4, 8, 1e-5
    ),
    "glu of integers": lambda x: F.glu(x.long()),
    "sort of complex numbers": lambda x: x.cfloat().sort().values,
    "loss of integers": lambda x: F.smooth_l1_loss(x.long(), x.long()),
    "negative dilation": lambda x: F.conv1d(x.view(-1, 8, 8), x[:1].view(4, 8, 2), dilation=-1),
    "selection into another dtype": into_double(lambda x, out: torch.where(x > 0, x, x, out=out)),
    "negative p": lambda x: aten._cdist_forward(x, x[:3], -1.0, None),
    "pointwise into another dtype": into_double(torch.neg),
    "scan into another dtype": into_double(lambda x, out: torch.logcumsumexp(x, 1, out=out)),
    "scatter of itself": lambda x: x.scatter_(1, torch.zeros_like(x, dtype=torch.long), x),
    "gather into itself": lambda x: torch.gather(x, 1, torch.zeros_like(x).long(), out=x),
    "cat into an operand": lambda x: torch.cat([x], out=x),
    "indexed write of itself": lambda x: x.index_put_((torch.arange(len(x), device=x.device),), x),
    "shifted add": lambda x: x[1:].add_(x[:-1]),
}
ACCEPTED = {
    "logsigmoid": lambda x: F.logsigmoid(x.t()),
    "cumsum": lambda x: x.t().cumsum(0),
    "flip": lambda x: x.t().flip(0),
    "roll": lambda x: x.t().roll(5, 0),
    "triu": lambda x: x.t().triu(),
    "sort": lambda x: x.t().sort(0).values,
    "topk": lambda x: x.t().topk(7, 0).values,
    "loss": lambda x: F.mse_loss(x.t(), x.t(), reduction="none"),
    "glu": lambda x: F.glu(images(x), 1),
    "pixel shuffle": lambda x: F.pixel_shuffle(images(x), 2),
    "group norm": lambda x: F.group_norm(images(x), 2),
    "slice of a fixed length": lambda x: x.slice_scatter(x[:, :20], 1, 30, 50),
    "off the diagonal": lambda x: x.t().diagonal_scatter(x[0, :6], len(x) - 6),
    "grouped convolution": lambda x: F.conv1d(x.view(-1, 8, 8), x[:1].view(16, 2, 2), groups=4),
    "attention": lambda x: F.scaled_dot_product_attention(*[images(x)] * 3),
    "bool power": lambda x: x.bool() ** True,
    "add to itself": lambda x: x.add_(x),
    "clamp into itself": lambda x: torch.clamp(x, 0, 1, out=x),
    "cumsum into itself": lambda x: torch.cumsum(x, 1, out=x),
    "pointwise that converts": into_double(torch.sin),
}


@pytest.mark.parametrize("name", REFUSED | ACCEPTED)
def test_outcome_does_not_depend_on_size(name):
    call = (REFUSED | ACCEPTED)[name]
    expected = outcome(call, rows(ROWS[0], "cpu"))
    assert isinstance(expected, str) == (name in REFUSED)
    for count in ROWS:
        assert outcome(call, rows(count, DEVICE)) == expected, count


def small(device):
    return torch.ones(3, dtype=torch.int8, device=device)


NUMBERS = {
    "p": lambda d, n: aten._cdist_forward(rows(2, d), rows(2, d), float(n), None),
    "fill": lambda d, n: F.threshold(small(d), 5, n),
    "alpha": lambda d, n: torch.add(rows(1, d), rows(1, d), alpha=n),
    "value": lambda d, n: rows(1, d).addcmul_(rows(1, d), rows(1, d), value=n),
    "bound": lambda d, n: rows(1, d, torch.float16).clamp(max=n),
    "order of two": lambda d, n: torch.rrelu(rows(1, d), n, 2.5, True),
    "foreach": lambda d, n: torch._foreach_add([rows(1, d)], [rows(1, d)], alpha=n)[0],
}


@pytest.mark.parametrize("name", NUMBERS)
def test_outcome_does_not_depend_on_earlier_numbers(name):
    numbers = [2.0, 3.0, 0.0, -1.0, 127.0, 128.0, 7e4, 1e39, -1e39, math.inf, math.nan, 2.0, 2, 300]
    expected = [outcome(NUMBERS[name], "cpu", number) for number in numbers]
    assert "RuntimeError" in expected
    assert [outcome(NUMBERS[name], DEVICE, number) for number in numbers] == expected


@pytest.fixture
def cpu_trials():
    with mock.patch.object(trials, "on_cpu", wraps=trials.on_cpu) as spy:
        yield spy


def test_a_changing_number_costs_no_trial(cpu_trials):
    x = rows(2, DEVICE)
    for step in range(1, 20):
        if step == 2:
            cpu_trials.reset_mock()
        rate = 0.5**step
        torch._foreach_add_([x.add_(x, alpha=-rate)], [F.celu(x, rate)], alpha=rate)
    assert cpu_trials.call_count == 0


def test_a_number_in_a_new_range_costs_no_compile():
    x, expected = rows(2, "cpu").to(DEVICE), rows(2, "cpu")
    for step, alpha in enumerate((0.5, 0.25, -3.0, 1000.0)):
        if step == 2:
            lazytpu.reset_metrics()
        for tensor in (x, expected):
            torch._foreach_add_([tensor.add_(tensor, alpha=alpha)], [tensor.abs()], alpha=alpha)
        lazytpu.mark_step()
    assert lazytpu.metrics().compiles == 0
    assert_same(x, expected, rtol=1e-4, atol=0)


def test_large_shapes_of_one_kind_share_their_trials(cpu_trials):
    for count in range(1000, 1010):
        if count == 1001:
            cpu_trials.reset_mock()
        x = rows(count, DEVICE)
        F.layer_norm(x @ rows(64, DEVICE), [64]).softmax(1).cumsum(0).tanh()
    assert cpu_trials.call_count == 0


def test_a_signature_in_use_outlives_any_number_of_others(monkeypatch):
    monkeypatch.setattr(dispatch_table, "_SIGNATURES_PER_OP", 16)
    x = rows(1, "cpu").to(DEVICE)
    for length in range(1, 40):
        if length == 2:
            lazytpu.reset_metrics()
        torch.ones(length, device=DEVICE).cosh()
        kept = x.cosh()
        lazytpu.mark_step()
    entry = entry_for(aten.cosh.default)
    assert len(entry.cache) + len(entry.older) <= 32
    assert lazytpu.metrics().compiles == 0
    assert_same(kept, rows(1, "cpu").cosh())
