"""Matrix products and convolutions. Half types accumulate in float32.

A result that is `rounded` has its operands' dtype. Otherwise it stays in float32, for a caller that
goes on summing. That doubles what a kernel writes and a collective sends, and cuDNN's convolutions
have no such form.
"""

from collections.abc import Sequence

import torch

from lazytpu.hlo import reductions
from lazytpu.hlo.reductions import window_count
from lazytpu.hlo.value import Value
from lazytpu.ir import TensorType, dtypes

_PRECISIONS = {"highest": "HIGHEST", "high": "HIGH", "medium": "DEFAULT"}


def _precision(dtype: torch.dtype, setting: str) -> str:
    if dtype == torch.bfloat16 or not dtypes.is_inexact(dtype):
        return "DEFAULT"
    if dtype == torch.float16:
        # A TPU's default of one bfloat16 pass keeps 8 of its 11 bits. Three passes take them all.
        return "HIGH"
    return _PRECISIONS[setting] if dtype == torch.float32 else "HIGHEST"


def dot_general(
    a: Value,
    b: Value,
    contract: tuple[Sequence[int], Sequence[int]],
    batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
    precision: str = "highest",
    rounded: bool = False,
) -> Value:
    """The result has the batch dimensions, then the others of `a`, then the others of `b`."""
    if a.dtype != b.dtype:
        raise TypeError(f"operands of different dtypes: {a.type} and {b.type}")
    free = [
        [dim for dim in range(x.rank) if dim not in (*contract[side], *batch[side])]
        for side, x in enumerate((a, b))
    ]
    shape = (*(a.shape[dim] for dim in (*batch[0], *free[0])), *(b.shape[dim] for dim in free[1]))
    if a.dtype in (torch.int64, torch.bool):
        return _multiply_and_sum((a, b), contract, batch, free, shape)

    return a.builder.emit(
        "stablehlo.dot_general",
        [a, b],
        TensorType(shape, a.dtype if rounded else dtypes.widened(a.dtype)),
        batch=tuple(map(tuple, batch)),
        contract=tuple(map(tuple, contract)),
        precision=_precision(a.dtype, precision),
    )


def _multiply_and_sum(
    operands: tuple[Value, Value],
    contract: Sequence[Sequence[int]],
    batch: Sequence[Sequence[int]],
    free: Sequence[Sequence[int]],
    shape: tuple[int, ...],
) -> Value:
    """For the dtypes that the TPU compiler has no `dot_general` for."""
    whole = (*shape, *(operands[0].shape[dim] for dim in contract[0]))
    factors = []
    for side, x in enumerate(operands):
        first_free = len(batch[0]) + side * len(free[0])
        places = {dim: place for place, dim in enumerate(batch[side])}
        places |= {dim: first_free + place for place, dim in enumerate(free[side])}
        places |= {dim: len(shape) + place for place, dim in enumerate(contract[side])}
        factors.append(x.builder.broadcast(x, whole, [places[dim] for dim in range(x.rank)]))
    return reductions.sum(factors[0] * factors[1], range(len(shape), len(whole)))


def matmul(a: Value, b: Value, precision: str = "highest", rounded: bool = False) -> Value:
    """Multiplies the last two dimensions. The others must be equal."""
    batch = range(a.rank - 2)
    return dot_general(a, b, ([a.rank - 1], [b.rank - 2]), (batch, batch), precision, rounded)


def convolution(
    x: Value,
    kernel: Value,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    input_dilation: Sequence[int],
    kernel_dilation: Sequence[int],
    feature_groups: int = 1,
    batch_groups: int = 1,
    precision: str = "highest",
    rounded: bool = False,
) -> Value:
    """Input and result are (batch, *space, feature), and the kernel is (*space, in, out)."""
    dilated = [
        max((size - 1) * step + 1, 0)
        for size, step in zip(x.shape[1:-1], input_dilation, strict=True)
    ]
    space = map(window_count, dilated, kernel.shape[:-2], strides, padding, kernel_dilation)
    shape = (x.shape[0] // batch_groups, *space, kernel.shape[-1])
    return x.builder.emit(
        "stablehlo.convolution",
        [x, kernel],
        TensorType(shape, x.dtype if rounded else dtypes.widened(x.dtype)),
        strides=tuple(strides),
        padding=tuple(map(tuple, padding)),
        input_dilation=tuple(input_dilation),
        kernel_dilation=tuple(kernel_dilation),
        feature_groups=feature_groups,
        batch_groups=batch_groups,
        precision=_precision(x.dtype, precision),
    )
