"""Which dtypes belong together, and how they hold numbers."""

import functools
import math
import sys
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from lazytpu.ir.op import PyNumber

SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}
#: A power of two, which scales a block in microscaling, and two 4-bit floats in one byte.
EXPONENT, FLOAT4_PAIR = torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
#: XLA holds these as uint8. It has no such pair, and its own exponents round otherwise.
HELD_AS_BYTES = (EXPONENT, FLOAT4_PAIR)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_integer(dtype: torch.dtype) -> bool:
    return not is_inexact(dtype) and dtype != torch.bool


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which PyTorch does arithmetic for `dtype`: float32 for the narrow floats."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def lowest(dtype: torch.dtype) -> PyNumber:
    if dtype == torch.bool:
        return False
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> PyNumber:
    if dtype == torch.bool:
        return True
    return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def converted(value: Any, dtype: torch.dtype) -> PyNumber:
    """The number as C++ would convert it to `dtype`, but for a float's rounding."""
    if dtype == torch.bool:
        return bool(value)
    if dtype.is_complex:
        return complex(value)
    value = value.real
    if dtype.is_floating_point:
        return float(value)
    low, span = torch.iinfo(dtype).min, 1 << 8 * dtype.itemsize
    return (int(value) - low) % span + low if math.isfinite(value) else low


def tensor_bytes(values: torch.Tensor) -> bytes:
    """The elements of a CPU tensor, in row-major order."""
    flat = values.resolve_conj().resolve_neg().reshape(-1)
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


@functools.lru_cache(maxsize=4096)
def scalar_bytes(_exact: str, value: PyNumber, dtype: torch.dtype) -> bytes:
    """`_exact` is the value's `repr`. It is in the cache's key because 0.0 and -0.0 are equal."""
    value = converted(value, dtype)
    if dtype == FLOAT4_PAIR:  # PyTorch converts nothing to it, so this is zeros or poison
        return b"\xff" if value else b"\0"
    if not is_inexact(dtype):
        return int(value.real).to_bytes(dtype.itemsize, sys.byteorder, signed=dtype.is_signed)
    widest = torch.complex128 if dtype.is_complex else torch.float64
    with _disable_current_modes():
        return tensor_bytes(torch.tensor(value, dtype=widest, device="cpu").to(dtype))


def tensor_of(elements: bytes, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """The reverse of `tensor_bytes`."""
    with _disable_current_modes():
        if not elements:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(bytearray(elements), dtype=dtype).view(shape)


@functools.lru_cache(maxsize=4096)
def scalar_of(elements: bytes, dtype: torch.dtype) -> Any:
    """The reverse of `scalar_bytes`."""
    return widened_array(elements, dtype).item()


def widened_array(elements: bytes, dtype: torch.dtype) -> np.ndarray:
    """The elements, flat, in a dtype that NumPy has."""
    with _disable_current_modes():
        return tensor_of(elements, dtype, -1).to(widened(dtype)).numpy()
