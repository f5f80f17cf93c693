"""Something changes in the middle of a loop, and `jit` follows it with few runs of the function."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import lazytpu
from lazytpu.execute import programs
from tests.replay.loops import MIDDLE, STEPS, Net, batch, compare, plainly, state_of, training
from tests.support import DEVICE

TEMPERATURE = 1.0


def replace_layer(t):
    t.model.last = nn.Linear(6, 3).to(DEVICE)
    t.optimizer.add_param_group({"params": list(t.model.last.parameters())})


def write_in_place(t):
    with torch.no_grad():
        t.model.first.weight.mul_(0.5)
    lazytpu.mark_step()


def reload_optimizer(t):
    saved = copy.deepcopy(t.optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 0.05
    t.optimizer.load_state_dict(saved)
    lazytpu.mark_step()


CHANGES = {
    "nothing": lambda t: None,
    "seed": lambda t: torch.manual_seed(7),
    "eval": lambda t: t.model.eval(),
    "train": lambda t: t.model.train(),
    "frozen layer": lambda t: t.model.first.requires_grad_(False),
    "thawed layer": lambda t: t.model.first.requires_grad_(True),
    "replaced layer": replace_layer,
    "layer of another class": lambda t: setattr(t.model, "drop", nn.Identity()),
    "module's number": lambda t: setattr(t.model, "gain", t.model.gain * 0.5),
    "dropout's p": lambda t: setattr(t.model.drop, "p", 0.5),
    "forward hook": lambda t: t.model.first.register_forward_hook(lambda m, args, out: out * 2),
    "tensor hook": lambda t: t.model.last.bias.register_hook(lambda grad: grad * 3),
    "replaced forward": lambda t: setattr(t.model.drop, "forward", torch.sin),
    "number in a namespace": lambda t: setattr(t, "weight", t.weight + 1),
    "write in place": write_in_place,
    "assigned data": lambda t: setattr(t.model.last.bias, "data", torch.ones(3).to(DEVICE)),
    "model's state": lambda t: t.model.load_state_dict(Net().state_dict()),
    "assigned state": lambda t: t.model.load_state_dict(Net().to(DEVICE).state_dict(), assign=True),
    "optimizer's state": reload_optimizer,
    "new optimizer": lambda t: setattr(t, "optimizer", torch.optim.AdamW(t.model.parameters())),
    "learning rate": lambda t: t.optimizer.param_groups[0].update(lr=0.1, betas=(0.8, 0.9)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_the_middle(name):
    def loop(wrap):
        t, losses = training(wrap), []
        for i in range(STEPS):
            if i == MIDDLE:
                CHANGES[name](t)
            losses.append(t.step(*batch(i)).item())
        return losses, state_of(t.model)

    compare(loop, most_runs=7)


def test_an_optimizer_may_look_for_a_gpu(monkeypatch):
    """Lightning sets this. A CUDA build of torch 2.11 then tries to load NVML at each step."""
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    test_a_change_in_the_middle("nothing")


def test_numbers_in_a_closure_a_global_and_a_class(monkeypatch):
    def loop(wrap):
        monkeypatch.setitem(globals(), "TEMPERATURE", 1.0)
        w, shift, options = torch.ones(3).to(DEVICE), 1, {"power": 2.0, "unread": 0}

        class Settings:
            factor = 0.5

        @wrap
        def step(x):
            return w.add_((x / TEMPERATURE + shift) ** options["power"] * Settings.factor).sum()

        sums = []
        for i in range(STEPS):
            options["unread"] = i
            if i == 10:
                monkeypatch.setitem(globals(), "TEMPERATURE", 2.0)
            shift = 1 if i < 17 else 3
            options["power"] = 2.0 if i < 24 else 3.0
            Settings.factor = 0.5 if i < 31 else -0.0
            sums.append(step(batch(i)[0][0, :3].clone()).item())
        return sums

    loop(plainly)  # a number is a constant until it moves, and XLA may then round another way
    compare(loop, most_runs=12)


SCHEDULES = {
    "AdamW": lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=STEPS + 1),  # and betas
    "SGD": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.05, 4),  # and momentum
    "NAdam": lambda o: lr_scheduler.CosineAnnealingLR(o, STEPS),
    "RAdam": lambda o: lr_scheduler.StepLR(o, 15),  # it takes another path from its sixth step
}


@pytest.mark.parametrize(
    ("name", "is_inside"), [("AdamW", False), ("SGD", True), ("NAdam", False), ("RAdam", True)]
)
def test_schedules_never_leave_replay(name, is_inside):
    def loop(wrap):
        t = training(lambda fn: fn, lambda ps: getattr(torch.optim, name)(ps, lr=0.01))
        schedule = SCHEDULES[name](t.optimizer)

        @wrap
        def step(x, y):
            loss = t.step(x, y)
            if is_inside:
                schedule.step()
            return loss

        losses = []
        for i in range(STEPS):
            losses.append(step(*batch(i)).item())
            if not is_inside:
                schedule.step()
        return losses, state_of(t.model), schedule.get_last_lr()

    compare(loop, most_runs=4)


def test_floats_that_move_on_every_call():
    def loop(wrap):
        t = training(lambda fn: fn)

        @wrap
        def step(x, y, progress, options):
            for group in t.optimizer.param_groups:
                group["lr"] = 0.01 * (1 + math.cos(math.pi * progress))
                group["betas"] = (options["beta"], 0.999)
            t.model.drop.p = float(np.float64(0.1)) + 0.2 * progress
            return t.step(x * np.exp(-progress), y, max(progress, 0.5)), 2 * progress

        seen = []
        for i in range(STEPS):
            t.model.gain = 1 + i / 8
            seen.append(step(*batch(i), (i + 1) / (STEPS + 1), {"beta": 0.8 + i / 400}))
        assert type(seen[2][1]) is type(t.model.gain) is type(t.model.drop.p) is float
        return seen, state_of(t.model), t.optimizer.state_dict()["param_groups"]

    compare(loop, most_runs=9)


def test_flags_keep_a_recording_for_each_path():
    def loop(wrap):
        t = training(wrap)
        losses = [t.step(*batch(i), update=i % 4 == 3).item() for i in range(STEPS + 2)]
        return losses, state_of(t.model)

    compare(loop, most_runs=10)


@pytest.mark.parametrize(
    "rows", [[5, 5, 5, 2], [9, 10, 11, 12, 13, 14, 15]], ids=["last", "padded"]
)
def test_batches_of_other_sizes(rows, monkeypatch):
    monkeypatch.setenv("LAZYTPU_PADDING", "auto" if len(rows) > 4 else "off")

    def loop(wrap):
        t = training(wrap)
        losses = [t.step(*batch(i, rows[i % len(rows)])).item() for i in range(2 * STEPS)]
        return losses, state_of(t.model)

    later_sizes = max(0, len(set(rows)) - 3)  # each runs eight times before it replays
    compare(loop, most_runs=7 + 8 * later_sizes, is_exact=len(rows) == 4)
    assert lazytpu.metrics().compiles < 3
    programs.forget()


@settings(max_examples=4, derandomize=True, deadline=None, database=None, phases=["generate"])
@given(st.integers(0, 2**32))
def test_changes_mixed_at_random(seed):
    def loop(wrap):
        t, chance, losses = training(wrap), random.Random(seed), []
        for i in range(STEPS):
            if chance.random() < 0.12:
                CHANGES[chance.choice(sorted(CHANGES))](t)
            t.optimizer.param_groups[0]["lr"] *= 0.99
            update = chance.random() < 0.9
            losses.append(t.step(*batch(i), scale=chance.random(), update=update).item())
        return losses, state_of(t.model)

    compare(loop, most_runs=STEPS - 5)
