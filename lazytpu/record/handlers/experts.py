"""The grouped products of a mixture of experts."""

from typing import Any

import torch

from lazytpu.lowering.private_ops import grouped_product
from lazytpu.lowering.registry import aten
from lazytpu.record.dispatch import call
from lazytpu.record.dispatch_table import handler


@handler(aten._grouped_mm.default)
def grouped_mm(
    x: torch.Tensor, y: torch.Tensor, ends: Any = None, bias: Any = None, dtype: Any = None
) -> torch.Tensor:
    """The meta kernel refuses dtypes and alignments that work here."""

    def require(good: bool, what: str) -> None:
        if not good:
            raise RuntimeError(f"grouped_mm: {what}")

    require({x.dim(), y.dim()} <= {2, 3}, f"operands must be 2-d or 3-d, not {x.dim()}, {y.dim()}")
    require(x.dtype == y.dtype, f"expected one dtype, got {x.dtype} and {y.dtype}")
    require(x.is_floating_point(), f"expected floating-point operands, got {x.dtype}")
    require(dtype in (None, x.dtype), "the result must have the operands' dtype")
    require(bias is None, "a bias is not supported")
    require(x.shape[-1] == y.shape[-2], f"cannot multiply {list(x.shape)} by {list(y.shape)}")
    require(
        (ends is None) == (x.dim() == y.dim() == 3), "offsets go with a 2-d operand, and only so"
    )
    if ends is None:
        return call(aten.bmm.default, x, y)
    require(ends.dim() == 1 and ends.dtype == torch.int32, "offsets must be a vector of int32")
    counts = {len(ends), *(len(operand) for operand in (x, y) if operand.dim() == 3)}
    require(len(counts) == 1, "there must be one offset for each matrix")
    return call(grouped_product, x, y, ends)
