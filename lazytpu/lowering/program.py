"""Lowers a whole graph to the text of a StableHLO module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from lazytpu.ir import Graph, Node, TensorType
from lazytpu.ir.op import PyNumber
from lazytpu.ir.primitives import INPUT, SHARD
from lazytpu.ir.sharding import Sharding, split_alike
from lazytpu.lowering import hlo
from lazytpu.lowering.builder import mlir_type, names, type_list
from lazytpu.lowering.context import Check, Context
from lazytpu.lowering.hlo import sdy
from lazytpu.lowering.nodes import lower_op
from lazytpu.lowering.numbers import Guard, Ledger, Slot, StepNumbers, same_number
from lazytpu.lowering.packing import Pack
from lazytpu.lowering.partitioning import Partitioning, Placement, partition
from lazytpu.lowering.value import Value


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
    hosts: int = 1,
) -> Program:
    """`donations` maps an input's value to the position of the output that may take its memory."""
    b, donations = Context(), donations or {}
    plan = partition(graph, placement, donations, hosts)
    ledger = Ledger({node.value: node.numbers for node in graph.nodes}, moving)
    values: dict[int, Value] = {}
    arguments = []
    for position, node in enumerate(graph.nodes):
        if node.op.target == INPUT:
            values[node.value] = b.fresh(node.op.results[0].type, "input")
            arguments.append(_argument(values[node.value], plan, node.value, donations))
            continue
        if node.op.target == SHARD and not (plan and plan.is_split):
            values[node.value] = values[node.operands[0]]
            continue
        # The text holds no file or line, so that editing a script keeps its cached programs.
        b.location = f' loc("{node.op.name}.{position}")'
        results = _lower_node(b, ledger, node, [values[operand] for operand in node.operands])
        values.update(zip(node.results, results, strict=True))
    b.location = ""
    outputs = [*(values[output] for output in graph.outputs), _status(b)]

    unpacking = []
    for dtype, pack in b.packer.packs.items():
        vector = b.fresh(pack.type, "numbers")
        arguments.append(_argument(vector, plan, -1, {}))
        unpacking += _unpack(vector, b.packer.scalars[dtype])
    body = [*unpacking, *b.lines, f"return {names(outputs)} : {type_list(outputs)}"]
    header = f"func.func @main({', '.join(arguments)}) -> ({_result_types(outputs, plan)})"
    opening = sdy.module_opening(plan.program_mesh) if plan else "module @lazytpu {"
    text = f"{opening}\n{header} {{\n  " + "\n  ".join(body) + "\n}\n}\n"
    return Program(
        text,
        inputs=tuple(node.value for node in graph.inputs),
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


def _argument(
    argument: Value, plan: Partitioning | None, value: int, donations: Mapping[int, int]
) -> str:
    attributes, heir = [], donations.get(value)
    if plan is not None:
        sharding = plan.inputs.get(value)
        attributes.append(sdy.attribute(sharding, argument.rank))
        if heir is not None and not split_alike(sharding, plan.outputs[heir]):
            heir = None
    if heir is not None:
        attributes.append(f"tf.aliasing_output = {heir} : i32")
    text = f"{argument.name}: {mlir_type(argument.type)}"
    return f"{text} {{{', '.join(attributes)}}}" if attributes else text


def _result_types(outputs: Sequence[Value], plan: Partitioning | None) -> str:
    if plan is None:
        return type_list(outputs)
    shardings = [*plan.outputs, Sharding(plan.mesh)]
    return ", ".join(
        mlir_type(x.type) + (f" {{{sdy.attribute(sharding, x.rank)}}}" if sharding else "")
        for x, sharding in zip(outputs, shardings, strict=True)
    )


def _unpack(vector: Value, scalars: Sequence[Value]) -> list[str]:
    whole, one = mlir_type(vector.type), mlir_type(TensorType((1,), vector.dtype))
    lines = []
    for index, scalar in enumerate(scalars):
        name, span = scalar.name, f"[{index}:{index + 1}]"
        lines.append(f"{name}_ = stablehlo.slice {vector.name} {span} : ({whole}) -> {one}")
        lines.append(f"{name} = stablehlo.reshape {name}_ : ({one}) -> {mlir_type(scalar.type)}")
    return lines
