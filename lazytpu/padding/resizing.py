"""Gives a buffer the padding that a program wants. It goes by the host, so it needs no compile."""

import dataclasses
from typing import Any

import numpy as np
import torch

from lazytpu.ir import TensorType
from lazytpu.ir.types import Shape
from lazytpu.padding.dims import Dims
from lazytpu.runtime import buffers
from lazytpu.tape import sharded
from lazytpu.tape.sharded import ShardedBuffer

_MOST_PATTERNS = 64
#: By dtype and rank, the inputs that programs have padded. `None` stands for a size that varies.
_expected: dict[tuple[torch.dtype, int], set[tuple[int | None, ...]]] = {}


@dataclasses.dataclass(slots=True, weakref_slot=True, eq=False)
class PaddedBuffer:
    """A storage's contents in a larger buffer. The elements come first along each dimension."""

    array: Any
    """A device buffer, which has `shape` once its padding has been trimmed.

    For an upload whose padding is not yet known, it is a NumPy array without any.
    """
    shape: Shape


def expect(dtype: torch.dtype, dims: Dims) -> None:
    patterns = _expected.setdefault((dtype, len(dims)), set())
    if len(patterns) >= _MOST_PATTERNS:
        patterns.clear()
    patterns.add(tuple(dim if isinstance(dim, int) else None for dim in dims))


def upload(array: np.ndarray, type_: TensorType) -> Any:
    """An array that will likely need padding waits on the host, until a program says how much."""
    for pattern in tuple(_expected.get((type_.dtype, array.ndim), ())):
        if all(fixed in (None, size) for fixed, size in zip(pattern, array.shape, strict=True)):
            return PaddedBuffer(buffers.stage(array), array.shape)
    return buffers.upload(array)


def placeholder(held: Any, shape: Shape) -> PaddedBuffer:
    """Zeros that take no memory until a program wants them."""
    zero = np.zeros((), getattr(held, "array", held).dtype)
    return PaddedBuffer(np.broadcast_to(zero, shape), shape)


def padded_to(held: Any) -> Shape | None:
    """The shape of a device buffer that has padding."""
    if type(held) is PaddedBuffer:
        return None if held.array.shape == held.shape else held.array.shape
    return held.shape if type(held) is ShardedBuffer and held.true_shape else None


def is_staged(held: Any) -> bool:
    return type(held) is PaddedBuffer and type(held.array) is np.ndarray


def seconds(nbytes: int) -> float:
    """Roughly what `resized` costs. Most of it, for a small buffer, is the wait for the device."""
    return 1e-3 + nbytes / 2e9


def resized(held: Any, shape: Shape, extents: Shape) -> Any:
    """A buffer of `extents` for the contents of `held`, which have this `shape`."""
    if (padded_to(held) or shape) == extents and not is_staged(held):
        return held.array if type(held) is PaddedBuffer and extents == shape else held
    array = np.zeros(extents, getattr(held, "array", held).dtype)
    sharded.download(held, array[sharded.corner(shape)])
    if type(held) is ShardedBuffer:
        return with_true_shape(sharded.scatter(array, held.sharding), shape)
    if is_staged(held):  # its upload has been counted
        return with_true_shape(buffers.charged(buffers.put(array), array.nbytes), shape)
    return with_true_shape(buffers.upload(array), shape)


def with_true_shape(buffer: Any, shape: Shape) -> Any:
    if buffer.shape == shape:
        return buffer
    if type(buffer) is ShardedBuffer:
        return dataclasses.replace(buffer, true_shape=shape)
    return PaddedBuffer(buffer, shape)
