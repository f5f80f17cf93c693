"""Fourier transforms, one dimension at a time."""

import math
from collections.abc import Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.linalg import fft
from lazytpu.hlo.value import Value
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.registry import Unsupported, aten, rule


def _along(x: Value, dim: int, kind: str, length: int) -> Value:
    if x.dtype.to_real() not in (torch.float32, torch.float64):
        raise Unsupported(f"dtype {x.dtype}")
    last = x.rank - 1
    return hlo.movedim(fft(hlo.movedim(x, dim, last), kind, length), last, dim)


def _complex(x: Value, dims: Sequence[int], forward: bool) -> Value:
    for dim in dims:
        x = _along(x, dim, "FFT" if forward else "IFFT", x.shape[dim])
    return x


def _scaled(x: Value, lengths: Sequence[int], normalization: int, forward: bool) -> Value:
    """`normalization` is 0 to divide by nothing, 1 by the size's root and 2 by the size."""
    scale = math.prod(lengths) ** ((0 if forward else 1) - normalization / 2)
    if scale == 1:
        return x
    if x.dtype.is_complex:
        return hlo.make_complex(hlo.real(x) * scale, hlo.imag(x) * scale)
    return x * scale


@rule(aten._fft_c2c.default)
def complex_to_complex(
    b: Context, x: Value, dims: Sequence[int], normalization: int, forward: bool
) -> Value:
    if x.numel == 0:
        return x
    return _scaled(_complex(x, dims, forward), [x.shape[d] for d in dims], normalization, forward)


@rule(aten._fft_r2c.default)
def real_to_complex(
    b: Context, x: Value, dims: Sequence[int], normalization: int, one_sided: bool
) -> Value:
    if x.numel == 0:
        return b.full(b.result.shape, 0, b.result.dtype)
    if not one_sided:
        return complex_to_complex(b, x.to(b.result.dtype), dims, normalization, True)
    half = _along(x, dims[-1], "RFFT", x.shape[dims[-1]])
    return _scaled(_complex(half, dims[:-1], True), [x.shape[d] for d in dims], normalization, True)


@rule(aten._fft_c2r.default)
def complex_to_real(
    b: Context, x: Value, dims: Sequence[int], normalization: int, length: int
) -> Value:
    if x.numel == 0 or b.result.numel == 0:
        return b.full(b.result.shape, 0, b.result.dtype)
    last = dims[-1]
    x = _complex(hlo.pad_dim(x, last, 0, length // 2 + 1 - x.shape[last]), dims[:-1], False)
    # A real signal has no imaginary part at these frequencies, and PyTorch ignores any given.
    frequency = lines.positions(x, last)
    x = hlo.where((frequency == 0) | (frequency * 2 == length), hlo.real(x).to(x.dtype), x)
    lengths = [b.result.shape[dim] for dim in dims]
    return _scaled(_along(x, last, "IRFFT", length), lengths, normalization, False)
