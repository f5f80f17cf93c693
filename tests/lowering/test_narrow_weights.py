"""Quantized weights stay narrow between the forward and the backward pass."""

import functools
import re

import pytest
import torch

import lazytpu
from tests.support import assert_same, needs_gpu_compiler, temporary_bytes, to_device

WIDTH, DEPTH = 256, 12


class QuantizedProduct(torch.autograd.Function):
    """As bitsandbytes does, it saves the codes and widens them again."""

    @staticmethod
    def forward(ctx, codes, scale, x):
        ctx.save_for_backward(codes, scale)
        return x @ (codes * scale).T

    @staticmethod
    def backward(ctx, grad):
        codes, scale = ctx.saved_tensors
        return None, None, grad @ (codes * scale)


def quantized_weights():
    codes = torch.randint(-128, 128, (DEPTH, WIDTH, WIDTH), dtype=torch.int8)
    return [(each.clone(), torch.rand(WIDTH, 1) / 700) for each in codes]


def gradient(weights, x, scans=False):
    layers = [functools.partial(QuantizedProduct.apply, *weight) for weight in weights]
    x = x.detach().requires_grad_()
    y = lazytpu.scan_layers(layers, x) if scans else functools.reduce(lambda y, f: f(y), layers, x)
    return torch.autograd.grad(y.square().sum(), x)[0]


@pytest.mark.parametrize("scans", [False, True])
def test_a_step_holds_few_wide_weights(scans, whole):
    args = quantized_weights(), torch.randn(2, WIDTH)
    found = gradient(*to_device(args), scans)
    assert temporary_bytes(found) < DEPTH / 2 * WIDTH * WIDTH * 4
    assert_same(found, gradient(*args), rtol=1e-4, atol=1e-4)


def test_fences_take_padded_activations(whole, poisoning):
    args = quantized_weights()[:2], torch.randn(3, WIDTH)
    assert_same(gradient(*to_device(args)), gradient(*args))
    assert "optimization_barrier" in lazytpu.last_graph().stablehlo()


def test_each_read_waits_for_the_layer_before_it():
    found = gradient(*to_device((quantized_weights()[:3], torch.randn(2, WIDTH))))
    fences = re.findall(r"optimization_barrier.* -> (.*)", lazytpu.graph(found).stablehlo())
    assert len(fences) == 5 and all(f"2x{WIDTH}xf32" in each for each in fences)


@needs_gpu_compiler
def test_a_gpu_holds_few_wide_weights():
    found = gradient(*to_device((quantized_weights(), torch.randn(2, WIDTH))))
    assert dict(lazytpu.graph(found).compile_for("h100").memory)["temporaries"] < 24 * WIDTH**2
