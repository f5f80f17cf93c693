"""The ops of detection models against plain definitions. `tests/libraries` has torchvision."""

import pytest
import torch
import torch.nn.functional as F

from lazytpu.record.handlers import torchvision as ops
from tests.support import DEVICE, assert_matches_cpu, assert_same, to_device

pytestmark = pytest.mark.usefixtures("tpu_lint")


def greedy(boxes, scores, threshold):
    corners = boxes[:, None, :2].maximum(boxes[:, :2]), boxes[:, None, 2:].minimum(boxes[:, 2:])
    shared = (corners[1] - corners[0]).clamp(min=0).prod(2)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    hits, kept = (shared / (areas[:, None] + areas - shared)).double() > threshold, []
    for i in scores.argsort(descending=True, stable=True).tolist():
        if not hits[i, kept].any():
            kept.append(i)
    return torch.tensor(kept)


def test_suppression_is_found_by_torchvisions_name(poisoning):
    corners, scores = torch.randint(20, (150, 2)).float(), torch.rand(150).round(decimals=1)
    boxes = torch.cat([corners, corners + torch.randint(1, 9, (150, 2))], 1)
    with torch.library._scoped_library("torchvision", "FRAGMENT") as library:
        if not hasattr(torch.ops.torchvision, "nms"):
            library.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
            library.impl("nms", greedy, "CPU")
        assert_matches_cpu(torch.ops.torchvision.nms, boxes, scores, 0.2)


def test_regions_on_whole_pixels_are_pooled_windows():
    x, grad = torch.randn(2, 3, 7, 9, requires_grad=True), torch.randn(1, 3, 2, 3)
    device_x, device_grad, rois = to_device((x.detach(), grad, torch.tensor([[1.0, 4, 2, 16, 10]])))
    means = ops.roi_align(device_x, rois, 0.5, 2, 3, -1, True)
    means_grad = ops.roi_align_backward(device_grad, rois, 0.5, 2, 3, *x.shape, -1, True)
    maxima, places = ops.roi_pool(device_x, rois, 0.5, 2, 3)
    maxima_grad = ops.roi_pool_backward(device_grad, rois, places, 0.5, 2, 3, *x.shape)
    expected = (
        F.avg_pool2d(x[1:, :, 1:5, 2:8], 2),
        F.adaptive_max_pool2d(x[1:, :, 1:6, 2:9], (2, 3)),
    )
    assert_same((means, maxima), expected)
    assert_same([means_grad, maxima_grad], [torch.autograd.grad(y, x, grad)[0] for y in expected])


def test_a_region_must_be_in_one_of_the_images():
    x, rois = torch.ones(2, 1, 3, 3, device=DEVICE), torch.tensor([[2.0, 0, 0, 1, 1]]).to(DEVICE)
    with pytest.raises(IndexError, match="in image 2, but the batch has 2"):
        ops.roi_align(x, rois, 1.0, 1, 1, 1, False).cpu()


def test_equal_offsets_convolve_a_shifted_image():
    inputs = torch.randn(2, 4, 6, 5), torch.randn(6, 2, 2, 3), torch.tensor(0.25), torch.randn(6)
    x, weight, shift, bias = (each.requires_grad_() for each in inputs)
    expected = (
        F.conv2d(x.lerp(F.pad(x, (0, 0, -1, 1)), shift), weight, bias, groups=2) / 2
        + bias.view(6, 1, 1) / 2
    )
    offset = torch.tensor([0.25, 0]).repeat(6).view(1, 12, 1, 1).expand(2, 12, 5, 3)
    operands = to_device(
        [each.detach() for each in (x, weight, offset, torch.full((2, 6, 5, 3), 0.5), bias)]
    )
    options, grad = (1, 1, 0, 0, 1, 1, 2, 1, True), torch.randn(2, 6, 5, 3)
    assert_same(ops.deform_conv2d(*operands, *options), expected)
    grads = ops.deform_conv2d_backward(grad.to(DEVICE), *operands, *options)
    found = grads[0], grads[1], grads[2][:, ::2].sum(), grads[4]
    assert_same(found, torch.autograd.grad(expected, inputs, grad), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_uint8_images_are_resized_to_the_cpus_levels(mode, request):
    def program(x):
        plain = F.interpolate(x, (26, 7), mode=mode, align_corners=True)
        return plain, F.interpolate(x, (4, 40), mode=mode, antialias=True)

    if mode == "bicubic":
        request.getfixturevalue("poisoning")
    assert_matches_cpu(program, torch.randint(256, (2, 3, 13, 21), dtype=torch.uint8))


@pytest.mark.optimized
def test_a_change_of_colour_gives_the_cpus_levels():
    def saturate(x):
        grey = (0.2989 * x[0] + 0.587 * x[1] + 0.114 * x[2]).to(torch.uint8)
        return (1.4 * x + (1 - 1.4) * grey).clamp(0, 255).to(torch.uint8)

    assert_matches_cpu(saturate, torch.randint(256, (3, 2000), dtype=torch.uint8))
