"""Softmax."""

import math

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering.arguments import axes
from lazytpu.lowering.context import Context
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule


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
