"""Matrix products."""

import math
from collections.abc import Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir.numbers import Number
from lazytpu.lowering.context import Context
from lazytpu.lowering.ops.arithmetic import scaled
from lazytpu.lowering.promotion import rounds_product, wide
from lazytpu.lowering.registry import aten, rule


def _multiply(b: Context, x: Value, y: Value, rounded: bool) -> Value:
    b.require(x.dtype == y.dtype, RuntimeError, f"expected one dtype, got {x.dtype} and {y.dtype}")
    batch = range(x.rank - 2)
    contract = ([x.rank - 1], [len(batch)])
    return hlo.dot_general(x, y.to(x.dtype), contract, (batch, batch), b.op.precision, rounded)


@rule(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, precision="matmul")
@rule(aten.mm.dtype, aten.bmm.dtype, precision="matmul")
def product(b: Context, x: Value, y: Value, *_: torch.dtype) -> Value:
    return _multiply(b, x, y, rounded=b.result.dtype == x.dtype)


def _plus_bias(bias: Value, total: Value, beta: Number, alpha: Number) -> Value:
    total = scaled(total, alpha)
    # With a beta of zero the bias is not read, so a NaN in it does not spread.
    return total if beta == 0 else total + scaled(bias.to(total.dtype), beta)


@rule(aten.addmm.default, aten.baddbmm.default, aten.addmv, precision="matmul")
def add_product(
    b: Context, bias: Value, x: Value, y: Value, *, beta: Number, alpha: Number
) -> Value:
    is_plain = all(Number.of(factor).equals_constant(1) for factor in (alpha, beta))
    return _plus_bias(bias, _multiply(b, x, y, is_plain and rounds_product(b, bias)), beta, alpha)


@rule(aten.addbmm, precision="matmul")
def addbmm(b: Context, bias: Value, x: Value, y: Value, *, beta: Number, alpha: Number) -> Value:
    total = hlo.dot_general(x, y, ([0, 2], [0, 1]), precision=b.op.precision)
    return _plus_bias(bias, total, beta, alpha)


@rule(aten.vdot, precision="matmul")
def vdot(b: Context, x: Value, y: Value) -> Value:
    return product(b, hlo.conj(x), y)


def _rows(x: Value) -> Value:
    return hlo.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _matrix_product(
    b: Context, x: Value, x_dim: int, y: Value, y_dim: int, bias: Value | None = None
) -> Value:
    rounded = rounds_product(b, bias)
    return hlo.dot_general(x, y, ([x_dim], [y_dim]), precision=b.op.precision, rounded=rounded)


@rule(aten.linear, precision="matmul")
def linear(b: Context, x: Value, weight: Value, bias: Value | None) -> Value:
    for other in (weight, x if bias is None else bias):
        message = f"expected one dtype, got {x.dtype} and {other.dtype}"
        b.require(x.dtype == other.dtype, RuntimeError, message)
    out = _matrix_product(b, _rows(x), 1, weight.to(x.dtype), weight.rank - 1, bias)
    out = hlo.reshape(out, (*x.shape[:-1], *weight.shape[:-1]))
    return out if bias is None else out + bias.to(out.dtype)


@rule(aten.linear_backward, precision="matmul")
def linear_backward(
    b: Context, x: Value, grad: Value, weight: Value, wanted: Sequence[bool]
) -> tuple[Value, Value, Value]:
    grad = _rows(grad)
    x_grad = _matrix_product(b, grad, 1, weight, 0)
    weight_grad = _matrix_product(b, grad, 0, _rows(x), 0)
    return hlo.reshape(x_grad, x.shape), weight_grad, hlo.sum(wide(grad), [0])
