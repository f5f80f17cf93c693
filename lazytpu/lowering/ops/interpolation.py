"""`interpolate` in every mode, and its gradients.

Each mode is a banded linear map along each dimension in turn. The weights depend only on the sizes,
but also on how PyTorch rounds its coordinates, so they are read from its CPU kernel's response to
combs of ones.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir.sizes import lift
from lazytpu.lowering.context import Context
from lazytpu.lowering.math.banded import Band, apply_band
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import Unsupported, aten, rule

_MODES = (
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic", "lanczos")),
)
_REACH = 6
"""How far any mode looks to each side, on the coarser of the two grids, with room for rounding."""
_FRACTION_BITS = 22
"""Of the weights for uint8. A weighted sum of levels then fits in int32."""


class _Axis(NamedTuple):
    """A dimension of the forward op."""

    before: int
    after: int
    scale: float | None


@functools.lru_cache(maxsize=256)
def _band(
    kernel: Any, axes: tuple[_Axis, ...], dim: int, options: tuple[bool, ...], dtype: torch.dtype
) -> Band:
    befores, afters, scales = map(list, zip(*axes, strict=True))
    backward = "backward" in kernel.name()
    given, made = (afters, befores) if backward else (befores, afters)
    inputs, outputs = given[dim], made[dim]
    reach = math.ceil(_REACH * max(inputs / outputs, 1))
    period = min(2 * reach + 1, inputs)
    places = torch.arange(inputs, device="cpu")
    combs = torch.zeros(period, 1, *given, dtype=dtype, device="cpu")
    line = (slice(None), 0, *(slice(None) if d == dim else 0 for d in range(len(axes))))
    combs[line][places % period, places] = 1
    sizes = (afters, [period, 1, *befores]) if backward else (afters,)
    response = kernel(combs, *sizes, *options, *scales)[line]

    # Each output sees at most one tooth of each comb.
    centres = torch.arange(outputs, device="cpu") * inputs // outputs
    columns = (centres - reach).clamp(0, inputs - period)[:, None] + places[:period]
    return Band.from_taps(inputs, columns, response.T.gather(1, columns % period))


def _band_along(
    kernel: Any, dim: int, options: tuple[bool, ...], dtype: torch.dtype, *geometry: Any
) -> Band:
    """`geometry` has the sizes before, the sizes after and the scales, one after another."""
    rank = len(geometry) // 3
    axes = [_Axis(*geometry[d::rank]) for d in range(rank)]
    # Some kernels take a short cut when no dimension changes, so the stand-ins keep that much.
    probed = tuple(
        axis if d == dim else _Axis(2 if axis.before == axis.after else 1, 2, None)
        for d, axis in enumerate(axes)
    )
    return _band(kernel, probed, dim, options, dtype)


def _fixed_point_band(kernel: Any, dim: int, options: tuple[bool, ...], *geometry: Any) -> Band:
    """The weights of the CPU's kernel for uint8: 15 bits for the largest, and none finer."""
    before, after = geometry[dim], geometry[2 + dim]
    if before == after:  # whatever the scale says
        places = torch.arange(before, device="cpu")
        return Band(before, after, places, places, torch.full_like(places, 2**_FRACTION_BITS))
    band = _band_along(kernel, dim, options, torch.float64, *geometry)
    largest = float(band.weights.max())
    bits = max(n for n in range(_FRACTION_BITS + 1) if largest * 2**n + 0.5 < 2**15)
    whole = (band.weights * 2**bits + band.weights.sign() / 2).long()
    return dataclasses.replace(band, weights=whole * 2 ** (_FRACTION_BITS - bits))


def _resize_levels(b: Context, x: Value, options: tuple[bool, ...], *geometry: Any) -> Value:
    """Along the rows and then the columns, with the levels rounded after each, as on the CPU."""
    for dim in (1, 0):
        band = lift(_fixed_point_band, b.op.target, dim, options, *geometry)
        total = apply_band(x.to(torch.int32), band, dim + 2) + 2 ** (_FRACTION_BITS - 1)
        x = hlo.clamp(hlo.shift_right_arithmetic(total, _FRACTION_BITS), 0, 255)
    return x


def _resize(
    b: Context, x: Value, befores: Sequence[int], afters: Sequence[int], *rest: Any
) -> Value:
    rank = x.rank - 2
    options, scales = rest[:-rank], [None if s is None else s.pin() for s in rest[-rank:]]
    if options and x.dtype == torch.uint8:
        return _resize_levels(b, x, options, *befores, *afters, *scales)
    if options and not x.dtype.is_floating_point:
        raise Unsupported("blending of integers")
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    # The dimensions that shrink go first, so that nothing in between is larger than it must be.
    growth = [0 if b.any_size else b.result.shape[d + 2] / x.shape[d + 2] for d in range(rank)]
    for dim in sorted(range(rank), key=growth.__getitem__):
        band = lift(_band_along, b.op.target, dim, options, dtype, *befores, *afters, *scales)
        x = apply_band(x if b.same(lift(Band.selects, band), True) else wide(x), band, dim + 2)
    return x


def interpolate(b: Context, x: Value, size: Sequence[int], *rest: Any) -> Value:
    return _resize(b, x, x.shape[2:], size, *rest)


def interpolate_backward(
    b: Context, grad: Value, size: Sequence[int], input_shape: Sequence[int], *rest: Any
) -> Value:
    return _resize(b, grad, input_shape[2:], size, *rest)


for _name in _MODES:
    if hasattr(aten, _name):
        rule(getattr(aten, _name).default)(interpolate)
        rule(getattr(aten, f"{_name}_backward").default)(interpolate_backward)
