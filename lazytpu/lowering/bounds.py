"""Checks indices on the device. XLA would clamp or drop a bad one without a word."""

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.lowering.context import Context


def checked_index(
    b: Context,
    index: Value,
    size: int,
    error: type[Exception],
    message: str,
    negative: bool = False,
) -> Value:
    """The index in a dtype for `hlo.gather` and `hlo.scatter`, with `size` for each bad one.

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
