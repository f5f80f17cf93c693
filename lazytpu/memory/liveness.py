"""Estimates the memory that a function holds at each of its nodes, before any compile.

It follows the recorded order, and XLA's two main savings: a view takes no memory, and nor does an
elementwise result that is fused into its only reader.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from lazytpu.ir import Function, Node, Op, primitives

aten = torch.ops.aten

_MOVES = {primitives.CAST, primitives.UNSET, aten._to_copy.default, aten.clone.default}
_MOVES |= {aten.masked_fill.Scalar, aten.masked_fill.Tensor, aten.zeros_like.default}
_REDUCTIONS = {aten.sum, aten.mean, aten.amax, aten.amin, aten.linalg_vector_norm}
#: A reader further away is likely to be in the backward pass, or in another piece.
_FUSION_REACH = 8


@functools.cache
def is_elementwise(target: Any) -> bool:
    return target in _MOVES or torch.Tag.pointwise in getattr(target, "tags", ())


def is_alias(op: Op) -> bool:
    """XLA copies a small part of an array, so that the rest can be freed."""
    if op.target == primitives.VIEW:
        return 4 * op.results[0].type.numel >= op.operands[0].numel
    return op.target in (primitives.SHARD, primitives.FENCE)


def _fuses_operands(op: Op) -> bool:
    return is_elementwise(op.target) or getattr(op.target, "overloadpacket", None) in _REDUCTIONS


class Liveness:
    """Sizes are in bytes, and leave out the inputs. Positions are among `function.nodes`."""

    def __init__(self, function: Function, donors: Sequence[int | None] = ()) -> None:
        """`donors` has, for each output, the input whose memory it takes."""
        nodes, end = function.nodes, len(function.nodes) - 1
        last = dict.fromkeys(function.outputs, end + 1)
        in_place = {
            x for x, donor in zip(function.outputs, donors, strict=False) if donor is not None
        }
        readers = Counter(x for node in nodes for x in {*node.operands})
        #: For each value with memory of its own: its size, and its first and last positions.
        self.spans: dict[int, tuple[int, int, int]] = {}
        changes = [0] * (end + 3)
        for position in range(end, -1, -1):
            op, operands = nodes[position].op, nodes[position].operands
            if op.target == primitives.INPUT:
                continue
            ends = [position] * len(operands)
            for index, value in enumerate(nodes[position].results):
                until = last.get(value, position)
                if until <= end and is_alias(op):
                    ends[index] = until
                elif readers[value] == 1 and _is_fused(nodes, position, until):
                    ends = [until] * len(operands)
                elif value not in in_place:
                    self.spans[value] = op.results[index].type.nbytes, position, min(until, end)
            if is_elementwise(op.target) and nodes[position].value in self.spans:
                self._reuse_operand(nodes[position], last)
            for value, until in zip(operands, ends, strict=True):
                last[value] = max(last.get(value, 0), until)
        for size, first, final in self.spans.values():
            changes[first] += size
            changes[final + 1] -= size
        #: What is held while each node runs.
        self.live = [*itertools.accumulate(changes[: end + 1])]
        self.peak = max(self.live, default=0)

    def _reuse_operand(self, node: Node, last: dict[int, int]) -> None:
        """An elementwise result overwrites an operand of its size that nothing reads later."""
        size, first, final = self.spans[node.value]
        pairs = zip(node.operands, node.op.operands, strict=True)
        if first < final and any(x not in last and type_.nbytes == size for x, type_ in pairs):
            self.spans[node.value] = size, first + 1, final

    def values_at(self, position: int) -> list[int]:
        """The largest first."""
        found = [x for x, (_, first, final) in self.spans.items() if first <= position <= final]
        return sorted(found, key=lambda value: (-self.spans[value][0], value))

    def values_at_peak(self) -> list[int]:
        return self.values_at(self.live.index(self.peak)) if self.live else []


def _is_fused(nodes: Sequence[Node], position: int, reader: int) -> bool:
    if not position < reader < min(position + _FUSION_REACH, len(nodes)):
        return False
    return is_elementwise(nodes[position].op.target) and _fuses_operands(nodes[reader].op)
