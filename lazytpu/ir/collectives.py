"""The op through which the processes of `torch.distributed` exchange a flat value."""

import dataclasses
import functools
from typing import NamedTuple

from lazytpu.ir.op import Op, OperandRef
from lazytpu.ir.types import Layout, TensorType

COLLECTIVE = "collective"
KINDS = ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, PERMUTE = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "collective_permute",
)

Groups = tuple[tuple[int, ...], ...]
"""Who exchanges with whom, by their positions among the processes that run the program."""


class Call(NamedTuple):
    """What the user asked for. Every rank that takes part must ask for the same."""

    what: str
    group: str
    ranks: tuple[int, ...]
    """In the whole job, in the group's order. A transfer has its sender and its receiver."""
    is_axis: bool
    """Whether the group is all ranks, or a row of a `DeviceMesh` like the other rows."""
    timeout: float

    @property
    def members(self) -> tuple[int, ...]:
        return tuple(sorted(self.ranks))


@functools.lru_cache(maxsize=4096)
def collective_op(operand: TensorType, kind: str, reduction: str, call: Call) -> Op:
    """It counts as a check, because the others need it even if nobody here holds its result."""
    size, (length,) = len(call.ranks), operand.shape
    length = {ALL_GATHER: length * size, REDUCE_SCATTER: length // size}.get(kind, length)
    result = Layout.contiguous((length,), operand.dtype)
    args = OperandRef(0), kind, reduction, (tuple(range(size)),)
    return Op(kind, COLLECTIVE, (operand,), (result,), args, {"call": call}, can_fail=True)


def call_of(op: Op) -> Call:
    return op.kwargs["call"]


@functools.lru_cache(maxsize=4096)
def among(op: Op, groups: Groups) -> Op:
    return dataclasses.replace(op, args=(*op.args[:3], groups))
