"""torchvision's ops for detection. They are known by name, so that it need not be installed."""

from typing import Any

import torch

from lazytpu.hlo.reductions import window_count
from lazytpu.lowering import vision_ops
from lazytpu.record.dispatch import call
from lazytpu.record.dispatch_table import handler

Tensor = torch.Tensor


def _handler(name: str) -> Any:
    return handler(f"torchvision.{name}.default")


def _require(good: bool, message: str) -> None:
    if not good:
        raise RuntimeError(message)


def _require_one_dtype(name: str, *tensors: Tensor) -> None:
    found = list(dict.fromkeys(x.dtype for x in tensors))
    good = len(found) == 1 and found[0].is_floating_point
    _require(good, f"{name}: expected tensors of one floating-point dtype, but got {found}")


@_handler("nms")
def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """It makes one host read, for the number of boxes that are kept."""
    _require(
        scores.dim() == 1 and boxes.shape == (len(scores), 4),
        f"nms: expected boxes of shape [N, 4] and scores of shape [N], but got {list(boxes.shape)} "
        f"and {list(scores.shape)}",
    )
    if not len(scores):
        return boxes.new_empty(0, dtype=torch.int64)
    _require_one_dtype("nms", boxes, scores)
    order, count = call(vision_ops.suppress, boxes, scores, threshold)
    return order[: int(count)].clone()


def _check_regions(name: str, x: Tensor, rois: Tensor, bins: list[int]) -> None:
    _require(x.dim() == 4, f"{name}: input must have 4 dimensions, but has {x.dim()}")
    _require(rois.dim() == 2 and rois.shape[1] == 5, "rois must have shape as Tensor[K, 5]")
    _require(min(bins) > 0, f"{name}: the output size must be positive, but is {bins}")
    _require_one_dtype(name, x, rois)


@_handler("roi_align")
def roi_align(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Tensor:
    _check_regions("roi_align", x, rois, bins := [height, width])
    kind = "aligned" if aligned else "legacy"
    return call(vision_ops.pool_regions, x, rois, scale, bins, ratio, kind, False)


@_handler("_roi_align_backward")
def roi_align_backward(grad: Tensor, rois: Tensor, scale: float, *rest: Any) -> Tensor:
    bins, shape, ratio, kind = rest[:2], rest[2:6], rest[6], "aligned" if rest[7] else "legacy"
    return call(
        vision_ops.pool_regions_backward, grad, shape, rois, scale, bins, ratio, kind, False
    )


@_handler("roi_pool")
def roi_pool(x: Tensor, rois: Tensor, scale: float, *bins: int) -> tuple[Tensor, Tensor]:
    _check_regions("roi_pool", x, rois, list(bins))
    return call(vision_ops.region_maxima, x, rois, scale, bins)


@_handler("_roi_pool_backward")
def roi_pool_backward(grad: Tensor, rois: Tensor, places: Tensor, *rest: Any) -> Tensor:
    return call(vision_ops.region_maxima_backward, grad, rest[3:], rois, places)


def _by_position(
    name: str, x: Tensor, rois: Tensor, scale: float, bins: list[int], ratio: int, kind: str
) -> tuple[Tensor, Tensor]:
    """The pooled values, and the channel that each comes from."""
    _check_regions(name, x, rois, bins)
    message = "input channels must be a multiple of pooling height * pooling width"
    _require(x.shape[1] % (bins[0] * bins[1]) == 0, message)
    out = call(vision_ops.pool_regions, x, rois, scale, bins, ratio, kind, True)
    channels = torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
    return out, channels.view(out.shape[1:]).repeat(len(out), 1, 1, 1)


@_handler("ps_roi_align")
def ps_roi_align(x: Tensor, rois: Tensor, scale: float, *rest: int) -> tuple[Tensor, Tensor]:
    return _by_position("ps_roi_align", x, rois, scale, list(rest[:2]), rest[2], "aligned")


@_handler("_ps_roi_align_backward")
def ps_roi_align_backward(
    grad: Tensor, rois: Tensor, _: Tensor, scale: float, *rest: int
) -> Tensor:
    options = rois, scale, rest[:2], rest[2], "aligned", True
    return call(vision_ops.pool_regions_backward, grad, rest[3:], *options)


@_handler("ps_roi_pool")
def ps_roi_pool(x: Tensor, rois: Tensor, scale: float, *bins: int) -> tuple[Tensor, Tensor]:
    return _by_position("ps_roi_pool", x, rois, scale, list(bins), 0, "mean")


@_handler("_ps_roi_pool_backward")
def ps_roi_pool_backward(grad: Tensor, rois: Tensor, _: Tensor, scale: float, *rest: int) -> Tensor:
    options = rois, scale, rest[:2], 0, "mean", True
    return call(vision_ops.pool_regions_backward, grad, rest[2:], *options)


@_handler("deform_conv2d")
def deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *rest: Any
) -> Tensor:
    stride, padding, dilation, (groups, sets, has_mask) = rest[:2], rest[2:4], rest[4:6], rest[6:]
    _require(x.dim() == weight.dim() == 4, "deform_conv2d: input and weight must have 4 dimensions")
    _require(
        min(*weight.shape[2:], *stride, *dilation, groups, sets) > 0 and min(padding) >= 0,
        f"deform_conv2d: bad kernel {list(weight.shape[2:])}, stride {stride}, padding {padding}, "
        f"dilation {dilation} or number of groups",
    )
    (batch, channels), taps = x.shape[:2], weight.shape[2] * weight.shape[3]
    _require(
        weight.shape[1] * groups == channels and not (len(weight) % groups or channels % sets),
        f"deform_conv2d: {channels} channels do not suit a weight of shape {list(weight.shape)} "
        f"and {sets} groups of offsets",
    )
    sides = [(each, each) for each in padding]
    out = list(map(window_count, x.shape[2:], weight.shape[2:], stride, sides, dilation))
    _require(min(out) > 0, f"deform_conv2d: Calculated output size too small: {out}")
    expected = {"offset": (offset, [batch, 2 * sets * taps, *out]), "bias": (bias, [len(weight)])}
    if has_mask:
        expected["mask"] = mask, [batch, sets * taps, *out]
    for name, (given, shape) in expected.items():
        message = f"deform_conv2d: {name} must have shape {shape}, but has {list(given.shape)}"
        _require(list(given.shape) == shape, message)
    _require_one_dtype("deform_conv2d", x, weight, offset, *[mask] * has_mask)
    operands = x, weight, offset, mask if has_mask else None
    y = call(vision_ops.deformable_convolution, *operands, stride, padding, dilation)
    return y + bias.view(-1, 1, 1)


@_handler("_deform_conv2d_backward")
def deform_conv2d_backward(
    grad: Tensor, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, _: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    steps, has_mask = (rest[:2], rest[2:4], rest[4:6]), rest[8]
    operands = grad.to(x.dtype), x, weight, offset, mask if has_mask else None
    grads = call(vision_ops.deformable_convolution_backward, *operands, *steps)
    return *grads[:3], grads[3] if has_mask else torch.zeros_like(mask), grad.sum((0, 2, 3))
