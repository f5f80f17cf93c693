"""Lets `cache = cat([cache, new])` write into the padding of the old cache's buffer."""

import dataclasses

import torch

from lazytpu.ir import Function
from lazytpu.ir.instructions import Module
from lazytpu.ir.sharding import split_alike
from lazytpu.lowering.program import Interface
from lazytpu.tape.step import Step


def extensions(function: Function) -> dict[int, int]:
    """For each value that is an input with more after it, that input."""
    inputs, types = set(function.inputs), function.types
    return {
        node.value: old
        for node in function.nodes
        if node.op.target == torch.ops.aten.cat.default and (old := node.operands[0]) in inputs
        if len(types[old].shape) == len(types[node.value].shape)
    }


def is_abandoned(step: Step, value: int) -> bool:
    """Whether nothing can read this input after the step.

    A later piece or part might, and so might an output that a memory plan leaves pending.
    """
    is_last = step.is_whole and step.whole is None and step.on_results is None
    return is_last and step.owners[value]() is None


def grown_in_place(
    step: Step, function: Function, module: Module, interface: Interface
) -> tuple[Module, list[int]]:
    """Donates each abandoned input to the output that extends it, and gives their positions."""
    donations, grown, split = dict(module.donations), [], interface.partitioning
    inputs = {value: i for i, value in enumerate(interface.inputs)}
    for position, old in enumerate(map(extensions(function).get, function.outputs)):
        if old is None or not is_abandoned(step, old):
            continue
        argument = module.main.arguments[inputs[old]]
        is_free = argument not in donations and position not in donations.values()
        is_alike = split is None or split_alike(split.inputs[old], split.outputs[position])
        if is_free and is_alike and module.types[argument] == interface.results[position]:
            donations[argument] = position
            grown.append(inputs[old])
    return dataclasses.replace(module, donations=donations), grown
