"""torchvision's models, ops and transforms give the CPU's results, with no fallback."""

import copy

import pytest
import torch
from torch import nn
from torchvision import ops, tv_tensors
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

import lazytpu
from tests.support import DEVICE, assert_matches_cpu, assert_same, to_device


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


def test_ops_follow_autocast():
    x, rois = torch.randn(2, 12, 9, 11).bfloat16(), regions(5)
    results = []
    for device in (DEVICE, "cpu"):
        with torch.autocast(device, torch.bfloat16):
            results.append(POOLS["roi_align"](x.to(device), rois.to(device)))
    assert_same(*results)
    assert not lazytpu.metrics().fallbacks


@pytest.mark.optimized
def test_uint8_images_get_the_cpus_levels():
    def program(x):
        colours = [
            (v.rgb_to_grayscale(x), v.adjust_saturation(x, 1.4), v.adjust_contrast(x, 0.7))
            for v in (v1, v2)
        ]
        hues = [v.adjust_hue(x, -0.23) for v in (v1, v2)]
        cropped = v2.resized_crop(x, 3, 2, 30, 40, [64, 17], InterpolationMode.BICUBIC)
        image = v2.resize(tv_tensors.Image(x[0]), [20]).as_subclass(torch.Tensor)
        return colours, hues, v2.resize(x, [20, 70]), cropped, image

    assert_matches_cpu(program, torch.randint(256, (2, 3, 161, 153), dtype=torch.uint8))


class Pyramid(nn.Module):
    out_channels = 8

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 8, 2, 2)

    def forward(self, images):
        fine = self.fine(images).tanh()
        return {"0": fine, "1": self.coarse(fine)}


def small_mask_rcnn():
    from torchvision.models.detection import faster_rcnn, mask_rcnn

    return MaskRCNN(
        Pyramid(),
        min_size=64,
        max_size=96,
        rpn_anchor_generator=AnchorGenerator(((12,), (28,)), ((0.5, 1, 2),) * 2),
        rpn_pre_nms_top_n_train=150,
        rpn_post_nms_top_n_train=40,
        rpn_post_nms_top_n_test=20,
        rpn_batch_size_per_image=32,
        box_roi_pool=ops.MultiScaleRoIAlign(
            ["0", "1"], 3, 2, canonical_scale=20, canonical_level=3
        ),
        box_head=faster_rcnn.TwoMLPHead(8 * 9, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 3),
        box_batch_size_per_image=16,
        box_detections_per_img=3,
        mask_roi_pool=ops.MultiScaleRoIAlign(["0", "1"], 4, 2),
        mask_head=mask_rcnn.MaskRCNNHeads(8, [8], 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(8, 8, 3),
    )


def test_mask_rcnn_trains_and_detects(monkeypatch, tpu_lint):
    randperm = torch.randperm  # the device's random stream is not the CPU's
    monkeypatch.setattr(torch, "randperm", lambda n, device: randperm(n).to(device))
    host, images = small_mask_rcnn(), [torch.rand(3, 48, 60), torch.rand(3, 70, 56)]
    targets = [
        {
            "boxes": boxes(2, 36) + torch.tensor([0, 0, 8, 8]),
            "labels": torch.tensor([1, 2]),
            "masks": torch.randint(2, (2, *image.shape[1:]), dtype=torch.uint8),
        }
        for image in images
    ]

    def run(model, images, targets):
        torch.manual_seed(1)
        optimizer, results = torch.optim.SGD(model.parameters(), 0.02), []
        for _ in range(2):
            optimizer.zero_grad()
            results.append(losses := model(images, targets))
            sum(losses.values()).backward()
            optimizer.step()
            lazytpu.mark_step()
        with torch.no_grad():
            return results, model.eval()(images[:1])

    found = run(copy.deepcopy(host).to(DEVICE), *to_device((images, targets)))
    assert_same(found, run(host, images, targets), rtol=1e-4, atol=1e-4)
    assert not lazytpu.metrics().fallbacks
