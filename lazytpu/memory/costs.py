"""What an op costs, by the instructions that its rule emits."""

from collections.abc import Iterable
from typing import NamedTuple

from lazytpu.ir import Node, bodies, primitives
from lazytpu.ir.flops import Counter
from lazytpu.ir.numbers import GuardSet
from lazytpu.ir.source import OPTIMIZER
from lazytpu.lowering.context import Context
from lazytpu.lowering.program import lower_node
from lazytpu.lowering.target import Target
from lazytpu.lru import LRU
from lazytpu.memory.liveness import Liveness
from lazytpu.padding.work import FUSED_AWAY, SPEEDS

_FREE = {primitives.INPUT, primitives.VIEW, primitives.FENCE, primitives.SHARD, primitives.CONSTANT}
#: An instruction inside a kernel is this much quicker than a trip to memory.
_FUSED_SPEEDUP = 16


class Cost(NamedTuple):
    flops: int = 0
    """Of matrix products and convolutions."""
    seconds: float = 0.0
    """At fixed, rough speeds, so that each run of a script makes the same choices."""
    temporaries: int = 0
    """The bytes of what its products take and give inside it, such as the scores of attention."""


_known: LRU[Cost] = LRU(capacity=4096)


def cost_of(nodes: Iterable[Node], target: Target) -> Cost:
    """Of running them in turn."""
    costs = [cost_of_node(node, target) for node in nodes]
    flops, seconds, temporaries = zip(*costs, Cost(), strict=True)
    return Cost(sum(flops), sum(seconds), max(temporaries))


def cost_of_node(node: Node, target: Target) -> Cost:
    if node.op.target in _FREE or node.phase is OPTIMIZER:
        return Cost()
    if (cost := _known.get(key := (node.op, target.platform))) is None:
        _known.put(key, cost := _lowered(node, target))
    return cost


def _lowered(node: Node, target: Target) -> Cost:
    if node.op.target == bodies.TILES:
        loop = node.op.args[-1]
        flops, seconds, _ = cost_of(loop.body.nodes, target)
        return Cost(loop.count * flops, loop.count * seconds, Liveness(loop.body).peak)
    b = Context(target)
    operands = [b.fresh(type_) for type_ in node.op.operands]
    results = lower_node(b, GuardSet({node.value: node.numbers}), node, operands)
    module, speeds = b.module(operands, results), SPEEDS[target.platform]
    flops = Counter().of_op(node.op)
    outside = [x.numel for x in (*operands, *results)]
    inside = (y for x in module.walk() if x.name not in FUSED_AWAY for y in x.results)
    elements = sum(outside) + sum(module.types[y].numel for y in inside) / _FUSED_SPEEDUP
    seconds = flops / speeds.flops_per_second + elements / speeds.elements_per_second
    dots = (x for x in module.walk() if x.name == "stablehlo.dot_general")
    held = map(module.types.__getitem__, {y for x in dots for y in (*x.operands, *x.results)})
    return Cost(flops, seconds, sum(x.nbytes for x in held if x.numel > max(outside)))
