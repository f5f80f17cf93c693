"""Finds the part of the pending work that is the model's step, so that all of it can be undone.

A tape may also hold what came before the step: initializers, a `load_state_dict`, data being
prepared, or an earlier step that no barrier followed. A retry needs that work, so it is kept.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lazytpu.ir import Function, Node, primitives, source
from lazytpu.ir.collectives import COLLECTIVE
from lazytpu.ir.source import BACKWARD
from lazytpu.tape.step import Transaction
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import Tape

_COPIES = (primitives.VIEW, primitives.CAST, primitives.SHARD)


class Autograd(NamedTuple):
    """What only the package of tensors can do."""

    parameters: Callable[[], Sequence[Storage]]
    """The storages of the leaves that require a gradient."""
    reset: Callable[[Sequence[Transaction]], None]
    """Puts gradients back as they were before a step, given its transactions that were undone."""


autograd = Autograd(tuple, lambda undone: None)


def use(given: Autograd) -> None:
    global autograd
    autograd = given


class FailedStep:
    def __init__(self, tape: Tape, function: Function, culprit: Node, is_at_barrier: bool) -> None:
        """`function` is all the pending work, and `culprit` the op that takes the most memory."""
        floor = _end_of_earlier_steps(tape, culprit.value, is_at_barrier)
        nodes = [x for x in function.nodes if x.value >= floor and x.op.target != primitives.INPUT]
        backward = [node for node in nodes if node.phase is BACKWARD]
        active = _activations(function, nodes) if backward or any(map(_is_in_module, nodes)) else []
        #: From here on the tape, every update belongs to the step. Before it, only modules' do.
        self.start = _start(tape, floor, culprit, nodes, backward, active)
        own = [x for x in nodes if x.value >= self.start or _is_in_module(x)]
        forward = [x for x in active if (x.value >= self.start if backward else _is_in_module(x))]
        #: The first of its values, or `None` if the pending work has no model's step.
        self.first = own[0].value if own else None
        collectives = [
            x for x in nodes if x.op.target == COLLECTIVE and x.value >= (self.first or 0)
        ]
        #: Its activations, gradients, collectives and updates.
        self.values = _values_of([culprit, *forward, *backward, *collectives])
        self.values.update(x for _, writes in _updates(tape, _values_of(own)) for x in writes)


def unfinished_updates(tape: Tape) -> list[tuple[Storage, set[int]]]:
    """What modules have written in a forward pass that still waits for its backward pass."""
    ends = [x.values.stop for x in tape.transactions]
    nodes = [*tape.nodes(max(ends, default=0))]
    last = max((node.value for node in nodes if node.phase is BACKWARD), default=-1)
    places = source.places_with_grad()
    own = [x for x in nodes if x.value > last and _is_in_module(x) and id(x.source) in places]
    return [*_updates(tape, _values_of([x for x in own if x.op.target != primitives.INPUT]))]


def _end_of_earlier_steps(tape: Tape, culprit: int, is_at_barrier: bool) -> int:
    """One barrier may end the steps of several optimizers, as a GAN's does, but not two of one."""
    last = {id(x.before.owner): x for x in tape.transactions}
    ends = (
        x.values.stop
        for x in tape.transactions
        if x.values.stop <= culprit and x.before.ends_step
        if not is_at_barrier or last[id(x.before.owner)] is not x
    )
    return max(ends, default=0)


def _activations(function: Function, nodes: Sequence[Node]) -> list[Node]:
    """The nodes that autograd follows: those that depend on a parameter, with gradients on."""
    weights = {value for x in autograd.parameters() if x.epoch for value in x.past_values()}
    for node in function.nodes:
        if node.op.target in _COPIES and node.operands[0] in weights:
            weights.add(node.value)
    places, reached, found = source.places_with_grad(), set(weights), []
    for node in nodes:
        is_followed = id(node.source) in places and not reached.isdisjoint(node.operands)
        if is_followed and weights.isdisjoint(node.results):
            reached.update(node.results)
            found.append(node)
    return found


def _start(
    tape: Tape,
    floor: int,
    culprit: Node,
    nodes: Sequence[Node],
    backward: Sequence[Node],
    active: Sequence[Node],
) -> int:
    """The first activation that the backward pass reads, or else the first optimizer's step."""
    if not backward:
        steps = [x.values for x in tape.transactions if x.values.stop > floor]
        return steps[0].start if any(culprit.value in x for x in steps) else len(tape.entries)
    saved = {value for node in backward for value in node.operands}
    for node in reversed(nodes):
        if node.op.target == primitives.VIEW and node.value in saved:
            saved.update(node.operands)
    first = next((node for node in active if not saved.isdisjoint(node.results)), backward[0])
    return min(first.value, backward[0].value)


def _updates(tape: Tape, own: set[int]) -> Iterator[tuple[Storage, set[int]]]:
    """Each storage that has values from before these, and the ones of these that it was given."""
    for storage in tape.pending_storages():
        values = [*storage.past_values()]
        is_older = storage.buffer is not None or values[-1] not in own
        if is_older and (writes := own.intersection(values)):
            yield storage, writes


def _is_in_module(node: Node) -> bool:
    return node.source is not None and node.source[4] is not None


def _values_of(nodes: Sequence[Node]) -> set[int]:
    return {value for node in nodes for value in (node.value, *node.results)}
