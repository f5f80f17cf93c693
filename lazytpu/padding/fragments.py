"""Lowers one node by itself, in a form that can be compared across sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from lazytpu.hlo.builder import ids
from lazytpu.ir import Node, Op
from lazytpu.ir.instructions import Block, Module
from lazytpu.ir.numbers import Assumptions, Evaluator, Ledger
from lazytpu.ir.op import PyNumber
from lazytpu.ir.primitives import INPUT
from lazytpu.lowering.context import Check, Context
from lazytpu.lowering.program import lower_node
from lazytpu.lowering.target import Target
from lazytpu.padding.skeletons import Size, Skeleton, split

_FRAGMENTS_PER_OP = 256


@dataclass(slots=True)
class Fragment:
    """Its module takes the operands and then `numbers`. It gives the results and then the status.

    The fields that speak of the node's numbers take it to be node 0.
    """

    skeleton: Skeleton
    sizes: tuple[Size, ...]
    numbers: list[tuple[torch.dtype, Evaluator]] = field(compare=False)
    checks: list[Check] = field(compare=False)
    assumptions: Assumptions | None = field(compare=False)


def fragment_of(op: Op, numbers: Sequence[PyNumber], target: Target) -> Fragment:
    """It is kept with the signature, so the layers of a model share one lowering."""
    if op.fragments is None:
        first = lower_alone(op, numbers, target)
        built_in = [index for _, index in first.assumptions.constants] if first.assumptions else []
        op.fragments = built_in, {(target, *[numbers[index] for index in built_in]): [first]}
    built_in, known = op.fragments
    key = (target, *[numbers[index] for index in built_in])
    for fragment in known.get(key, ()):
        if fragment.assumptions is None or fragment.assumptions.hold({0: numbers}):
            return fragment
    if len(known) >= _FRAGMENTS_PER_OP:
        known.clear()
    fragment = lower_alone(op, numbers, target)
    known[key] = [fragment, *known.get(key, ())[:3]]
    return fragment


def lower_alone(op: Op, numbers: Sequence[PyNumber], target: Target) -> Fragment:
    b, ledger = Context(target, any_size=True), Ledger({0: numbers})
    if op.target == INPUT:
        operands = results = [b.fresh(op.results[0].type)]
    else:
        operands = [b.fresh(type_) for type_ in op.operands]
        results = lower_node(b, ledger, Node(0, op, (), numbers, None), operands)
    scalars = b.packer.scalars()
    arguments = ids([*operands, *(value for value, _ in scalars)])
    skeleton, sizes = split(
        Module(Block(arguments, b.instructions, ids(results + b.status)), b.types)
    )
    assumed = ledger.assumptions
    inputs = [(value.dtype, evaluate) for value, evaluate in scalars]
    return Fragment(
        skeleton, sizes, inputs, b.checks, assumed if assumed.constants or assumed.guards else None
    )
