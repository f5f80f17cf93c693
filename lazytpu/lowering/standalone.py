"""Lowers a graph to a module that needs no host: it has no status, and no changing numbers."""

from collections.abc import Sequence

import torch

from lazytpu.hlo.value import Value
from lazytpu.ir import Graph, TensorType
from lazytpu.ir.instructions import Module
from lazytpu.ir.numbers import Number
from lazytpu.ir.primitives import INPUT, SHARD
from lazytpu.lowering.context import Context
from lazytpu.lowering.nodes import lower_op


def as_passed(type_: TensorType) -> TensorType:
    """Unless told otherwise, JAX has no 64-bit integers, and narrows those that it is given."""
    return type_._replace(dtype=torch.int32) if type_.dtype == torch.int64 else type_


def lower(graph: Graph, arguments: Sequence[tuple[int, TensorType]]) -> tuple[Module, list[int]]:
    """The module takes `arguments`, and then the graph's other inputs, which are listed."""
    b, types = Context(), graph.types()
    passed = {value: b.fresh(as_passed(type_), "input") for value, type_ in arguments}
    weights = {
        x.value: b.fresh(types[x.value], "weight") for x in graph.inputs if x.value not in passed
    }
    values: dict[int, Value] = {x: passed[x].to(type_.dtype) for x, type_ in arguments} | weights
    for node in graph.nodes:
        if node.op.target != INPUT:
            results = [values[x] for x in node.operands]
            if node.op.target != SHARD:
                results = lower_op(b, node.op, results, list(map(Number.of, node.numbers)))
            values.update(zip(node.results, results, strict=True))
    outputs = [values[x].to(as_passed(types[x]).dtype) for x in graph.outputs]
    return b.module([*passed.values(), *weights.values()], outputs), list(weights)
