"""Maxima and minima of int64, found for 32 bits at a time.

A TPU emulates int64, and its compiler takes no all-reduce of it but a sum. The partitioner makes an
all-reduce of any reduction or scatter whose operand is split.
"""

from collections.abc import Callable

import torch

from lazytpu.hlo.elementwise import shift_right_arithmetic, where
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes


def is_needed(x: Value, combination: str) -> bool:
    is_extreme = combination in ("maximum", "minimum")
    return is_extreme and x.dtype == torch.int64 and x.builder.platform == "tpu"


def extreme(
    combination: str,
    operands: list[Value],
    combine: Callable[..., Value],
    spread: Callable[[Value], list[Value]],
) -> Value:
    """`combine(*operands)`. For each of their elements, `spread` gives the result that it joins."""
    highs = [shift_right_arithmetic(x, 32).to(torch.int32) for x in operands]
    high = combine(*highs)
    loser = (dtypes.lowest if combination == "maximum" else dtypes.highest)(torch.uint32)
    rows = zip(operands, highs, spread(high), strict=True)
    low = combine(*(where(own == best, x.to(torch.uint32), loser) for x, own, best in rows))
    return (high.to(torch.int64) << 32) | low.to(torch.int64)
