"""Lowers a step's function to a module of instructions."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import Function, Node, TensorType
from lazytpu.ir.instructions import Module
from lazytpu.ir.numbers import Assumptions, GuardSet, Slot, StepNumbers
from lazytpu.ir.primitives import INPUT, SHARD
from lazytpu.ir.sharding import Placement, Sharding, split_alike
from lazytpu.lowering import narrow_weights
from lazytpu.lowering.context import Check, Context
from lazytpu.lowering.gates import Gates
from lazytpu.lowering.nodes import lower_function, lower_op
from lazytpu.lowering.partitioning import Partitioning, donations_of, partition
from lazytpu.lowering.target import Target


class LoweringError(Exception):
    """A rule failed on a node that it had accepted when the node was recorded."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.op.name)
        self.node = node


class HostInput(Protocol):
    """An argument that is computed from the step's numbers, and uploaded at each launch."""

    def evaluate(self, numbers: StepNumbers) -> np.ndarray: ...


@dataclass(frozen=True)
class Interface:
    """How to call a module. Its arguments are `inputs` and then `packs`.

    It returns the outputs and then a status vector, with two elements for each check. The
    status is never donated, so it also serves to wait on.

    A gated module takes a flag after `inputs`: whether a step that it depends on has failed. It
    returns its own flag before the status, and the status ends with both.
    """

    inputs: tuple[int, ...]
    packs: tuple[HostInput, ...]
    checks: tuple[Check, ...]
    assumptions: Assumptions
    partitioning: Partitioning | None
    """`None` for a program on one device."""
    results: tuple[TensorType, ...]
    """The types of all that it returns."""
    draws: bool
    """Whether it draws random bits."""
    is_gated: bool
    sources: tuple[int, ...]
    """The inputs that its updates depend on, or all if it has none."""


def location_of(node: Node, position: int) -> str:
    """It has no file or line, so that editing a script keeps its cached programs."""
    return f"{node.op.name}.{position}"


def lower(
    function: Function,
    target: Target,
    donors: Sequence[int | None] = (),
    dynamic: frozenset[Slot] = frozenset(),
    placement: Placement | None = None,
) -> tuple[Module, Interface]:
    """`donors` has, for each output, the input whose memory it may take."""
    return Lowering(function, target, dynamic).run(donors, placement)


class Lowering:
    """Of one function, at its exact sizes."""

    def __init__(
        self, function: Function, target: Target, dynamic: frozenset[Slot] = frozenset()
    ) -> None:
        self.function, self.b = function, Context(target)
        self.guards = GuardSet(
            {node.value: node.numbers for node in function.nodes}, Assumptions(dynamic)
        )
        #: Further arguments that the host computes, which come before the packs.
        self.tables: list[tuple[Value, HostInput]] = []

    def partitioned(self, partitioning: Partitioning) -> Partitioning:
        return partitioning

    def input(self, node: Node) -> tuple[Value, Value]:
        """The program's argument, and the value that the function's ops get."""
        argument = self.b.fresh(node.op.results[0].type, "input")
        return argument, argument

    def results(self, position: int, node: Node, operands: list[Value]) -> list[Value]:
        return lower_node(self.b, self.guards, node, operands)

    def output(self, value: int, x: Value) -> Value:
        return x

    def run(
        self, donors: Sequence[int | None], placement: Placement | None
    ) -> tuple[Module, Interface]:
        b, function, donations = self.b, self.function, donations_of(self.function, donors)
        partitioning = partition(function, placement, donations, b.target.hosts)
        partitioning = partitioning and self.partitioned(partitioning)
        inputs: dict[int, Value] = {}
        values: dict[int, Value] = {}
        gates = None if function.updates is None else Gates(b, function.updates)
        positions, fences = itertools.count(), narrow_weights.plan(function, donations)

        def lower(node: Node, operands: list[Value]) -> list[Value]:
            position, start = next(positions), len(b.instructions)
            b.location = location_of(node, position)
            try:
                if node.op.target == INPUT:
                    inputs[node.value], value = self.input(node)
                    return [value]
                if node.op.target == SHARD and not (partitioning and partitioning.is_split):
                    return operands
                if node.value in fences:
                    operands = narrow_weights.fence(node, fences[node.value], values)
                results = self.results(position, node, operands)
                if gates and node.op.target != SHARD:
                    results = gates.note(node, results, values, start)
                return results
            except Exception as error:
                raise LoweringError(node) from error

        outputs = lower_function(function, values, lower)
        b.location = ""
        outputs = list(map(self.output, function.outputs, outputs))
        flags = [gates.inherited, gates.insert()] if gates else []
        outputs += [*flags[1:], _status(b, flags)]
        donations = {x: i for x, i in donations.items() if inputs[x].type == outputs[i].type}
        arguments = [*inputs.values(), *flags[:1], *(argument for argument, _ in self.tables)]
        whereabouts = _whereabouts(inputs, donations, partitioning, len(outputs))
        module = b.module(arguments, outputs, **whereabouts)
        updated = [new for _, new in function.updates or ()]
        return module, Interface(
            inputs=tuple(inputs),
            packs=(*(table for _, table in self.tables), *b.packer.packs.values()),
            checks=tuple(b.checks),
            assumptions=self.guards.assumptions,
            partitioning=partitioning,
            results=tuple(output.type for output in outputs),
            draws=function.draws,
            is_gated=gates is not None,
            sources=function.slice(updated).inputs if updated else function.inputs,
        )


def lower_node(b: Context, guards: GuardSet, node: Node, operands: list[Value]) -> list[Value]:
    numbers = [guards.slot(node.value, index) for index in range(len(node.numbers))]
    b.node = (node.value, node.op.name)
    if node.op.random:
        b.random_key, b.draws = (numbers[-2], numbers[-1]), 0
    return lower_op(b, node.op, operands, numbers)


def _status(b: Context, flags: Sequence[Value]) -> Value:
    parts = [*b.status, *(flag.to(torch.int64) for flag in flags)]
    if not parts:
        return b.full((1,), 0, torch.int32)
    return hlo.concatenate([hlo.reshape(part, (1,)) for part in parts], 0)


def _whereabouts(
    inputs: Mapping[int, Value],
    donations: Mapping[int, int],
    partitioning: Partitioning | None,
    results: int,
) -> dict[str, Any]:
    """The fields of a module that say where its arguments and results lie."""
    donated = {
        inputs[value].id: position
        for value, position in donations.items()
        if partitioning is None
        or split_alike(partitioning.inputs[value], partitioning.outputs[position])
    }
    if partitioning is None:
        return {"donations": donated}
    replicated = [Sharding(partitioning.mesh)] * (results - len(partitioning.outputs))
    return {
        "donations": donated,
        "mesh": partitioning.program_mesh,
        "argument_shardings": {x.id: partitioning.inputs[value] for value, x in inputs.items()},
        "result_shardings": (*partitioning.outputs, *replicated),
    }
