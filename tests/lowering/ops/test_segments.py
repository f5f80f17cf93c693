"""Reductions over segments, and histograms."""

import math

import pytest
import torch

from tests.support import DEVICE, assert_matches_cpu


def test_segment_reductions_and_their_gradients(tpu_lint):
    def program(x, lengths, offsets):
        return [
            torch.segment_reduce(x, how, axis=1, **given)
            for how in ("sum", "mean", "max", "prod")
            for given in ({"lengths": lengths}, {"offsets": offsets, "initial": 2})
        ]

    x = torch.tensor([[1.0, 0, 3, 3, 0], [2, 0, 0, 5, -1]], requires_grad=True)
    lengths, offsets = torch.tensor([[2, 0, 3], [1, 3, 1]]), torch.tensor([[0, 2, 4], [1, 1, 5]])
    assert_matches_cpu(program, x, lengths, offsets)


def test_lengths_must_cover_the_data():
    x, lengths = torch.ones(4, device=DEVICE), torch.tensor([1, 2], device=DEVICE)
    with pytest.raises(RuntimeError, match="must sum to"):
        torch.segment_reduce(x, "sum", lengths=lengths).cpu()


def test_histograms():
    def program(x, weight, edges):
        return (
            torch.histogram(x, 5),
            torch.histogram(x[:, 0], edges, weight=weight, density=True),
            torch.histogram(x.where(x > 0, math.inf), 3, range=(0.5, 1.5)),
            torch.histogramdd(x, [2, 3], weight=weight, density=True),
        )

    assert_matches_cpu(program, torch.randn(30, 2), torch.rand(30), torch.tensor([-1.0, 0, 0.3, 2]))
