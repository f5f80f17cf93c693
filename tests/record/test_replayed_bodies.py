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
