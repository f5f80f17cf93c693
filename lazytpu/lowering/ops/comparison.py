"""Comparisons, logic and selection."""

import math
import operator

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.lowering.arguments import fill_value
from lazytpu.lowering.context import Context
from lazytpu.lowering.promotion import pointwise
from lazytpu.lowering.registry import aten, rule

for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _compare = getattr(operator, _name)
    rule(getattr(aten, _name))(pointwise(_compare, by_operands=True))

# A logical op is a bitwise one on operands that are converted to its result's dtype, bool.
rule(aten.logical_and, aten.bitwise_and)(pointwise(operator.and_))
rule(aten.logical_or, aten.bitwise_or)(pointwise(operator.or_))
rule(aten.logical_xor, aten.bitwise_xor)(pointwise(operator.xor))
rule(aten.logical_not, aten.bitwise_not)(pointwise(operator.invert))

rule(aten.isnan)(pointwise(hlo.is_nan, by_operands=True))
rule(aten.signbit)(pointwise(hlo.sign_bit, by_operands=True))


@rule(aten.isinf)
def isinf(b: Context, x: Value) -> Value:
    if x.dtype.is_complex:
        return isinf(b, hlo.real(x)) | isinf(b, hlo.imag(x))
    if not x.dtype.is_floating_point:
        return b.full(x.shape, False, torch.bool)
    return hlo.absolute(x) == math.inf


@rule(aten.where.self)
def where(b: Context, condition: Value, x: Operand, y: Operand) -> Value:
    dtype = b.result.dtype
    return hlo.where(condition.to(torch.bool), b.value(x, dtype), b.value(y, dtype))


@rule(aten.masked_fill)
def masked_fill(b: Context, x: Value, mask: Value, fill: Operand) -> Value:
    return hlo.where(mask, fill_value(b, fill, x.dtype), x)
