"""Matrix products."""

import math
from collections.abc import Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir.numbers import Number
from lazytpu.lowering.context import Context
from lazytpu.lowering.ops.arithmetic import scaled
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule


@rule(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, precision="matmul")
@rule(aten.mm.dtype, aten.bmm.dtype, precision="matmul")
def product(b: Context, x: Value, y: Value, *_: torch.dtype) -> Value:
    b.require(x.dtype == y.dtype, RuntimeError, f"expected one dtype, got {x.dtype} and {y.dtype}")
    batch = range(x.rank - 2)
    contract = ([x.rank - 1], [len(batch)])
    return hlo.dot_general(x, y.to(x.dtype), contract, (batch, batch), b.op.precision)


def _plus_bias(bias: Value, total: Value, beta: Number, alpha: Number) -> Value:
    total = scaled(total, alpha)
    # With a beta of zero the bias is not read, so a NaN in it does not spread.
    return total if beta == 0 else total + scaled(bias.to(total.dtype), beta)


@rule(aten.addmm.default, aten.baddbmm.default, aten.addmv, precision="matmul")
def add_product(
    b: Context, bias: Value, x: Value, y: Value, *, beta: Number, alpha: Number
) -> Value:
    return _plus_bias(bias, product(b, x, y), beta, alpha)


@rule(aten.addbmm, precision="matmul")
def addbmm(b: Context, bias: Value, x: Value, y: Value, *, beta: Number, alpha: Number) -> Value:
    total = hlo.dot_general(x, y, ([0, 2], [0, 1]), precision=b.op.precision)
    return _plus_bias(bias, total, beta, alpha)


@rule(aten.vdot, precision="matmul")
def vdot(b: Context, x: Value, y: Value) -> Value:
    return product(b, hlo.conj(x), y)


def _rows(x: Value) -> Value:
    return hlo.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


@rule(aten.linear, precision="matmul")
def linear(b: Context, x: Value, weight: Value, bias: Value | None) -> Value:
    for other in (weight, x if bias is None else bias):
        message = f"expected one dtype, got {x.dtype} and {other.dtype}"
        b.require(x.dtype == other.dtype, RuntimeError, message)
    contract = ([1], [weight.rank - 1])
    out = hlo.dot_general(_rows(x), weight.to(x.dtype), contract, precision=b.op.precision)
    out = hlo.reshape(out, (*x.shape[:-1], *weight.shape[:-1]))
    return out if bias is None else out + bias.to(out.dtype)


@rule(aten.linear_backward, precision="matmul")
def linear_backward(
    b: Context, x: Value, grad: Value, weight: Value, wanted: Sequence[bool]
) -> tuple[Value, Value, Value]:
    grad, precision = _rows(grad), b.op.precision
    x_grad = hlo.dot_general(grad, weight, ([1], [0]), precision=precision)
    weight_grad = hlo.dot_general(grad, _rows(x), ([0], [0]), precision=precision)
    return hlo.reshape(x_grad, x.shape), weight_grad, hlo.sum(wide(grad), [0])
