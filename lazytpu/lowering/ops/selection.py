"""The fixed-shape parts of the ops whose result's size depends on values."""

import torch

from lazytpu.ir.types import contiguous_strides
from lazytpu.lowering import hlo, lines
from lazytpu.lowering.context import Context
from lazytpu.lowering.registry import aten, rule
from lazytpu.lowering.value import Value


@rule(aten.nonzero_static.default)
def nonzero_static(b: Context, x: Value, *, size: int, fill_value: int) -> Value:
    if x.numel == 0 or b.result.numel == 0:
        return b.full(b.result.shape, fill_value, torch.int64)
    found = lines.where_set(lines.flat(x.to(torch.bool)), size)
    pairs = zip(contiguous_strides(x.shape), x.shape, strict=True)
    coordinates = hlo.stack([found / stride % length for stride, length in pairs], 1)
    return hlo.where(hlo.unsqueeze(found < x.numel, 1), coordinates.to(torch.int64), fill_value)
