import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.ops.nn_cases import assert_cases_match, assert_float32_cases_match, randn


def resize(mode, **options):
    return partial(F.interpolate, mode=mode, **options)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest(mode):
    assert_float32_cases_match(
        [
            (resize(mode, scale_factor=1.7), randn(2, 2, 41)),
            (resize(mode, scale_factor=(2, 0.5)), randn(1, 2, 4, 6)),
            (resize(mode, scale_factor=(1.05, 2.05)), randn(1, 2, 9, 10)),
            (resize(mode, size=(5, 1, 3)), randn(1, 2, 3, 4, 3)),
            (resize(mode, size=(7, 3)), torch.randint(0, 256, (1, 2, 4, 6), dtype=torch.uint8)),
        ]
    )


@pytest.mark.parametrize("align_corners", [False, True])
def test_blending(align_corners):
    blend = partial(resize, align_corners=align_corners)
    assert_float32_cases_match(
        [
            (blend("linear", scale_factor=0.6), randn(2, 2, 41)),
            (blend("linear", size=1500), randn(1, 2, 1100)),
            (blend("bilinear", scale_factor=(3, 0.25)), randn(1, 2, 20, 40)),
            (blend("bilinear", size=(1, 4)), randn(0, 2, 3, 1)),
            (blend("trilinear", scale_factor=1.7), randn(1, 1, 3, 4, 1)),
            (blend("bicubic", scale_factor=(1.05, 2)), randn(1, 2, 9, 20)),
            (blend("bilinear", size=(7, 5), antialias=True), randn(1, 2, 90, 20)),
            (blend("bicubic", scale_factor=(0.37, 1.7), antialias=True), randn(1, 2, 60, 20)),
        ],
        rtol=1e-5,
        atol=2e-5,
    )


def test_nan_and_infinity_reach_only_their_neighbours():
    x = torch.randn(1, 1, 12, 12)
    x[0, 0, 2, 3], x[0, 0, 8, 8], x[0, 0, 8, 9] = math.nan, math.inf, -math.inf
    assert_cases_match(
        (resize(mode, size=size), x)
        for mode in ("nearest", "bilinear", "bicubic", "area")
        for size in (24, 14)
    )


def test_other_dtypes():
    assert_cases_match([(resize("bicubic", size=(5, 8)), randn(1, 2, 3, 4, dtype=torch.float64))])
    half = randn(1, 2, 3, 4, dtype=torch.bfloat16)
    assert_cases_match([(resize("bilinear", size=(5, 8)), half)], rtol=2e-2, atol=2e-2)
