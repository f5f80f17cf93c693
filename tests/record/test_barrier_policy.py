"""A loop that never calls `mark_step()` is cut at a point that repeats, and a sound one is not."""

import warnings
from collections import deque

import pytest
import torch
from torch import nn

import lazytpu
from lazytpu.errors import PerformanceWarning
from lazytpu.execute import barrier
from lazytpu.record import barrier_policy
from lazytpu.tape import tape
from lazytpu.tape.tape import state
from tests.support import DEVICE, assert_same

KIB = 256  # elements


@pytest.fixture(autouse=True)
def unwarned(monkeypatch):
    monkeypatch.setattr(barrier_policy, "_policy", barrier_policy._PolicyState())
    monkeypatch.setattr(barrier, "_step_lengths", deque([0], maxlen=4))


def test_a_training_loop_with_no_barrier_is_cut_after_the_optimizer(monkeypatch):
    monkeypatch.setattr(barrier_policy, "OPTIMIZER_VALUES", 50)

    def train(device):
        torch.manual_seed(0)
        model, x = nn.Linear(3, 1).to(device), torch.randn(4, 3).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(60):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return model.weight

    with pytest.warns(PerformanceWarning, match="mark_step") as caught:
        assert_same(train(DEVICE), train("cpu"))
    assert len(caught) == 1 and lazytpu.metrics().compiles == 2


def test_any_loop_with_no_barrier_is_cut_into_equal_pieces(monkeypatch):
    monkeypatch.setattr(tape, "FIRST_REVIEW", 400)
    lazytpu.mark_step()
    x, longest = torch.zeros(2).to(DEVICE), 0
    with pytest.warns(PerformanceWarning, match="mark_step"):
        for _ in range(3000):
            x = x.flip(0)
            x.add_(1)
            x = -x.neg()
            longest = max(longest, len(state.tape.entries))
    assert lazytpu.metrics().compiles <= 3 and longest < 1000
    assert x.tolist() == [3000, 3000]


def test_a_long_recurrence_inside_one_step_is_not_cut():
    x = weight = torch.ones(2, device=DEVICE, requires_grad=True)
    for _ in range(2500):
        x = nn.Tanh()(x * weight)  # a module that is gone by the next op
    assert lazytpu.metrics().executions == 0


def test_a_step_as_long_as_the_users_own_is_not_cut(monkeypatch, whole):
    def step(x, turns):
        for _ in range(turns):
            x = x.cos()
        lazytpu.mark_step()

    x = torch.zeros(2).to(DEVICE)
    step(x, 150)
    monkeypatch.setattr(tape, "FIRST_REVIEW", 110)
    lazytpu.mark_step()
    step(x, 250)
    assert lazytpu.metrics().executions == 2


@pytest.fixture
def kibibytes_for_mebibytes(monkeypatch):
    monkeypatch.setattr(tape, "BYTES_BETWEEN_REVIEWS", tape.BYTES_BETWEEN_REVIEWS // 1024)
    for name in ("LOOP_BYTES", "MOST_BYTES"):
        monkeypatch.setattr(barrier_policy, name, getattr(barrier_policy, name) // 1024)


def held_kibibytes():
    return sum(buffer.nbytes for buffer in state.tape.inputs.values()) // 1024


@pytest.mark.parametrize(("size", "most"), [(4, 330), (128, 1300)])
@pytest.mark.parametrize("reuses_a_tensor", [False, True])
def test_a_loop_of_uploads_is_cut_into_equal_pieces(
    kibibytes_for_mebibytes, size, most, reuses_a_tensor
):
    total, x = (torch.zeros(size * KIB).to(DEVICE) for _ in range(2))
    count, held = 1600 // size * 3, 0
    with pytest.warns(PerformanceWarning, match="mark_step") as caught:
        for _ in range(count):
            ones = torch.ones(size * KIB)
            x = x.copy_(ones) if reuses_a_tensor else ones.to(DEVICE)
            total += x
            held = max(held, held_kibibytes())
    assert len(caught) == 1 and held <= most
    assert lazytpu.metrics().compiles <= 2 < lazytpu.metrics().executions
    assert total.cpu().unique().tolist() == [count]


def test_large_batches_are_cut_after_the_optimizer(kibibytes_for_mebibytes):
    model = nn.Linear(KIB, 1).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with pytest.warns(PerformanceWarning, match="after each optimizer step"):
        for _ in range(12):
            optimizer.zero_grad()
            model(torch.ones(32, KIB).to(DEVICE)).mean().backward()
            optimizer.step()
            assert held_kibibytes() < 200


def test_large_weights_and_micro_batches_do_not_split_a_step(kibibytes_for_mebibytes):
    weights = [torch.ones(64 * KIB).to(DEVICE) for _ in range(20)]
    with warnings.catch_warnings(action="error", category=PerformanceWarning):
        for _ in range(2):
            total = sum(weight.sum() for weight in weights)
            for _ in range(8):
                total += torch.ones(64 * KIB).to(DEVICE).sum()
            lazytpu.mark_step()
    assert (lazytpu.metrics().executions, total.item()) == (2, 28 * 64 * KIB)


def chain(x):
    for _ in range(8):
        x = x.cos()
    return x


def test_a_compiled_loop_is_cut_into_equal_pieces(monkeypatch):
    monkeypatch.setattr(tape, "FIRST_REVIEW", 200)
    monkeypatch.setattr(barrier_policy, "LOOP_REPEATS", 10)
    lazytpu.mark_step()
    step, x = torch.compile(chain, backend="lazytpu"), torch.zeros(2).to(DEVICE)
    expected = torch.zeros(2)
    with pytest.warns(PerformanceWarning, match="mark_step"):
        for _ in range(90):
            x, expected = step(x), chain(expected)
    assert lazytpu.metrics().compiles <= 2 < lazytpu.metrics().executions
    assert_same(x, expected)


def test_a_compiled_training_loop_counts_the_ops_in_its_regions(monkeypatch):
    monkeypatch.setattr(barrier_policy, "OPTIMIZER_VALUES", 200)
    weight = torch.ones(2).to(DEVICE).requires_grad_()
    step, optimizer = torch.compile(chain, backend="lazytpu"), torch.optim.SGD([weight], lr=0.1)
    with pytest.warns(PerformanceWarning, match="after each optimizer step"):
        for _ in range(6):
            step(weight).sum().backward()
            optimizer.step()
