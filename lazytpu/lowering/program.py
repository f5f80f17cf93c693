"""Lowers a whole graph to a module of instructions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.packing import Pack
from lazytpu.hlo.value import Value
from lazytpu.ir import Graph, Node, TensorType
from lazytpu.ir.instructions import Module
from lazytpu.ir.numbers import Guard, Ledger, Slot, StepNumbers, same_number
from lazytpu.ir.op import PyNumber
from lazytpu.ir.primitives import INPUT, SHARD
from lazytpu.ir.sharding import Sharding, split_alike
from lazytpu.lowering.context import Check, Context
from lazytpu.lowering.nodes import lower_op
from lazytpu.lowering.partitioning import Partitioning, Placement, partition
from lazytpu.lowering.target import ANY_PLATFORM, Target
from lazytpu.passes import ieee, printer


class LoweringError(Exception):
    """A rule failed on a node that it had accepted when the node was recorded."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.op.name)
        self.node = node


@dataclass(frozen=True)
class Program:
    """A module whose arguments are `inputs` and then `packs`.

    It returns the graph's outputs and then a status vector, with two elements for each check. The
    status is never donated, so it also serves to wait on.
    """

    module: Module
    text: str
    inputs: tuple[int, ...]
    packs: tuple[Pack, ...]
    checks: tuple[Check, ...]
    settled: Mapping[Slot, PyNumber]
    guards: tuple[Guard, ...]
    partitioning: Partitioning | None
    """`None` for a program on one device."""
    results: tuple[TensorType, ...]
    """The types of the graph's outputs, and of the status."""
    draws: bool
    """Whether it draws random bits."""

    def moved(self, numbers: StepNumbers) -> list[Slot]:
        """The settled numbers that have another value on this step."""
        return [
            slot
            for slot, expected in self.settled.items()
            if (now := numbers[slot[0]][slot[1]]) is not expected and not same_number(now, expected)
        ]

    def fits(self, numbers: StepNumbers) -> bool:
        return not self.moved(numbers) and all(guard.holds(numbers) for guard in self.guards)


def lower(
    graph: Graph,
    donations: Mapping[int, int] | None = None,
    moving: frozenset[Slot] = frozenset(),
    placement: Placement | None = None,
    target: Target = ANY_PLATFORM,
) -> Program:
    """`donations` maps an input's value to the position of the output that may take its memory."""
    b, donations = Context(target), donations or {}
    plan = partition(graph, placement, donations, target.hosts)
    ledger = Ledger({node.value: node.numbers for node in graph.nodes}, moving)
    values: dict[int, Value] = {}
    for position, node in enumerate(graph.nodes):
        if node.op.target == INPUT:
            values[node.value] = b.fresh(node.op.results[0].type, "input")
            continue
        if node.op.target == SHARD and not (plan and plan.is_split):
            values[node.value] = values[node.operands[0]]
            continue
        # The text holds no file or line, so that editing a script keeps its cached programs.
        b.location = f"{node.op.name}.{position}"
        results = _lower_node(b, ledger, node, [values[operand] for operand in node.operands])
        values.update(zip(node.results, results, strict=True))
    b.location = ""
    outputs = [*(values[output] for output in graph.outputs), _status(b)]
    inputs = {node.value: values[node.value] for node in graph.inputs}
    module = ieee.keep_float_semantics(b.module([*inputs.values()], outputs, **_placed(inputs, donations, plan)))
    return Program(
        module,
        printer.to_text(module),
        inputs=tuple(inputs),
        packs=tuple(b.packer.packs.values()),
        checks=tuple(b.checks),
        settled=ledger.settled,
        guards=tuple(ledger.guards),
        partitioning=plan,
        results=tuple(output.type for output in outputs),
        draws=any(node.op.random for node in graph.nodes),
    )


def _lower_node(b: Context, ledger: Ledger, node: Node, operands: list[Value]) -> list[Value]:
    numbers = [ledger.slot(node.value, index) for index in range(len(node.numbers))]
    b.node = (node.value, node.op.name)
    if node.op.random:
        b.random_key, b.draws = (numbers[-2], numbers[-1]), 0
    try:
        return lower_op(b, node.op, operands, numbers)
    except Exception as error:
        raise LoweringError(node) from error


def _status(b: Context) -> Value:
    if not b.status:
        return b.full((1,), 0, torch.int32)
    return hlo.concatenate([hlo.reshape(part, (1,)) for part in b.status], 0)


def _placed(
    inputs: Mapping[int, Value], donations: Mapping[int, int], plan: Partitioning | None
) -> dict[str, Any]:
    """The fields of a module that say where its arguments and results lie."""
    donated = {
        inputs[value].id: position
        for value, position in donations.items()
        if plan is None or split_alike(plan.inputs[value], plan.outputs[position])
    }
    if plan is None:
        return {"donations": donated}
    return {
        "donations": donated,
        "mesh": plan.program_mesh,
        "argument_shardings": {x.id: plan.inputs[value] for value, x in inputs.items()},
        "result_shardings": (*plan.outputs, Sharding(plan.mesh)),
    }
