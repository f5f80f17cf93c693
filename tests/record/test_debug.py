"""The debug mode stops at the op that goes wrong, and at no other."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu.diagnostics import DebugError, debug
from lazytpu.lowering.registry import rules
from lazytpu.record import dispatch
from tests.forked import run_script
from tests.planted import line
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("nothing_compiled_yet")


def test_each_op_runs_at_its_call():
    x = torch.ones(3).to(DEVICE)
    with debug():
        y = x.sin().cos()
        assert lazytpu.metrics().executions == 2
    y.exp_()
    assert (lazytpu.metrics().executions, lazytpu.metrics().host_reads) == (2, 0)
    assert not lazytpu.explain().findings


def test_an_error_in_the_data_is_raised_at_its_call():
    table, index = torch.ones(3, 2).to(DEVICE), torch.tensor([7]).to(DEVICE)
    with debug(), pytest.raises(IndexError):
        F.embedding(index, table)


def test_the_first_nan_in_forward():
    x = torch.tensor([1.0, 3.0]).to(DEVICE)
    with pytest.raises(DebugError) as caught, debug(nan=True):
        y = x - 2
        y = y.log()  # here
        y = y * 2
    message = str(caught.value)
    assert message.startswith("aten.log.default made the first NaN: 1 of the 2 elements")
    assert f"test_debug.py:{line()} " in message and "f32[2] from -1 to 1" in message
    assert (x + 1).tolist() == [2, 4]


def test_the_first_nan_in_backward_names_the_forward_line():
    x = torch.zeros(2).to(DEVICE).requires_grad_()
    with pytest.raises(DebugError) as caught, debug(nan=True):
        root = x.sqrt()  # here
        (root * 0).sum().backward()
    assert f"test_debug.py:{line()} " in str(caught.value) and "in backward" in str(caught.value)


def test_a_nan_written_in_place_or_uploaded():
    x = torch.zeros(2).to(DEVICE)
    with debug(nan=True):
        with pytest.raises(DebugError, match=r"_foreach_div_.* made the first NaN"):
            torch._foreach_div_([x], [x.clone()])
        with pytest.raises(DebugError, match="passed on a NaN"):
            torch.tensor([float("nan")]).to(DEVICE)


def test_the_first_op_that_departs_from_the_cpu(monkeypatch):
    op = torch.ops.aten.tan.default
    entry = dispatch.entry_for(op)
    wrong = dataclasses.replace(entry.rule, lower=lambda b, x: x)
    monkeypatch.setitem(rules(), op, wrong)
    monkeypatch.setattr(entry, "cache", {})
    x = torch.tensor([0.0, 1.0]).to(DEVICE)
    with pytest.raises(DebugError) as caught, debug(compare=True):
        y = x.abs()
        y = y.tan()  # here
    assert "in 1 of 2 elements (1 in place of 1.55741, at index [1])" in str(caught.value)
    assert f"test_debug.py:{line()} " in str(caught.value)


def test_a_sound_training_step_raises_nothing():
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(2)
    model = nn.Sequential(*layers, nn.LayerNorm(4), nn.Linear(4, 4)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    before = model[0].weight.cpu()
    with debug(nan=True, compare=True):
        h = model(torch.rand(3, 1, 4, 4).to(DEVICE))[None]
        h = F.scaled_dot_product_attention(h, h, h, is_causal=True)[0].flatten(1)
        F.cross_entropy(h, torch.tensor([0, 1, 2]).to(DEVICE)).backward()
        optimizer.step()
        torch.zeros(5, device=DEVICE).topk(2)  # any two indices are right
    assert not torch.equal(model[0].weight.cpu(), before)


def test_the_environment_switches_it_on():
    script = "import torch, lazytpu\nx = torch.zeros(2).to('lazytpu')\nx / x\nprint('reached')"
    result = run_script(script, LAZYTPU_DEBUG="nan")
    assert "made the first NaN" in result.stderr and "<string>:3" in result.stderr
    assert not result.stdout


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("LAZYTPU_DEBUG", "nans")
    with pytest.raises(RuntimeError, match="must be eager, nan, compare"):
        lazytpu.record.debugging.enable_from_environment()
