"""Ops of our own that are recorded in place of torchvision's. Their callers check the arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from lazytpu.lowering.private_ops import Tensors, define


@define("suppress(Tensor boxes, Tensor scores, float threshold) -> (Tensor, Tensor)", "Meta")
def suppress(boxes: torch.Tensor, scores: torch.Tensor, _: float) -> tuple[torch.Tensor, ...]:
    """The places of the boxes that are kept, best first, in a longer vector; and their number."""
    return scores.new_empty(scores.shape, dtype=torch.int64), scores.new_empty(
        (), dtype=torch.int32
    )


#: `kind` is `legacy` or `aligned` for bilinear samples, and `mean` for whole pixels.
_REGIONS = "Tensor rois, float scale, int[] bins, int ratio, str kind, bool by_position"


@define(f"pool_regions(Tensor x, {_REGIONS}) -> Tensor", "Meta")
def pool_regions(x: torch.Tensor, rois: torch.Tensor, _: float, bins: Any, *rest: Any) -> Any:
    """`roi_align`, and with `by_position` `ps_roi_align` and `ps_roi_pool`."""
    channels = x.shape[1] // (bins[0] * bins[1]) if rest[-1] else x.shape[1]
    return x.new_empty(rois.shape[0], channels, *bins)


@define(f"pool_regions_backward(Tensor grad, SymInt[] shape, {_REGIONS}) -> Tensor", "Meta")
def pool_regions_backward(grad: torch.Tensor, shape: Sequence[int], *_: Any) -> torch.Tensor:
    return grad.new_empty(shape)


@define("region_maxima(Tensor x, Tensor rois, float scale, int[] bins) -> (Tensor, Tensor)", "Meta")
def region_maxima(x: torch.Tensor, rois: torch.Tensor, _: float, bins: Sequence[int]) -> Any:
    """`roi_pool`: each bin's largest pixel, and its place in the image, or else -1."""
    shape = (rois.shape[0], x.shape[1], *bins)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)


@define(
    "region_maxima_backward(Tensor grad, SymInt[] shape, Tensor rois, Tensor places) -> Tensor",
    "Meta",
)
def region_maxima_backward(grad: torch.Tensor, shape: Sequence[int], *_: Any) -> torch.Tensor:
    return grad.new_empty(shape)


_DEFORMED = (
    "Tensor x, Tensor weight, Tensor offset, Tensor? mask, int[] stride, int[] padding, "
    "int[] dilation"
)


@define(f"deformable_convolution({_DEFORMED}) -> Tensor", "Meta")
def deformable_convolution(
    x: torch.Tensor, weight: torch.Tensor, offset: torch.Tensor, *_: Any
) -> torch.Tensor:
    """`deform_conv2d` without a bias."""
    return x.new_empty(x.shape[0], weight.shape[0], *offset.shape[2:])


@define(f"deformable_convolution_backward(Tensor grad, {_DEFORMED}) -> Tensor[]", "Meta")
def deformable_convolution_backward(grad: torch.Tensor, *args: Any) -> Tensors:
    """The gradients of `x`, the weight, the offsets, and a mask if there is one."""
    return [x.new_empty(x.shape) for x in args[:4] if x is not None]
