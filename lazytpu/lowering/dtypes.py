"""How dtypes and constants are spelled in MLIR, and which dtypes belong together."""

import math
from typing import Any

import torch

from lazytpu.ir.op import PyNumber
from lazytpu.ir.types import TensorType

_ELEMENT_TYPES = {
    torch.bool: "i1",
    torch.uint8: "ui8",
    torch.uint16: "ui16",
    torch.uint32: "ui32",
    torch.uint64: "ui64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e5m2: "f8E5M2",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "complex<f32>",
    torch.complex128: "complex<f64>",
}
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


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


def mlir_type(type_: TensorType) -> str:
    return f"tensor<{''.join(f'{size}x' for size in type_.shape)}{_ELEMENT_TYPES[type_.dtype]}>"


def mlir_scalar(value: Any, dtype: torch.dtype) -> str:
    value = converted(value, dtype)
    if dtype.is_complex:
        part = dtype.to_real()
        return f"({mlir_scalar(value.real, part)}, {mlir_scalar(value.imag, part)})"
    if not dtype.is_floating_point:
        return str(value).lower()
    rounded = torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype)
    if not math.isfinite(rounded.item()):
        bits = int(rounded.view(SIGNED[dtype.itemsize]).item()) % (1 << 8 * dtype.itemsize)
        return f"0x{bits:0{2 * dtype.itemsize}X}"
    mantissa, _, exponent = f"{rounded.item():.{17 if dtype.itemsize == 8 else 9}g}".partition("e")
    return mantissa + ("" if "." in mantissa else ".0") + (f"e{exponent}" if exponent else "")


def mlir_elements(values: torch.Tensor) -> str:
    """The inside of a `dense<...>` attribute that holds a CPU tensor."""
    if values.numel() == 0:
        return ""
    if values.dtype == torch.bool:
        return str(values.tolist()).lower()
    flat = values.resolve_conj().resolve_neg().reshape(-1).clone()
    return f'"0x{bytes(flat.view(torch.uint8).tolist()).hex()}"'
