"""Counts the arithmetic of matrix products and convolutions, which a TPU does in bfloat16."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from lazytpu.ir.attention import ATTENTION
from lazytpu.ir.instructions import Instruction, Module
from lazytpu.ir.types import Shape

_PASSES = {"DEFAULT": 1, "HIGH": 3, "HIGHEST": 6}


def flops_by_passes(module: Module) -> Counter[int]:
    """By how many bfloat16 passes each takes. A loop's body counts once, as it does for XLA."""
    found: Counter[int] = Counter()
    for x in module.walk():
        if x.name in _MULTIPLIES:
            shapes = [module.types[id_].shape for id_ in (*x.operands, *x.results)]
            found[_PASSES[x.attributes["precision"]]] += 2 * _MULTIPLIES[x.name](x, *shapes)
    return found


def flops_of_kernels(module: Module) -> int:
    """Those of attention kernels, which XLA cannot count. Only their windows spare any."""
    total = 0
    for x in module.walk():
        if x.name == ATTENTION:
            q, k, v = (module.types[id_].shape for id_ in x.operands[:3])
            (before, after), rows = x.attributes["window"], np.arange(q[2])
            stops = (
                np.full_like(rows, k[2]) if after is None else np.minimum(rows + after + 1, k[2])
            )
            pairs = np.maximum(stops - (0 if before is None else np.maximum(rows - before, 0)), 0)
            passes = 2 if "grad" in x.attributes["names"] else 1
            total += 2 * passes * q[0] * q[1] * int(pairs.sum()) * (q[3] + v[3])
    return total


def _of_dot(x: Instruction, left: Shape, right: Shape, result: Shape) -> int:
    return math.prod(result) * math.prod(left[dim] for dim in x.attributes["contract"][0])


def _of_ragged_dot(x: Instruction, rows: Shape, other: Shape, sizes: Shape, result: Shape) -> int:
    return math.prod(rows) * result[-1]


def _of_convolution(x: Instruction, image: Shape, kernel: Shape, result: Shape) -> int:
    """Leaves out the taps that fall on padding, or in the holes of a dilated image."""
    total, window = result[0] * math.prod(kernel[-2:]), x.attributes
    for dim, (size, taps, outputs) in enumerate(
        zip(image[1:-1], kernel[:-2], result[1:-1], strict=True)
    ):
        starts = np.arange(outputs) * window["strides"][dim] - window["padding"][dim][0]
        hits = 0
        for tap in range(taps):
            at = starts + tap * window["kernel_dilation"][dim]
            index, hole = np.divmod(at, window["input_dilation"][dim])
            hits += int(np.count_nonzero((hole == 0) & (index >= 0) & (index < size)))
        total *= hits
    return total


_MULTIPLIES: dict[str, Callable[..., int]] = {
    "chlo.ragged_dot": _of_ragged_dot,
    "stablehlo.dot_general": _of_dot,
    "stablehlo.convolution": _of_convolution,
}
