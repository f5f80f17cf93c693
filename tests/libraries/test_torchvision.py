"""torchvision's models, ops and transforms give the CPU's results, with no fallback."""

import torch
from torchvision import ops

from tests.support import assert_matches_cpu


def boxes(count, size=20):
    corners = torch.rand(count, 2) * size * 0.7
    return torch.cat([corners, corners + 1 + torch.rand(count, 2) * size * 0.5], 1)


def test_overlaps_of_boxes():
    assert_matches_cpu(ops.generalized_box_iou, boxes(5).requires_grad_(), boxes(3))
