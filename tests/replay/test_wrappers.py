"""Wrapper subclasses, such as quantized weights, under `jit` and `scan_layers`."""

import pytest
import torch
from torch import nn

import lazytpu
from tests.parity.missing_ops import _Scaled
from tests.support import DEVICE, assert_same


def quantized_layers(count):
    layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(count))).to(DEVICE)
    for layer in layers:
        layer.weight = nn.Parameter(_Scaled.of(layer.weight * 2), requires_grad=False)
    return layers


def gradient(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).square().sum(), x)[0]


def test_a_replay_follows_changes_to_a_wrapper():
    layers, x = quantized_layers(2), torch.randn(2, 8).to(DEVICE)
    replayed = lazytpu.jit(lambda x: gradient(layers, x))
    for i in range(12):
        if i == 5:
            layers[0].weight.scale = layers[0].weight.scale * 2
        if i == 7:
            layers[1].weight.codes.neg_()
        if i == 9:
            layers[1].weight = layers[0].weight
        assert_same(replayed(x), gradient(layers, x))
    assert lazytpu.metrics().replays >= 3, str(lazytpu.explain())


@pytest.mark.parametrize("escapes", [False, True])
def test_a_step_may_make_wrappers(escapes):
    def step(x):
        made = _Scaled.of(x)
        return made if escapes else made @ made.detach()

    replayed = lazytpu.jit(step)
    for x in torch.randn(6, 4, 4):
        assert_same(replayed(x.to(DEVICE)) + 0, step(x) + 0)
    assert bool(lazytpu.metrics().replays) != escapes, str(lazytpu.explain())


def test_a_wrapper_may_branch_on_a_number():
    class Floored(_Scaled):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return args[0].codes * args[1] if args[1] < 6 else args[0].codes * 0.0

    weight = Floored(torch.ones(3, dtype=torch.int8).to(DEVICE), torch.ones(()).to(DEVICE))
    replayed = lazytpu.jit(lambda rate: weight * rate)
    found = [replayed(i + 0.5)[0].item() for i in range(8)]
    assert found == [0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 0, 0]


def test_layers_with_wrapped_weights_are_one_loop():
    layers, x = quantized_layers(3), torch.randn(2, 8).to(DEVICE)
    found = gradient(lambda x: lazytpu.scan_layers(layers, x), x)
    assert str(lazytpu.graph(found)).count("scan_layers(") >= 2
    assert_same(found, gradient(layers, x))
