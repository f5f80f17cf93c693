"""Decides whether an exported file may take its int64 arguments as int32.

Unless `jax_enable_x64` is set, JAX narrows them before the file sees them, and a file that asks for
int64 refuses the call. Token ids and masks should work that way. Timestamps and hashes must not.
"""

import re
from collections.abc import Callable, Mapping

import torch

from lazytpu.ir import Function, Node

#: Ops whose results are about as large as their operands.
_KEEPS_SIZE = re.compile(
    r"view|cast|shard|write|overwrite|aten\.(add|sub|cat|stack|where|masked_fill|repeat|flip|roll"
    r"|constant_pad_nd)\b"
)
#: Ops that suggest that large values are expected.
_SHRINKS = re.compile(r"aten\._*(remainder|fmod|div|floor_divide|rshift|bitwise_(right|and|xor))")
_LOOKS_UP = re.compile(r"aten\.(embedding|gather|index|index_select)\.")
_INT32 = torch.iinfo(torch.int32)


def can_narrow(graph: Function, examples: Mapping[int, torch.Tensor]) -> bool:
    """`examples` has each argument's values on the CPU, by its value in the graph."""
    if any(x.dtype in (torch.float64, torch.complex128, torch.uint64) for x in examples.values()):
        return False  # the caller must set it anyway
    wide = {value: x for value, x in examples.items() if x.dtype == torch.int64}
    if not all(x.clamp(_INT32.min, _INT32.max).equal(x) for x in wide.values()):
        return False
    indices, users = set(), {}
    for value in wide:
        alike, users[value] = _followed(graph, value, _KEEPS_SIZE.match)
        if any(_checks_an_index(node, alike) for node in users[value]):
            indices.add(value)
    shapes = {wide[value].shape for value in indices}

    def is_small(value: int, x: torch.Tensor) -> bool:
        reached = _followed(graph, value, bool)[0]
        if not reached.isdisjoint(graph.outputs) or any(map(_expects_large, users[value])):
            return False
        is_mask = bool(x.any()) and x.clamp(0, 1).equal(x)
        return is_mask or x.shape in shapes or not users[value]

    return all(value in indices or is_small(value, x) for value, x in wide.items())


def _followed(
    graph: Function, start: int, passes: Callable[[str], object]
) -> tuple[set[int], list[Node]]:
    """The int64 values that come from one through some ops, and the nodes that read them."""
    reached, users = {start}, []
    for node in graph.nodes:
        if not reached.isdisjoint(node.operands):
            users.append(node)
            results = zip(node.results, node.op.results, strict=True)
            if passes(node.op.name):
                reached.update(value for value, layout in results if layout.dtype == torch.int64)
    return reached, users


def _checks_an_index(node: Node, values: set[int]) -> bool:
    """Where an op gives only int64, the values may be its table, which nothing bounds."""
    is_index = bool(_LOOKS_UP.match(node.op.name)) and node.operands[0] not in values
    return node.op.can_fail and (is_index or any(x.dtype != torch.int64 for x in node.op.results))


def _expects_large(node: Node) -> bool:
    is_double = any(x.dtype == torch.float64 for x in node.op.results)
    return is_double or bool(_SHRINKS.match(node.op.name))
