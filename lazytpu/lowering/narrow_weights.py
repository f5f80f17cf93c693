"""Keeps quantized weights narrow between their uses.

A layer widens its weight in the forward pass, and again in the backward pass. XLA would merge the
two, or widen all the weights first, and so hold them all. So each read of such a weight goes
through a fence with the latest activation or gradient, before which it then cannot begin.
"""

import itertools
from collections.abc import Container

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import Function, Node, Op, TensorType, primitives
from lazytpu.lowering.private_ops import int4_product
from lazytpu.lowering.registry import aten, rules

#: A smaller input is not worth a fence, which keeps XLA from fusing across it.
_LEAST_BYTES = 2**14


def _is_narrow(type_: TensorType) -> bool:
    return type_.dtype.itemsize == 1 and type_.dtype != torch.bool


def _may_be_a_product(op: Op) -> bool:
    rule = rules().get(op.target)
    return bool(op.body or (rule and rule.precision)) or op.target is aten._int_mm.default


def _quantized_operands(node: Node) -> list[int]:
    """Packed bytes may also be stored in a wider dtype."""
    op = node.op
    if op.target == primitives.VIEW and _is_narrow(op.results[0].type):
        return [*node.operands]
    pairs = zip(node.operands, op.operands, strict=True)
    words = torch.int32 if op.target is int4_product else None
    return [x for x, type_ in pairs if _is_narrow(type_) or type_.dtype == words]


def plan(function: Function, donated: Container[int]) -> dict[int, list[int]]:
    """The values that pass a fence before each of some nodes. What is updated is not a weight."""
    large = (x for x in function.inputs if function.types[x].nbytes >= _LEAST_BYTES)
    weights = {x for x in large if x not in donated}
    reads = {n.value: weights.intersection(_quantized_operands(n)) for n in function.nodes}
    if not any(reads.values()):
        return {}
    last_uses = {x: i for i, node in enumerate(function.nodes) for x in node.operands}
    activations: dict[int, None] = {}  # the values that depend on some product, in order
    read_at: dict[int, int] = {}  # for each weight, how many products came before its last read
    fences, products = {}, 0
    for position, node in enumerate(function.nodes):
        if due := sorted(x for x in reads[node.value] if read_at.get(x, 0) < products):
            while activations and last_uses.get(next(reversed(activations)), -1) < position:
                activations.popitem()
            fences[node.value] = [*due, *itertools.islice(reversed(activations), 1)]
        read_at.update(dict.fromkeys(reads[node.value], products))
        is_product = _may_be_a_product(node.op)
        products += is_product
        if is_product or not activations.keys().isdisjoint(node.operands):
            activations.update(dict.fromkeys(node.results))
    return fences


def fence(node: Node, fenced: list[int], values: dict[int, Value]) -> list[Value]:
    """Replaces these among the `values`, and gives the node's operands."""
    values.update(zip(fenced, hlo.fence([values[x] for x in fenced]), strict=True))
    return [values[x] for x in node.operands]
