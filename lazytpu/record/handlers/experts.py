"""The grouped products of a mixture of experts."""

from typing import Any

import torch
import torch.nn.functional as F

from lazytpu.lowering.private_ops import grouped_outer_product, grouped_product
from lazytpu.lowering.registry import aten
from lazytpu.record.dispatch import call
from lazytpu.record.dispatch_table import handler


def _require(good: bool, what: str) -> None:
    if not good:
        raise RuntimeError(f"grouped_mm: {what}")


def _check_shapes(x: torch.Tensor, y: torch.Tensor, ends: Any, bias: Any) -> None:
    _require({x.dim(), y.dim()} <= {2, 3}, f"operands must be 2-d or 3-d, not {x.dim()}, {y.dim()}")
    _require(bias is None, "a bias is not supported")
    _require(x.shape[-1] == y.shape[-2], f"cannot multiply {list(x.shape)} by {list(y.shape)}")
    _require(
        (ends is None) == (x.dim() == y.dim() == 3), "offsets go with a 2-d operand, and only so"
    )
    if ends is not None:
        _require(ends.dim() == 1 and ends.dtype == torch.int32, "offsets must be a vector of int32")
        counts = {len(ends), *(len(operand) for operand in (x, y) if operand.dim() == 3)}
        _require(len(counts) == 1, "there must be one offset for each matrix")


def _product(x: torch.Tensor, y: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    if x.dim() == 3:
        return _product(y.mT, x.mT, ends).mT.contiguous()
    if y.dim() == 2:
        return call(grouped_outer_product, x.mT, y, ends)
    if y.mT.is_contiguous():  # reading the transposed view would copy all the experts
        return call(grouped_product, x, y.mT, ends, 2)
    return call(grouped_product, x, y, ends, 1)


@handler(aten._grouped_mm.default)
def grouped_mm(
    x: torch.Tensor, y: torch.Tensor, ends: Any = None, bias: Any = None, dtype: Any = None
) -> torch.Tensor:
    """The meta kernel refuses dtypes and alignments that work here."""
    _check_shapes(x, y, ends, bias)
    _require(x.dtype == y.dtype, f"expected one dtype, got {x.dtype} and {y.dtype}")
    is_float = x.is_floating_point() and x.itemsize > 1
    _require(is_float, f"expected floating-point operands of 16 bits or more, got {x.dtype}")
    _require(dtype in (None, x.dtype), "the result must have the operands' dtype")
    return call(aten.bmm.default, x, y) if ends is None else _product(x, y, ends)


@handler(aten._scaled_grouped_mm.default)
def scaled_grouped_mm(
    x: torch.Tensor,
    y: torch.Tensor,
    x_scales: torch.Tensor,
    y_scales: torch.Tensor,
    ends: Any = None,
    bias: Any = None,
    result_scale: Any = None,
    dtype: Any = None,
    is_fast: bool = False,
) -> torch.Tensor:
    """Float8, with a scale for each row of `x` and each column of `y` in each group."""
    _check_shapes(x, y, ends, bias)
    _require(result_scale is None, "scale_result is not supported")
    are_float8 = all(str(each.dtype).startswith("torch.float8") for each in (x, y))
    _require(are_float8, f"expected float8 operands, got {x.dtype} and {y.dtype}")
    groups = len(x if ends is None else ends)
    for scales, size, matrix, other in (
        (x_scales, x.shape[-2], x, y),
        (y_scales, y.shape[-1], y, x),
    ):
        shape = [groups, size] if matrix.dim() == 3 else [size * groups ** (other.dim() == 2)]
        is_rowwise = scales.dtype == torch.float32 and list(scales.shape) == shape
        _require(is_rowwise, f"expected float32 scales of shape {shape}, for rows or columns")
    if ends is None:
        total = call(aten.bmm.dtype, x.bfloat16(), y.bfloat16(), torch.float32)
    else:
        total = _product(x, y, ends)
    if x.dim() == y.dim():
        x_scales, y_scales = x_scales.reshape(groups, -1, 1), y_scales.reshape(groups, 1, -1)
    elif x.dim() == 2:
        x_scales, y_scales = x_scales[:, None], y_scales[_groups_of(len(x), ends)]
    else:
        x_scales = x_scales[_groups_of(y.shape[1], ends)].mT
    return (total * x_scales * y_scales).to(dtype or torch.bfloat16)


def _groups_of(length: int, ends: torch.Tensor) -> torch.Tensor:
    rows = torch.arange(length, dtype=ends.dtype, device=ends.device)
    return (rows[:, None] >= ends[:-1]).sum(1)


@handler(aten._scaled_grouped_mm_v2.default)
def scaled_grouped_mm_by_recipes(x: torch.Tensor, y: torch.Tensor, *args: Any) -> torch.Tensor:
    x_scales, x_recipes, _, y_scales, y_recipes, _, *rest = args
    ends, bias, dtype, contraction = [*rest, *[None] * 4][:4]
    is_rowwise = x_recipes == y_recipes == [F.ScalingType.RowWise.value]
    _require(is_rowwise and len(x_scales) == len(y_scales) == 1, "scales must be RowWise")
    _require(not contraction, "contraction_dim is not supported")
    return scaled_grouped_mm(x, y, x_scales[0], y_scales[0], ends, bias, None, dtype)
