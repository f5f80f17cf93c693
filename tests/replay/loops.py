"""Runs one loop with `jit` and with `mark_step()`, and compares all that can be seen of the two."""

import types

import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu.diagnostics import replays
from tests.support import DEVICE, assert_same

STEPS, MIDDLE = 40, 20


def plainly(fn):
    def step(*args, **kwargs):
        result = fn(*args, **kwargs)
        lazytpu.mark_step()
        return result

    return step


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.drop = nn.Linear(4, 6), nn.Linear(6, 3), nn.Dropout(0.25)
        self.gain = 1.0

    def forward(self, x):
        return self.last(self.drop(self.first(x).tanh())) * self.gain


def batch(i, rows=5, device=DEVICE):
    generator = torch.Generator().manual_seed(i)
    x, y = torch.randn(rows, 4, generator=generator), torch.randint(3, (rows,), generator=generator)
    return x.to(device), y.to(device)


def training(wrap, optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.01)):
    """The usual step. What it reads is in the namespace that this returns."""
    model = Net().to(DEVICE)
    t = types.SimpleNamespace(model=model, optimizer=optimizer(model.parameters()), weight=1.0)

    def step(x, y, scale=1.0, update=True):
        loss = F.cross_entropy(t.model(x) / (1 + scale), y) * t.weight
        loss.backward()
        if update:
            nn.utils.clip_grad_norm_(t.model.parameters(), 0.5)
            t.optimizer.step()
            t.optimizer.zero_grad()
        return loss

    t.step = wrap(step)
    return t


def state_of(model):
    return dict(model.state_dict()), [parameter.grad for parameter in model.parameters()]


def runs():
    """How many calls have not been replayed."""
    return sum(each.count for each in replays.runs.values())


def reasons():
    return "\n".join(f"{each.count}: {each.reason}" for each in replays.runs.values())


def compare(loop, most_runs=STEPS // 2, is_exact=True):
    """`loop(wrap)` gives what it saw. `jit` gives the same bits, and compiles nothing."""
    seen = []
    for wrap in (plainly, lazytpu.jit):
        torch.manual_seed(0)
        lazytpu.reset_metrics()
        seen.append(loop(wrap))
        seen[-1] = seen[-1], torch.lazytpu.get_rng_state(), torch.get_rng_state()
        lazytpu.mark_step()
    compiles = lazytpu.metrics().compiles
    assert_same(seen[1], seen[0], **({"rtol": 0, "atol": 0} if is_exact else {}))
    assert "observing it failed" not in reasons(), reasons()
    assert most_runs is None or runs() <= most_runs, reasons()
    assert compiles == 0 or not is_exact, reasons()
