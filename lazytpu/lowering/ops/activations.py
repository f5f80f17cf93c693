"""Activations and softmax, with their gradients. The rest come from PyTorch's decompositions."""

import math
from collections.abc import Callable

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir.numbers import Number
from lazytpu.lowering.arguments import axes
from lazytpu.lowering.context import Context
from lazytpu.lowering.ops.random import uniform
from lazytpu.lowering.promotion import pointwise, wide
from lazytpu.lowering.registry import aten, override, rule

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
#: XLA keeps a shorter row in a GPU's registers, and so reads it once anyway.
_LONG_ROW = 4096


_FORMULAS: dict[str, Callable[..., Value]] = {
    "relu": lambda x: hlo.maximum(x, 0),
    "threshold": lambda x, limit, fill: hlo.where(x <= limit, fill, x),
    "threshold_backward": lambda grad, x, limit: hlo.where(x <= limit, 0, grad),
    "hardtanh": hlo.clamp,
    "hardtanh_backward": lambda grad, x, low, high: hlo.where((x <= low) | (x >= high), 0, grad),
    "leaky_relu": lambda x, slope: hlo.where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, _: hlo.where(x > 0, grad, grad * slope),
    "sigmoid_backward": lambda grad, out: grad * hlo.conj((1 - out) * out),
    "tanh_backward": lambda grad, out: grad * hlo.conj(1 - out * out),
    "silu": lambda x: x * hlo.logistic(x),
}
for _name, _formula in _FORMULAS.items():
    rule(getattr(aten, _name))(pointwise(_formula))


@rule(aten.elu)
@pointwise
def elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return hlo.where(x > 0, x * scale, hlo.expm1(x * input_scale) * (alpha * scale))


@rule(aten.elu_backward)
@pointwise
def elu_backward(
    grad: Value, alpha: Value, scale: Value, input_scale: Value, is_result: bool, x: Value
) -> Value:
    slope = x + alpha * scale if is_result else hlo.exp(x * input_scale) * (alpha * scale)
    return grad * hlo.where(x <= 0, input_scale * slope, scale)


@rule(aten.hardshrink)
def hardshrink(b: Context, x: Value, limit: Number) -> Value:
    return hlo.where(hlo.absolute(x) <= limit, 0, x)


@rule(aten.softshrink)
def softshrink(b: Context, x: Value, limit: Number) -> Value:
    b.require(limit >= 0, RuntimeError, "lambda must be at least 0, but found {}", limit)
    x = wide(x)
    return hlo.where(x > limit, x - limit, hlo.where(x < -limit, x + limit, x * 0))


@rule(aten.softplus)
@pointwise
def softplus(x: Value, beta: Value, limit: Value) -> Value:
    return hlo.where(x * beta > limit, x, hlo.log1p(hlo.exp(x * beta)) / beta)


@rule(aten.softplus_backward)
@pointwise
def softplus_backward(grad: Value, x: Value, beta: Value, limit: Value) -> Value:
    return hlo.where(x * beta > limit, grad, grad * hlo.logistic(x * beta))


@rule(aten.silu_backward)
@pointwise
def silu_backward(grad: Value, x: Value) -> Value:
    gate = hlo.logistic(x)
    return grad * hlo.conj(gate * (1 + x * (1 - gate)))


def _gelu_tanh(x: Value) -> Value:
    return hlo.tanh(_GELU_SLOPE * (x + _GELU_CUBIC * (x * x * x)))


@rule(aten.gelu)
@pointwise
def gelu(x: Value, *, approximate: str) -> Value:
    curve = _gelu_tanh(x) if approximate == "tanh" else hlo.erf(x * math.sqrt(0.5))
    return 0.5 * x * (1 + curve)


@rule(aten.gelu_backward)
@pointwise
def gelu_backward(grad: Value, x: Value, *, approximate: str) -> Value:
    if approximate == "tanh":
        curve = _gelu_tanh(x)
        slope = (1 - curve * curve) * (_GELU_SLOPE * (1 + 3 * _GELU_CUBIC * (x * x)))
    else:
        curve = hlo.erf(x * math.sqrt(0.5))
        slope = _GELU_SLOPE * hlo.exp(-0.5 * (x * x))
    return grad * (0.5 * (1 + curve + x * slope))


@rule(aten.hardshrink_backward, aten.softshrink_backward)
@pointwise(by_operands=True)
def shrink_backward(grad: Value, x: Value, limit: Value) -> Value:
    return hlo.where((x >= -limit) & (x <= limit), 0, grad)


@rule(aten.rrelu_with_noise, aten.rrelu_with_noise_)
def rrelu(
    b: Context, x: Value, noise: Value, low: Number, high: Number, training: bool, *_: None
) -> Value:
    if training:
        slopes = hlo.where(x <= 0, uniform(b, x.shape, x.dtype) * (high - low) + low, 1)
        b.write(noise, slopes)
        out = x * slopes.to(x.dtype)
    else:
        out = hlo.where(x > 0, wide(x), wide(x) * ((low + high) / 2))
    if b.op.target is aten.rrelu_with_noise_.default:
        b.write(x, out)
    return out


def _shifted(x: Value, dims: list[int]) -> Value:
    return x - hlo.amax(x, dims, keepdim=True)


@rule(aten._softmax)
def softmax(b: Context, x: Value, dim: int, half_to_float: bool) -> Value:
    dims = axes(dim, x.rank)
    weights = hlo.exp(_shifted(wide(x), dims))
    return weights / hlo.sum(weights, dims, keepdim=True)


@rule(aten._log_softmax)
def log_softmax(b: Context, x: Value, dim: int, half_to_float: bool) -> Value:
    dims = axes(dim, x.rank)
    shifted = _shifted(wide(x), dims)
    return shifted - hlo.log(hlo.sum(hlo.exp(shifted), dims, keepdim=True))


@override("cuda", aten._log_softmax)
def online_log_softmax(b: Context, x: Value, dim: int, half_to_float: bool) -> Value:
    """A long row, such as a vocabulary's logits, is read once for both its maximum and its sum."""

    def merged(top: Value, total: Value, other: Value, other_total: Value) -> list[Value]:
        ratio = hlo.exp(hlo.where(top == other, 0, -hlo.absolute(top - other)))
        total = hlo.where(top > other, total + other_total * ratio, total * ratio + other_total)
        return [hlo.maximum(top, other), total]

    x, dims = wide(x), axes(dim, x.rank)
    if not dims or x.shape[dims[0]] < _LONG_ROW:
        return NotImplemented
    found = hlo.reduce([x, b.full(x.shape, 1, x.dtype)], [-math.inf, 0], dims, merged)
    top, total = (hlo.unsqueeze(y, dims[0]) for y in found)
    return x - top - hlo.where(top == math.inf, math.nan, hlo.log(total))


@rule(aten._softmax_backward_data)
def softmax_backward(b: Context, grad: Value, out: Value, dim: int, _: torch.dtype) -> Value:
    grad, out = wide(grad), wide(out)
    return out * (grad - hlo.sum(grad * out, axes(dim, out.rank), keepdim=True))


@rule(aten._log_softmax_backward_data)
def log_softmax_backward(b: Context, grad: Value, out: Value, dim: int, _: torch.dtype) -> Value:
    grad, out = wide(grad), wide(out)
    return grad - hlo.exp(out) * hlo.sum(grad, axes(dim, out.rank), keepdim=True)


def masked_softmax(x: Value, dims: list[int]) -> tuple[Value, Value]:
    """The softmax and the log of its denominator. A row that is all masked gives zeros."""
    top = hlo.amax(x, dims, keepdim=True)
    top = hlo.where(top == -math.inf, 0, top)
    weights = hlo.exp(x - top)
    total = hlo.sum(weights, dims, keepdim=True)
    total = hlo.where(total == 0, 1, total)
    return weights / total, top + hlo.log(total)


@rule(aten._safe_softmax)
def safe_softmax(b: Context, x: Value, dim: int, dtype: torch.dtype | None) -> Value:
    return masked_softmax(wide(x.to(b.result.dtype)), axes(dim, x.rank))[0]
