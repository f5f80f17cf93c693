"""Lowers a function to a module that needs no host: it has no status, and no changing numbers."""

import functools
import math
import operator
from collections.abc import Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import Function, Node, TensorType, dtypes
from lazytpu.ir.instructions import Module
from lazytpu.ir.numbers import Number
from lazytpu.ir.primitives import SHARD
from lazytpu.lowering.context import Context
from lazytpu.lowering.nodes import lower_function, lower_op


def failure_value(type_: TensorType) -> float | None:
    """What fills a result after a failed check. A bool has no value to spare, nor has a byte."""
    if not type_.numel or (type_.dtype.itemsize == 1 and not dtypes.is_inexact(type_.dtype)):
        return None
    if dtypes.is_inexact(type_.dtype):
        return math.nan
    limits = torch.iinfo(type_.dtype)
    return limits.min or limits.max


def lower(
    function: Function, arguments: Sequence[tuple[int, TensorType]]
) -> tuple[Module, list[int]]:
    """The module takes `arguments` in these types, and then the other inputs, which are listed."""
    b, types = Context(), function.types
    passed = {value: b.fresh(type_, "input") for value, type_ in arguments}
    weights = {x: b.fresh(types[x], "weight") for x in function.inputs if x not in passed}
    values = {x: passed[x].to(types[x].dtype) for x in passed if x in types} | weights

    def lower_node(node: Node, operands: list[Value]) -> list[Value]:
        if node.op.target == SHARD:
            return operands
        return lower_op(b, node.op, operands, list(map(Number.of, node.numbers)))

    outputs = lower_function(function, values, lower_node)
    if b.status:
        failed = functools.reduce(operator.or_, (flag != 0 for flag in b.status[::2]))
        outputs = [_spoiled(failed, x) for x in outputs]
    return b.module([*passed.values(), *weights.values()], outputs), list(weights)


def _spoiled(failed: Value, x: Value) -> Value:
    fill = failure_value(x.type)
    return x if fill is None else hlo.where(failed, fill, x)
