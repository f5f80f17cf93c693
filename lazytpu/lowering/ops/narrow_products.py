"""Matrix products of narrow types."""

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering.context import Context
from lazytpu.lowering.registry import aten, rule


def _int8_matrices() -> tuple[torch.Tensor, ...]:
    return tuple(torch.randint(-128, 128, (2, 32, 32), dtype=torch.int8))


@rule(aten._int_mm.default, example=_int8_matrices)
def int_mm(b: Context, x: Value, y: Value) -> Value:
    return hlo.matmul(x.to(torch.int32), y.to(torch.int32))
