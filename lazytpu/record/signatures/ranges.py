"""Sorts numbers into ranges, within which PyTorch's kernels accept every value or none.

A kernel refuses a number for its sign, for how it compares with 1 or with another argument, or
because a dtype cannot hold it. So a call is checked once for each range, and not for each value.
"""

import math
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

import torch

from lazytpu.ir.types import DTYPE_NAMES


def _edges() -> list[float]:
    """The first value of each range."""
    spans: list[tuple[Any, Any]] = [(0, 0), (1, 1), (-1, -1)]
    for dtype in DTYPE_NAMES.keys() - {torch.bool, torch.float4_e2m1fn_x2}:
        inexact = dtype.is_floating_point or dtype.is_complex
        limits: Any = torch.finfo(dtype) if inexact else torch.iinfo(dtype)
        spans.append((limits.min or -limits.max, limits.max))  # an unsigned type wraps these
    edges = {edge for low, high in spans for edge in (low, math.nextafter(high, math.inf))}
    return sorted(map(float, edges))


_EDGES = _edges()


def range_of(number: Any) -> int:
    """For a real number."""
    return bisect_right(_EDGES, number) if number == number else -1


def ranges_of(numbers: Sequence[Any]) -> Hashable:
    if len(numbers) == 1 and not isinstance(numbers[0], complex):  # the usual case, on a hot path
        return range_of(numbers[0])
    parts = [
        part
        for number in numbers
        for part in ((number.real, number.imag) if isinstance(number, complex) else (number,))
    ]
    return *map(range_of, parts), *[(a < b, a == b) for a, b in pairwise(parts)]
