"""Rounding to an integer grid and back, for quantization-aware training."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number
from lazytpu.lowering.context import Context
from lazytpu.lowering.missing_meta import meta_kernel
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

_BAD_ZERO_POINT = "`zero_point` must be between `quant_min` and `quant_max`."
#: A smaller scale would have no reciprocal in float16.
_LEAST_SCALE = 6.1e-5
_PER_TENSOR, _PER_CHANNEL = (
    aten._fake_quantize_learnable_per_tensor_affine,
    aten._fake_quantize_learnable_per_channel_affine,
)
_BACKWARDS = (
    aten._fake_quantize_learnable_per_tensor_affine_backward,
    aten._fake_quantize_learnable_per_channel_affine_backward,
)


@meta_kernel(
    aten.fake_quantize_per_tensor_affine_cachemask,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams,
    aten.fake_quantize_per_channel_affine_cachemask,
)
def _with_mask(x: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


meta_kernel(_PER_TENSOR, _PER_CHANNEL)(lambda x, *_: torch.empty_like(x))
meta_kernel(*_BACKWARDS)(lambda grad, *args: tuple(map(torch.empty_like, args[:3])))


def _require(good: bool, what: str) -> None:
    if not good:
        raise RuntimeError(what)


def _along(x: Value, axis: int | None, *parameters: Value) -> list[Value]:
    """In float32, and shaped to go with each channel of `x`, or with all of it."""
    shape = []
    if axis is not None:
        _require(0 <= axis < x.rank, "`axis` must be between 0 and number of dimensions of input")
        shape = [x.shape[axis], *[1] * (x.rank - axis - 1)]
    for each in parameters:
        fits = each.numel == 1 if axis is None else each.shape == (shape[0],)
        _require(fits, "dimensions of scale and zero-point are not consistent with input tensor")
    return [hlo.reshape(each.to(torch.float32), shape) for each in parameters]


def _in_steps(x: Value, scale: Value) -> Value:
    _require(x.dtype.is_floating_point, f"fake quantization is not implemented for {x.dtype}")
    return wide(x) * (1 / scale).to(dtypes.widened(x.dtype))


def _back(levels: Value, scale: Value, zero_point: Value, low: int, high: int) -> list[Value]:
    """The values of the levels, clamped, and which were in range. NaN gets the lowest."""
    _require(low <= high, "`quant_min` should be less than or equal to `quant_max`.")
    clamped = hlo.where(levels >= low, hlo.minimum(levels, high), low)
    return [(clamped.to(torch.float32) - zero_point) * scale, clamped == levels]


def _round_trip(x: Value, scale: Value, zero_point: Value, low: int, high: int) -> list[Value]:
    steps = hlo.round_to_even(_in_steps(x, scale))
    return _back(steps + zero_point.to(steps.dtype), scale, zero_point, low, high)


def _if_enabled(is_on: Value, x: Value, rounded: Value, mask: Value) -> list[Value]:
    return [hlo.where(is_on, rounded.to(x.dtype), x), mask | ~is_on]


def _flag(x: Value) -> Value:
    return hlo.reshape(x, ()) != 0


def _sample() -> torch.Tensor:
    return torch.linspace(-3, 3, 24).view(2, 3, 4).requires_grad_()


@rule(
    aten.fake_quantize_per_tensor_affine_cachemask,
    moving=("zero_point",),
    example=lambda: (_sample(), 0.3, 5, 0, 15),
)
def per_tensor(b: Context, x: Value, scale: Number, zero_point: Number, low: int, high: int) -> Any:
    b.require((zero_point >= low) & (zero_point <= high), RuntimeError, _BAD_ZERO_POINT)
    scale32, zero_point32 = (b.value(each, torch.float32) for each in (scale, zero_point))
    return _round_trip(x, scale32, zero_point32, low, high)


@rule(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams)
def by_tensors(
    b: Context, x: Value, scale: Value, zero_point: Value, enabled: Value, low: int, high: int
) -> list[Value]:
    scale, zero_point = _along(x, None, scale, zero_point.to(torch.int32))
    return _if_enabled(_flag(enabled), x, *_round_trip(x, scale, zero_point, low, high))


def _channel_example(dtype: torch.dtype) -> tuple[Any, ...]:
    scale, zero_point = torch.tensor([0.1, 0.3, 0.7]), torch.tensor([0.2, 6.6, 15], dtype=dtype)
    learns = dtype.is_floating_point
    return _sample(), scale.requires_grad_(learns), zero_point.requires_grad_(learns), 1, 0, 15


@rule(
    aten.fake_quantize_per_channel_affine_cachemask, example=lambda: _channel_example(torch.int32)
)
def per_channel(
    b: Context, x: Value, scale: Value, zero_point: Value, axis: int, low: int, high: int
) -> list[Value]:
    is_whole = not zero_point.dtype.is_floating_point
    scale, zero_point = _along(x, axis, scale, zero_point)
    if is_whole:
        b.check((zero_point < low) | (zero_point > high), RuntimeError, _BAD_ZERO_POINT)
        return _round_trip(x, scale, zero_point, low, high)
    return _back(_levels(x, scale, zero_point), scale, zero_point, low, high)


def _levels(x: Value, scale: Value, zero_point: Value) -> Value:
    """With the zero point added before the rounding."""
    steps = _in_steps(x, scale)
    return hlo.round_to_even(steps + zero_point.to(steps.dtype))


def _with_no_axis(lower: Callable[..., Any], position: int) -> Callable[..., Any]:
    return lambda *args: lower(*args[:position], None, *args[position:])


@rule(_PER_CHANNEL, example=lambda: _channel_example(torch.float32))
def learnable(
    b: Context,
    x: Value,
    scale: Value,
    zero_point: Value,
    axis: int | None,
    low: int,
    high: int,
    factor: Number,
) -> Value:
    scale, zero_point = _along(x, axis, scale, zero_point)
    return _round_trip(x, scale, hlo.clamp(hlo.round_to_even(zero_point), low, high), low, high)[0]


@rule(_BACKWARDS[1])
def learnable_backward(
    b: Context,
    grad: Value,
    x: Value,
    scale: Value,
    zero_point: Value,
    axis: int | None,
    low: int,
    high: int,
    factor: Number,
) -> list[Value]:
    (scale, zero_point), shape = _along(x, axis, scale, zero_point), scale.shape
    grad, x = grad.to(torch.float32), x.to(torch.float32)
    whole = hlo.trunc(zero_point + 0.5) if axis is None else hlo.round_to_even(zero_point)
    zero_point = hlo.clamp(whole, low, high)
    levels = _levels(x, scale, zero_point)
    rounded, inside = _back(levels, scale, zero_point, low, high)
    slope = hlo.where(inside, (rounded - x) / scale, hlo.clamp(levels, low, high) - zero_point)
    others = [dim for dim in range(x.rank) if dim != axis]
    parts = grad * slope, hlo.where(inside, 0, -grad * scale)
    sums = (hlo.reshape(hlo.sum(part * factor, others), shape) for part in parts)
    return [grad * inside.to(grad.dtype), *sums]


rule(_PER_TENSOR)(_with_no_axis(learnable, 4))
rule(_BACKWARDS[0])(_with_no_axis(learnable_backward, 5))


def _nearest_level(base: int, value: Value, scale: Value) -> Value:
    """`round(base - value / scale)`. A symmetric range puts that within a rounding of a tie."""
    half = hlo.floor(value / scale) + 0.5
    leading = hlo.bitcast(hlo.bitcast(scale, torch.int32) & -4096, torch.float32)
    beyond = value - half * leading - half * (scale - leading)  # these products are exact
    return hlo.round_to_even(base - half - hlo.sign(beyond) * 0.25)


def _grid(least: Value, most: Value, low: int, high: int, symmetric: bool) -> list[Value]:
    """The scale and the zero point for a range of values, as FBGEMM chooses them."""
    is_centered = (least < 0) & (most > 0) & symmetric
    above = (high - low) // 2
    step = hlo.maximum(hlo.exact_divide(-least, above + 1), hlo.exact_divide(most, above))
    least = hlo.where(is_centered, step * -(above + 1), hlo.minimum(least, 0))
    most = hlo.where(is_centered, step * above, hlo.maximum(most, 0))
    needed = hlo.exact_divide(most - least, high - low)
    needed = hlo.where(needed == 0, 0.1, needed)
    scale = hlo.maximum(needed, _LEAST_SCALE)
    stretch = hlo.where(needed < scale, scale / needed, 1)
    least, most = least * stretch, most * stretch
    from_least, from_most = _nearest_level(low, least, scale), _nearest_level(high, most, scale)
    is_least_nearer = abs(low) - least / scale < abs(high) + most / scale
    zero_point = hlo.clamp(hlo.where(is_least_nearer, from_least, from_most), low, high)
    return [scale, hlo.where(is_centered, round((low + high) / 2), zero_point)]


@rule(aten._fused_moving_avg_obs_fq_helper.default)
def observe_and_round(
    b: Context,
    x: Value,
    observes: Value,
    enabled: Value,
    least: Value,
    most: Value,
    scale: Value,
    zero_point: Value,
    rate: Number,
    low: int,
    high: int,
    channel_axis: int,
    by_channel: bool,
    symmetric: bool,
) -> list[Value]:
    axis, is_on = channel_axis if by_channel else None, _flag(enabled)
    along = functools.partial(_along, x, axis)
    others, averages = [dim for dim in range(x.rank) if dim != axis], []
    for state, extreme in ((least, hlo.amin), (most, hlo.amax)):
        (old,) = along(state)
        seen = hlo.reshape(extreme(x.to(torch.float32), others), old.shape)
        new = hlo.where(hlo.absolute(old) == torch.inf, seen, old + (seen - old) * rate)
        averages.append(hlo.where(_flag(observes), new, old))
        b.write(state, hlo.reshape(averages[-1], state.shape))
    grid = _grid(averages[0], averages[1], low, high, symmetric)
    for state, old, new in zip((scale, zero_point), along(scale, zero_point), grid, strict=True):
        b.write(state, hlo.reshape(hlo.where(is_on, new, old), state.shape))
    return _if_enabled(is_on, x, *_round_trip(x, grid[0], grid[1], low, high))
