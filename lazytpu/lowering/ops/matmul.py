"""Matrix products."""

from lazytpu.lowering import hlo
from lazytpu.lowering.context import Context
from lazytpu.lowering.numbers import Number
from lazytpu.lowering.ops.arithmetic import scaled
from lazytpu.lowering.registry import aten, rule
from lazytpu.lowering.value import Value


@rule(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, precision="matmul")
def product(b: Context, x: Value, y: Value) -> Value:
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
