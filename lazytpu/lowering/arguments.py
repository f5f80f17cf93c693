"""Reads and checks aten's arguments the way PyTorch's kernels do."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number, apply
from lazytpu.ir.sizes import is_one
from lazytpu.lowering.context import Context


def axis(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def axes(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """The dimensions to reduce over. None, or an empty list, means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % rank for dim in dims) if dims and rank else list(range(rank))


def per_dimension(values: Sequence[int], count: int) -> list[int]:
    """A stride, padding or the like, which may be given once for all dimensions."""
    return list(values) * count if len(values) == 1 else list(values)


def slice_start(start: Number, size: int) -> Number:
    """Where a slice begins, for a start that may be negative or lie past the end."""
    return apply(lambda index, length: range(length)[index:].start, start.specialize(), size)


def fill_value(b: Context, fill: Operand, dtype: torch.dtype) -> Value:
    """A value to store. PyTorch refuses a number that the dtype cannot hold."""
    if not isinstance(fill, Value) and dtype not in (torch.bool, torch.float64, torch.complex128):
        message = f"value cannot be converted to type {dtype} without overflow"
        b.require(apply(lambda number: _fits(number, dtype), fill), RuntimeError, message)
    return b.value(fill, dtype)


def _fits(number: Any, dtype: torch.dtype) -> bool:
    if isinstance(number, complex):
        parts_fit = all(_fits(part, dtype.to_real()) for part in (number.real, number.imag))
        return parts_fit and (dtype.is_complex or number.imag == 0)
    if dtypes.is_inexact(dtype):
        return not number or not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    limits = torch.iinfo(dtype)
    wraps = not dtype.is_signed and isinstance(number, int)
    return bool((-limits.max if wraps else limits.min) <= number <= limits.max)


def check_values_fit(values: Sequence[int], selection: Sequence[int]) -> None:
    pairs = zip(reversed(values), reversed(selection), strict=False)
    fit = all(is_one(size) or size in (wanted, 1) for size, wanted in pairs)
    if len(values) > len(selection) or not fit:
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(values)} cannot be broadcast to "
            f"indexing result of shape {list(selection)}"
        )


def check_put_dtypes(destination: torch.dtype, source: torch.dtype) -> None:
    if source != destination:
        raise RuntimeError(
            "Index put requires the source and destination dtypes match, "
            f"got {destination} for the destination and {source} for the source."
        )


def checked_index(
    b: Context,
    index: Value,
    size: int,
    error: type[Exception],
    message: str,
    negative: bool = False,
) -> Value:
    """The index in a dtype for `hlo.gather` and `hlo.scatter`, with `size` for each bad one.

    The device checks it, because XLA would silently clamp or drop a bad one.
    With `negative`, indices may count from the end. `{}` in the message stands for a bad index.
    """
    if index.numel and not dtypes.is_integer(index.dtype):
        raise RuntimeError(f"Expected dtype int32 or int64 for index, but got {index.dtype}")
    if index.dtype.itemsize < 4:
        index = index.to(torch.int32)
    bad = (index < (-size if negative else 0)) | (index >= size)
    b.check(bad, error, message, index)
    index = index.to(hlo.index_dtype(size))
    return hlo.where(bad, size, hlo.where(index < 0, index + size, index) if negative else index)


def checked_along(
    b: Context, index: Value, x: Value, dim: int, error: type[Exception], negative: bool = False
) -> Value:
    """`checked_index` for a dimension of `x`, in PyTorch's usual words."""
    message = f"index {{}} is out of bounds for dimension {dim} with size {x.shape[dim]}"
    return checked_index(b, index, x.shape[dim], error, message, negative)
