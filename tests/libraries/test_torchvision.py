"""torchvision's models, ops and transforms give the CPU's results, with no fallback."""

import pytest
import torch
from torchvision import ops

from tests.support import assert_matches_cpu


def boxes(count, size=20):
    corners = torch.rand(count, 2) * size * 0.7
    return torch.cat([corners, corners + 1 + torch.rand(count, 2) * size * 0.5], 1)


def test_overlaps_of_boxes():
    assert_matches_cpu(ops.generalized_box_iou, boxes(5).requires_grad_(), boxes(3))


def regions(count, images=2):
    """With some that leave the image, one that is empty and one that is inside out."""
    odd = torch.tensor([[-9.0, -7, 40, 45], [30, 30, 50, 50], [4, 4, 4, 4], [9, 8, 3, 2.5]])
    corners = torch.cat([boxes(count), odd])
    return torch.cat([torch.randint(images, (len(corners), 1)), corners], 1)


POOLS = {
    "roi_align": lambda x, rois: ops.roi_align(x, rois, (3, 2), 0.5, 2),
    "adaptive roi_align": lambda x, rois: ops.roi_align(x, rois, (2, 3), 0.7, aligned=True),
    "roi_pool": lambda x, rois: ops.roi_pool(x, rois, (3, 2), 0.5),
    "ps_roi_align": lambda x, rois: ops.ps_roi_align(x, rois, (3, 2), 0.5),
    "ps_roi_pool": lambda x, rois: ops.ps_roi_pool(x, rois, (2, 3), 0.5),
}


@pytest.fixture(params=["exact", "poisoned"])
def either_way(request, tpu_lint):
    if request.param == "poisoned":
        request.getfixturevalue("poisoning")


@pytest.mark.parametrize("name", POOLS)
def test_pooling_of_regions(name, either_way):
    x = torch.randn(2, 12, 9, 11, requires_grad=True)
    assert_matches_cpu(POOLS[name], x, regions(21))
    assert_matches_cpu(POOLS[name], x.detach(), regions(0)[:0])


@pytest.mark.parametrize("count", [0, 1, 50, 700])
def test_suppression(count, either_way):
    def program(corners, scores, kinds):
        rounded = ops.nms(corners.round(), scores.round(decimals=1), 0.2)
        return ops.nms(corners, scores, 0.5), rounded, ops.batched_nms(corners, scores, kinds, 0.3)

    assert_matches_cpu(program, boxes(count), torch.rand(count), torch.randint(3, (count,)))


@pytest.mark.parametrize("spread", [0, 2])
def test_deformable_convolution(spread, either_way):
    """Offsets start at zero, where each sample is on a pixel and the gradient has a corner."""

    def program(x, offset, weight, bias, mask):
        plain = ops.deform_conv2d(x, offset, weight, None, (2, 1), (1, 0), (1, 2))
        return plain, ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask)

    offset, mask = spread * torch.randn(2, 3 * 12, 4, 4), torch.rand(2, 3 * 6, 4, 4)
    inputs = torch.randn(2, 6, 7, 6), offset, torch.randn(4, 3, 3, 2), torch.randn(4), mask
    assert_matches_cpu(program, *(x.requires_grad_() for x in inputs), rtol=1e-5, atol=1e-4)
