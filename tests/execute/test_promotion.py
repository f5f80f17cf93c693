"""A step that repeats becomes one program, at a step that no clock and no cache can move."""

import time

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from lazytpu.execute import programs
from lazytpu.lru import LRU
from lazytpu.pieces.policy import POLICY
from lazytpu.runtime import compiling, executables
from tests.support import DEVICE, assert_same

SWITCH = 8


@pytest.fixture(autouse=True)
def impatient(nothing_compiled_yet, monkeypatch):
    for name, value in dict(least_saving=32, runs_to_compile=3, runs_to_switch=6).items():
        monkeypatch.setitem(vars(POLICY), name, value)


def layers(device, steps, turns=12, shares_weights=False):
    """Each step's result, and its executions."""
    torch.manual_seed(0)
    weights = [torch.randn(4, 4).to(device) for _ in range(1 if shares_weights else turns)]
    results, executions = [], []
    for _ in range(steps):
        x, before = torch.randn(2, 4).to(device), lazytpu.metrics().executions
        for turn in range(turns):
            x = (x @ weights[turn % len(weights)]).tanh() * 0.3 + x * 0.7
        results.append(x.cpu())
        executions.append(lazytpu.metrics().executions - before)
    return results, executions


def test_layers_become_one_program_that_was_compiled_in_the_background():
    results, executions = layers(DEVICE, SWITCH + 2)
    assert executions == [12] * (SWITCH - 1) + [1] * 3 and lazytpu.metrics().compiles == 2
    assert_same(results, layers("cpu", SWITCH + 2)[0])
    assert any("in the background" in x.causes[0] for x in lazytpu.explain().findings)


def test_a_long_loop_is_never_unrolled():
    results, executions = layers(DEVICE, SWITCH + 1, turns=67, shares_weights=True)
    assert executions == [67] * (SWITCH - 1) + [8 + 3] * 2 and lazytpu.metrics().compiles == 2
    assert_same(results, layers("cpu", SWITCH + 1, 67, True)[0], rtol=1e-3, atol=1e-3)


@pytest.mark.optimized
def test_a_warm_cache_and_a_slow_compiler_change_no_bit(monkeypatch, tmp_path):
    monkeypatch.setenv("LAZYTPU_CACHE_MB", "64")
    monkeypatch.setenv("LAZYTPU_CACHE_DIR", str(tmp_path))
    compile_code = executables._compile
    monkeypatch.setattr(executables, "_compile", lambda *x: time.sleep(0.3) or compile_code(*x))
    runs = []
    for _ in range(2):
        monkeypatch.setattr(executables, "_loaded", LRU(capacity=16))
        programs.forget(), compiling.forget(), lazytpu.reset_metrics()
        runs.append(layers(DEVICE, SWITCH + 1))
    assert (lazytpu.metrics().compiles, lazytpu.metrics().disk_hits) == (0, 2)
    assert_same(*runs, rtol=0, atol=0)


def test_a_step_stays_in_pieces_if_its_one_program_is_refused(monkeypatch):
    compile_code = executables._compile

    def refuse_large(code, placement):
        if code.text.count("dot_general") > 1:
            raise executables.RefusedError("too large")
        return compile_code(code, placement)

    monkeypatch.setattr(executables, "_compile", refuse_large)
    results, executions = layers(DEVICE, SWITCH + 2)
    assert set(executions) == {12}
    assert_same(results, layers("cpu", SWITCH + 2)[0])


def test_a_small_step_that_stops_differing_is_soon_one_program():
    changes, x = [torch.sin, torch.cos, torch.exp], torch.ones(3).to(DEVICE)
    executions = []
    for order in ["012", "210", "120", "120", "120", "120"]:
        y, before = x, lazytpu.metrics().executions
        for index in order:
            y = changes[int(index)](y)
        F.layer_norm(y.softmax(0).log().neg().sqrt().tanh().erf().atan().square(), (3,)).cpu()
        executions.append(lazytpu.metrics().executions - before)
    assert executions == [1, 4, 4, 4, 1, 1]
