"""Padding, patches and grid sampling."""

from functools import partial

import pytest
import torch.nn.functional as F

from tests.lowering.ops.nn_cases import assert_float32_cases_match, randn


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding(mode):
    assert_float32_cases_match(
        (partial(F.pad, pad=widths, mode=mode), randn(*shape))
        for widths, shape in [
            ((3, 1), (2, 4)),
            ((-2, 3, 0, -1), (1, 2, 3, 5)),
            ((1, 2, 2, 0, -1, 1), (1, 2, 3, 3, 4)),
        ]
    )


def test_patches():
    geometry = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 0), "stride": (1, 2)}
    assert_float32_cases_match(
        [
            (partial(F.unfold, **geometry), randn(2, 2, 5, 8)),
            (partial(F.unfold, kernel_size=2, stride=3), randn(2, 7, 5)),
            (partial(F.unfold, kernel_size=(1, 70)), randn(1, 1, 2, 72)),
            (partial(F.fold, output_size=(5, 8), **geometry), randn(12, 15)),
            (lambda x: x.unfold(0, 5, 2), randn(10, 3)),
            (lambda x: x.unfold(0, 1, 1), randn()),
            (lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2) * 2, 3), randn(1, 4, 3, 3)),
            (lambda x: F.channel_shuffle(x, 2), randn(1, 4, 3)),
        ]
    )


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_grid_sampling(padding_mode):
    def sample(mode, align_corners):
        return lambda x, grid: F.grid_sample(x, 2 * grid, mode, padding_mode, align_corners)

    assert_float32_cases_match(
        [
            (sample("bilinear", False), randn(2, 3, 4, 5), randn(2, 5, 6, 2)),
            (sample("nearest", True), randn(2, 3, 1, 5), randn(2, 5, 6, 2)),
            (sample("bicubic", False), randn(2, 3, 4, 5), randn(2, 5, 6, 2)),
            (sample("bilinear", True), randn(1, 2, 3, 4, 5), randn(1, 4, 5, 6, 3)),
        ],
        rtol=1e-4,
        atol=1e-4,
    )


def test_affine_grid():
    assert_float32_cases_match(
        [
            (partial(F.affine_grid, size=(2, 1, 3, 4), align_corners=False), randn(2, 2, 3)),
            (partial(F.affine_grid, size=(1, 1, 2, 3, 2), align_corners=True), randn(1, 3, 4)),
        ]
    )
