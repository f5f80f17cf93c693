"""The grouped products of a mixture of experts."""

from typing import Any

import torch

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
