"""What products cost on a TPU."""

import dataclasses
import warnings
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import lazytpu
from lazytpu.diagnostics import journal
from lazytpu.errors import PerformanceWarning
from lazytpu.runtime import client, cross_compiler
from tests.support import DEVICE


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).to(DEVICE)


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (torch.bmm, [(3, 4, 5), (3, 5, 6)]),
        (lambda x, w: F.conv1d(x, w, padding=4, dilation=3), [(2, 3, 9), (4, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, stride=2, padding=1, groups=2), [(2, 4, 7, 6), (6, 2, 3, 2)]),
        (lambda x, w: F.conv_transpose2d(x, w, stride=3, padding=1), [(2, 3, 4, 5), (3, 2, 4, 2)]),
    ],
)
def test_flops_are_counted_as_xla_counts_them(product, shapes):
    inputs = [ones(*shape).requires_grad_() for shape in shapes]
    out = product(*inputs)
    for result in (out, *torch.autograd.grad(out, inputs, ones(*out.shape))):
        graph = lazytpu.graph(result)
        counted = Counter(dict(graph._code.product_flops))
        assert counted == {6: cross_compiler.count_flops(graph.stablehlo())}


def test_six_passes_are_announced_once_where_they_matter(monkeypatch):
    def step(size, dtype=torch.float32):
        x, small = ones(size, size, dtype=dtype), ones(2, 2)
        held = x @ x, small @ small
        lazytpu.mark_step()
        assert held[0].cpu().eq(size).all()

    monkeypatch.setattr(journal, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if client.get().platform != "tpu":
            step(17)
        monkeypatch.setattr(client, "_client", dataclasses.replace(client.get(), platform="tpu"))
        step(18, torch.float16)
        torch.set_float32_matmul_precision("high")
        try:
            step(19)
        finally:
            torch.set_float32_matmul_precision("highest")
        assert not [each for each in caught if "passes" in str(each.message)]
        step(20)
        step(21)
    (said,) = [each for each in caught if "six bfloat16 passes" in str(each.message)]
    assert said.category is PerformanceWarning and said.filename == __file__
    assert "set_float32_matmul_precision" in str(said.message)
