"""`jit` around the ops that hold a function, or are recorded a second time."""

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazytpu
from tests.support import DEVICE, assert_same

FORWARDS = {
    "scan": lambda layers, x: lazytpu.scan_layers(layers, x, recompute=True),
    "checkpoint": lambda layers, x: checkpoint(layers, x, use_reentrant=False),
    "call_jax": lambda layers, x: lazytpu.call_jax(jnp.multiply, layers(x), 0.5),
    "tiles": lambda layers, x: F.scaled_dot_product_attention(layers(x), x, x, dropout_p=0.5),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_jitted_step_trains_alike(name):
    def losses(wrap):
        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Dropout()) for _ in range(2)))
        optimizer = torch.optim.SGD(layers.to(DEVICE).parameters(), lr=0.1)

        @wrap
        def step(x):
            loss = FORWARDS[name](layers, x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return [step(x.to(DEVICE)).item() for x in torch.randn(6, 512, 2)]

    assert_same(losses(lazytpu.jit), losses(lambda step: step))
    assert lazytpu.metrics().replays


@pytest.mark.parametrize("recompute", [False, True])
def test_scanned_layers_follow_their_own_numbers(recompute):
    class Scaling(nn.Module):
        gain = 2.0

        def forward(self, x):
            with torch.no_grad():
                shift = x * self.gain
            return (x + shift).sin()

    def results(wrap):
        layers = [Scaling() for _ in range(3)]
        x = torch.ones(2).to(DEVICE).requires_grad_()

        @wrap
        def step():
            y = lazytpu.scan_layers(layers, x, recompute=recompute).sum()
            return y.detach(), torch.autograd.grad(y, x)

        found = []
        for i in range(12):
            for k, layer in enumerate(layers):
                layer.gain = 1.5 + i / 8 + k * (i > 7)
            found.append(step())
        return found

    assert_same(results(lazytpu.jit), results(lambda step: step))
    assert lazytpu.metrics().replays


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_branch_stays_one_op(is_wrapped, monkeypatch):
    if is_wrapped:  # as `import lightning` leaves it
        original = torch.compile
        monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: original(*args, **kwargs))
    step = lazytpu.jit(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    inputs = [torch.ones(2) * (-1) ** i for i in range(8)]
    results = [step(x.to(DEVICE)) for x in inputs]
    assert (lazytpu.metrics().replays, lazytpu.metrics().host_reads) == (5, 0)
    assert_same(results, [x.sin() if x[0] > 0 else x.cos() for x in inputs])
