"""PyTorch's type promotion, and its habit of computing half types in float32."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number
from lazytpu.lowering.context import Context


def common_dtype(b: Context, *operands: Operand) -> torch.dtype:
    """`torch.result_type`: dimensioned tensors outrank 0-d ones, and those outrank numbers."""
    default = b.op.default_dtype
    number_dtypes = {
        bool: torch.bool,
        int: torch.int64,
        float: default,
        complex: torch.promote_types(default, torch.complex64),
    }
    ranks: list[torch.dtype | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, Value):
            rank, dtype = (0 if operand.rank else 1), operand.dtype
        else:
            rank, dtype = 2, number_dtypes[Number.of(operand).kind]
        ranks[rank] = torch.promote_types(ranks[rank] or dtype, dtype)
    return functools.reduce(_outrank, [dtype for dtype in ranks if dtype is not None])


def _category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _outrank(higher: torch.dtype, lower: torch.dtype) -> torch.dtype:
    if _category(lower) <= _category(higher):
        return higher
    if lower.is_complex and higher.is_floating_point:
        return torch.promote_types(higher, torch.complex64)
    return lower


def wide(x: Value) -> Value:
    """The value in the dtype that PyTorch computes it in."""
    return x.to(dtypes.widened(x.dtype))


def rounds_product(b: Context, bias: Value | None) -> bool:
    """Whether a half product is rounded before its bias is added.

    Eager CPU rounds once, after the bias. An accelerator's libraries take only the other form, and
    cuBLAS then adds the bias before it rounds all the same.
    """
    return bias is None or b.target.platform != "cpu"


def pointwise(fn: Callable[..., Value] | None = None, *, by_operands: bool = False) -> Any:
    """Makes a rule from a formula on values of one dtype.

    Positional tensors and numbers are converted to the result's dtype, or `by_operands` to their
    common dtype, and half types then go on to float32. Keywords are passed as they are.
    """
    if fn is None:
        return functools.partial(pointwise, by_operands=by_operands)

    @functools.wraps(fn)
    def lower(b: Context, *args: Any, **keywords: Any) -> Value:
        operands = [arg for arg in args if isinstance(arg, Value | Number)]
        dtype = common_dtype(b, *operands) if by_operands else b.result.dtype

        def promote(arg: Any) -> Any:
            if isinstance(arg, Value) and (arg.rank or by_operands):
                return wide(arg.to(dtype))
            if isinstance(arg, Value | Number):
                # Arithmetic takes a scalar at full precision; a comparison rounds it first.
                return wide(b.value(arg, dtype if by_operands else dtypes.widened(dtype)))
            return arg

        return b.broadcast(fn(*map(promote, args), **keywords), b.result.shape)

    return lower
