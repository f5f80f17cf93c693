import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.ops.nn_cases import assert_cases_match, assert_float32_cases_match, randn
from tests.support import DEVICE


def test_max_pooling():
    def pool(fn, *geometry, **options):
        return lambda x: fn(x, *geometry, return_indices=True, **options)

    assert_float32_cases_match(
        [
            (partial(F.max_pool1d, kernel_size=3, stride=2, ceil_mode=True), randn(2, 3, 8)),
            (pool(F.max_pool2d, 2), randn(2, 3, 7, 6)),
            (pool(F.max_pool2d, 3, 2, 1), randn(3, 8, 9)),
            (pool(F.max_pool2d, (3, 2), (2, 3), 1, (2, 1), ceil_mode=True), randn(1, 2, 8, 9)),
            (pool(F.max_pool2d, 3, 1, 1, 2), randn(1, 1, 3, 4)),
            (pool(F.max_pool2d, 7, 1, 3), randn(1, 2, 8, 8)),
            (pool(F.max_pool2d, 2), randn(0, 2, 4, 4)),
            (pool(F.max_pool3d, (2, 3, 2), 2, (0, 1, 1), ceil_mode=True), randn(2, 2, 5, 6, 4)),
            (pool(F.max_pool2d, 2, 1, 1), torch.randint(-9, 0, (1, 2, 4, 4))),
            (pool(F.max_pool2d, 2), randn(1, 2, 4, 4, dtype=torch.bfloat16)),
        ]
    )


def test_max_pooling_of_ties_nans_and_infinities():
    x = torch.randint(0, 2, (1, 3, 6, 7)).float()
    x[0, 1] = -math.inf
    x[0, 2, 1:3, 2:4] = math.nan
    x.requires_grad_()
    assert_cases_match(
        [
            (lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x),
            (lambda x: F.adaptive_max_pool2d(x, (4, 3), return_indices=True), x),
        ]
    )


def test_average_pooling():
    assert_float32_cases_match(
        [
            (lambda x: F.avg_pool1d(x, 3, 2, 1, True, False), randn(2, 3, 8)),
            (lambda x: F.avg_pool2d(x, 2), randn(2, 3, 7, 6)),
            (lambda x: F.avg_pool2d(x, 2, 2, 1, True), randn(3, 5, 6)),
            (lambda x: F.avg_pool2d(x, (3, 2), (2, 3), 1, True, True), randn(1, 2, 8, 9)),
            (lambda x: F.avg_pool2d(x, 3, 1, 1, divisor_override=5), randn(1, 2, 4, 4)),
            (lambda x: F.avg_pool3d(x, 3, 2, 1, True, False), randn(1, 2, 4, 6, 5)),
            (lambda x: F.avg_pool2d(x, 2), randn(0, 2, 4, 4)),
            (lambda x: F.avg_pool2d(x, 2), torch.randint(-9, 9, (1, 2, 4, 4))),
        ]
    )


def test_pooling_to_a_size():
    def largest(fn, *sizes):
        return lambda x, *samples: fn(
            x, *sizes, return_indices=True, **dict(zip(["_random_samples"], samples, strict=False))
        )

    assert_float32_cases_match(
        [
            (lambda x: F.adaptive_avg_pool1d(x, 7), randn(2, 3, 4)),
            (lambda x: F.adaptive_avg_pool2d(x, (3, 2)), randn(2, 3, 7, 6)),
            (lambda x: F.adaptive_avg_pool3d(x, (1, 8, None)), randn(2, 5, 4, 3)),
            (largest(F.adaptive_max_pool1d, 3), randn(2, 3, 8)),
            (largest(F.adaptive_max_pool2d, (2, 3)), randn(2, 3, 8, 6)),
            (largest(F.adaptive_max_pool3d, (2, 5, 3)), randn(2, 5, 4, 7)),
            (largest(F.fractional_max_pool2d, 2, (4, 3)), randn(2, 3, 9, 8), torch.rand(2, 3, 2)),
            (
                largest(F.fractional_max_pool3d, 2, (3, 1, 4)),
                randn(2, 7, 5, 8),
                torch.rand(1, 2, 3),
            ),
            (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), randn(2, 4, 6)),
            (
                lambda x: F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2),
                randn(1, 2, 4, 2, 4),
            ),
        ]
    )


def test_unpooling_to_a_bad_index_raises():
    x, index = torch.ones(1, 1, 1, 1, device=DEVICE), torch.full((1, 1, 1, 1), 4, device=DEVICE)
    with pytest.raises(RuntimeError, match="invalid max index: 4"):
        F.max_unpool2d(x, index, 2).cpu()
