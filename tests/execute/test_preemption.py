"""A handler for SIGTERM runs when the step is whole. `distributed/` has several processes."""

import os
import signal
import sys
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lazytpu
from lazytpu import interrupts
from lazytpu.execute import preemption
from lazytpu.runtime import executables
from tests import forked
from tests.support import DEVICE, assert_same


def sigterm():
    signal.raise_signal(signal.SIGTERM)


@pytest.fixture
def handle(monkeypatch):
    """Installs a handler that notes what a function gives."""
    torch.lazytpu.init()
    monkeypatch.setattr(preemption, "training", preemption._Training())
    before, tracer, seen = signal.getsignal(signal.SIGTERM), sys.gettrace(), []

    def install(look):
        signal.signal(signal.SIGTERM, lambda *_: seen.append(look()))
        return seen

    yield install
    signal.signal(signal.SIGTERM, before)
    assert preemption._waiting is None and sys.gettrace() is tracer


class Training:
    def __init__(self, device):
        torch.manual_seed(0)
        layers = nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 1)
        self.model, self.device, self.steps = nn.Sequential(*layers).to(device), device, 0
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.1, eps=1e-3)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def backward(self, x):
        with torch.enable_grad():  # its exit jumps back from Python 3.12 on, but is no loop
            loss = self.model(x).sin().sum()
        loss.backward()

    def step(self, x):
        self.backward(x)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def run(self, steps, step=None, at=lambda place: None):
        """It counts after the barrier, and draws each batch on the CPU."""
        while self.steps < steps:
            x = torch.randn(8, 4)
            at("batch")
            (step or self.step)(x.to(self.device))
            at("before the barrier")
            lazytpu.mark_step()
            at("after the barrier")
            self.schedule.step()
            self.steps += 1
        return self

    def state(self):
        tensors = {name: x.cpu().clone() for name, x in self.model.state_dict().items()}
        return self.steps, self.schedule.last_epoch, torch.get_rng_state(), tensors


def assert_whole(seen, steps):
    assert_same(seen, [Training("cpu").run(steps).state()], atol=1e-4, rtol=1e-4)


PLACES = "batch", "forward", "backward", "optimizer", "before the barrier", "after the barrier"


@pytest.mark.parametrize(
    "place, step", [(x, step) for x in PLACES for step in (0, 2)] + [("compile", 0)]
)
def test_it_waits_until_the_loop_comes_round(handle, request, place, step):
    ours = Training(DEVICE)
    seen, sent = handle(ours.state), []

    def at(here):
        if (here, ours.steps) == (place, step) and not sent:
            sent.append(sigterm())

    ours.model[2].register_forward_pre_hook(lambda *_: at("forward"))
    ours.model[2].weight.register_hook(lambda _: at("backward"))
    ours.optimizer.register_step_pre_hook(lambda *_: at("optimizer"))
    if place == "compile":
        request.getfixturevalue("nothing_compiled_yet")
    compile_ = executables._compile
    with mock.patch.object(executables, "_compile", lambda *x: (at("compile"), compile_(*x))[1]):
        last = ours.run(4, at=at).state()
    assert_whole(seen, step + 1)
    assert_whole([last], 4)


def test_in_pieces(handle, cut_everywhere):
    ours, launch = Training(DEVICE), executables.launch
    seen, launches = handle(ours.state), iter(range(10**6))

    def launch_piece(*args):
        if ours.steps == 1 and next(launches) == 5:
            sigterm()
        launch(*args)

    with mock.patch.object(executables, "launch", launch_piece):
        ours.run(3)
    assert_whole(seen, 2)


@pytest.mark.parametrize("step", range(6))
def test_under_jit_as_it_runs_traces_or_replays(handle, step):
    ours, put = Training(DEVICE), executables.launch
    seen = handle(ours.state)

    def launch(*args):
        if ours.steps == step:
            sigterm()
        put(*args)

    with mock.patch.object(executables, "launch", launch):
        ours.run(
            7,
            lazytpu.jit(ours.step),
            lambda at: at == "batch" and ours.steps == step > 0 and sigterm(),
        )
    assert lazytpu.metrics().replays
    assert_whole(seen, step + 1)


def test_under_torch_compile(handle):
    weight = torch.zeros(()).to(DEVICE).requires_grad_()
    seen, optimizer = handle(weight.item), torch.optim.SGD([weight], 1.0)
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    for step in range(4):
        weight.backward()
        if step == 1:
            sigterm()
        update()
        optimizer.zero_grad()
    assert seen == [-2]


@pytest.mark.parametrize("is_replayed", [False, True])
@pytest.mark.parametrize("sent_at", [0, 7])
def test_it_waits_for_all_micro_batches(handle, is_replayed, sent_at):
    ours, x = Training(DEVICE), torch.randn(8, 4).to(DEVICE)
    backward = lazytpu.jit(ours.backward) if is_replayed else ours.backward
    seen = handle(lambda: (index, ours.model[1].num_batches_tracked.item()))
    for index in range(12):
        backward(x)
        if index == sent_at:
            sigterm()
        if index % 3 == 2:
            ours.optimizer.step()
            ours.optimizer.zero_grad(set_to_none=False)
        lazytpu.mark_step()
    assert seen == [(8, 9) if sent_at else (2, 3)]
    assert bool(lazytpu.metrics().replays) == is_replayed


def test_it_waits_for_all_optimizers_and_for_the_loader(handle):
    weights = [torch.zeros(()).to(DEVICE).requires_grad_() for _ in range(2)]
    optimizers = [torch.optim.SGD([weight], 1.0) for weight in weights]
    seen = handle(lambda: [weight.item() for weight in weights])
    for x in lazytpu.DeviceLoader(torch.ones(3)):
        for _ in range(2):
            (sum(weights) * x).backward()
            if not seen:
                sigterm()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert seen == [[-2, -2]]


def test_an_update_by_hand(handle):
    weights = [torch.zeros(()).to(DEVICE).requires_grad_() for _ in range(2)]
    seen = handle(lambda: [weight.item() for weight in weights])
    with mock.patch.object(preemption, "_has_optimizer", lambda: False):
        for step in range(3):
            for weight, grad in zip(
                weights, torch.autograd.grad(sum(weights), weights), strict=True
            ):
                weight.detach().sub_(grad)
                if step == 1:
                    sigterm()
            lazytpu.mark_step()
    assert seen == [[-2, -2]]


def test_outside_training_it_runs_at_once(handle):
    ours = Training(DEVICE)
    seen = handle(lambda: ours.steps)
    sigterm()
    assert seen == [0]
    ours.run(1)
    with torch.no_grad():
        ours.model.register_forward_pre_hook(lambda *_: (sigterm(), seen.append("inside"))[1])
        ours.model(torch.randn(8, 4).to(DEVICE))
        assert seen == [0, "inside", 1]


@pytest.mark.parametrize("limit", ["QUIET_SECONDS", "LONGEST_SECONDS"])
def test_it_wakes_a_script_that_never_ends_its_step(handle, monkeypatch, limit):
    monkeypatch.setattr(preemption, limit, 0.02)
    monkeypatch.setattr(preemption, "_TICK_SECONDS", 0.01)
    ours = Training(DEVICE)
    handle(lambda: sys.exit(3))

    def stall(place):
        if ours.steps:
            if limit == "LONGEST_SECONDS":
                ours.backward(torch.randn(8, 4).to(DEVICE))
            sigterm(), time.sleep(60)

    with pytest.raises(SystemExit):
        ours.run(2, at=stall)
    assert ours.steps == 1


def test_a_second_signal_breaks_a_hang_but_not_a_step(handle, monkeypatch):
    monkeypatch.setattr(interrupts, "PATIENCE_SECONDS", 0)
    ours = Training(DEVICE)
    seen = handle(lambda: ours.steps)
    ours.run(1, at=lambda place: place == "before the barrier" and (sigterm(), sigterm()))
    assert seen == [1]

    monkeypatch.setattr(preemption, "LONGEST_SECONDS", 0.01)
    handle(lambda: sys.exit(3))
    with pytest.raises(SystemExit):
        ours.optimizer.step(lambda: (sigterm(), sigterm(), time.sleep(60)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_that_is_forked_meanwhile_does_not_run_it(handle, tmp_path):
    ours = Training(DEVICE)
    handle(lambda: (tmp_path / str(os.getpid())).touch())

    def fork(place):
        if place == "after the barrier":
            sigterm()
            list(DataLoader([1], num_workers=1, multiprocessing_context="fork"))

    ours.run(1, at=fork)
    assert os.listdir(tmp_path) == [str(os.getpid())]


AT_EXIT = """
import signal, sys, torch, lazytpu
weight = torch.zeros(()).to("lazytpu").requires_grad_()
optimizer = torch.optim.SGD([weight], 1.0)
signal.signal(signal.SIGTERM, lambda *_: (print("saved", weight.item()), sys.exit(143)))
for _ in range(2):
    weight.backward()
    signal.raise_signal(signal.SIGTERM)
    if sys.argv[1] == "fails":
        raise ValueError
    optimizer.step()
    optimizer.zero_grad()
    sys.exit()
"""


def test_at_exit_it_runs_unless_an_error_has_cut_the_step_short():
    scripts = [forked.Script(AT_EXIT, way) for way in ("ends", "fails")]
    results = [script.finish() for script in scripts]
    assert [(x.returncode, x.stdout) for x in results] == [(143, "saved -1.0\n"), (1, "")]
