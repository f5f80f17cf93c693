"""Traces one turn of a loop, forward and backward, and cuts the trace into the loop's bodies."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lazytpu.ir import Layout, dtypes
from lazytpu.ir.bodies import Body, Counts, Loop
from lazytpu.record.control_flow import bodies
from lazytpu.record.control_flow.bodies import Scratch
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.tape.tape import UntraceableError

SEED = Layout.contiguous((2,), torch.int32)


@dataclass
class Turn:
    """Its inputs are the tape's first values, in the order of `Counts`."""

    tape: Scratch
    counts: Counts
    outputs: tuple[int, ...]
    forward_end: int
    seeds: tuple[int, ...] = ()
    """The inputs for the gradients of those outputs that can have one."""
    gradients: tuple[tuple[int, int], ...] = ()
    """For each input that gets a gradient, that value. All that can be carried on have one."""

    @functools.cached_property
    def structure(self) -> Hashable:
        ends = self.outputs, self.seeds, self.gradients
        return self.tape.structure(), self.counts, ends

    def loop(self, first_slot: int) -> tuple[Loop, tuple[int, ...]]:
        """And the carried values that the backward body takes. It computes the rest again."""
        nodes, counts = self.tape.body_nodes(first_slot), self.counts
        early, late = (
            [x for x in self.tape.checks if (x >= self.forward_end) == i] for i in (0, 1)
        )
        given = [*range(counts.carried, sum(counts)), *self.seeds]
        grads = [x for _, x in self.gradients]
        backward = Body.cut(nodes, given, grads, late, range(counts.carried))
        forward = Body.cut(nodes, range(sum(counts)), self.outputs, early)
        learners = Counts(len(self.seeds), len(grads) - len(self.seeds))
        return Loop(forward, counts, backward, learners), backward.inputs[len(given) :]


def trace_turn(
    fn: Callable[[list[Any]], Sequence[torch.Tensor]],
    like: Sequence[torch.Tensor],
    counts: Counts,
    learns: Sequence[bool],
) -> Turn:
    """`fn` gets a stand-in for each of `like`, and returns what is carried on."""
    has_backward = torch.is_grad_enabled() and any(learns)
    can_learn = [dtypes.is_inexact(x.dtype) for x in like[: counts.carried]]
    learns = [has_backward and x for x in (*can_learn, *learns[counts.carried :])]
    with bodies.scratch(has_backward) as tape:
        inputs: list[LazyTPUTensor] = list(map(tape.placeholder, like, learns))
        # Clones, since a leaf cannot be written.
        operands: list[Any] = [x.clone() for x in inputs[: counts.carried]]
        with bodies.unwritten(operands := operands + inputs[counts.carried :]):
            carried = fn(operands)
        taken, given = ([Layout.of(x).type for x in xs] for xs in (like[: counts.carried], carried))
        if taken != given:
            raise UntraceableError("it returns other types than it takes")
        outputs = tuple(map(tape.value_of, carried))
        turn = Turn(tape, counts, outputs, len(tape.entries))
        if has_backward:
            ends = [x for x, can in zip(carried, can_learn, strict=True) if can]
            seeds, found = tape.gradients(ends, inputs)
            for i, can in enumerate(can_learn):
                if can and found[i] is None:
                    found[i] = tape.value_of(torch.zeros_like(inputs[i]))
            turn.seeds = tuple(seeds)
            turn.gradients = tuple((i, x) for i, x in enumerate(found) if x is not None)
    return turn


def layouts(tensors: Sequence[torch.Tensor]) -> list[Layout]:
    return [Layout.of(x).packed() for x in tensors]


def or_zeros(grads: Sequence[Any], types: Sequence[Layout], device: Any) -> list[torch.Tensor]:
    """A gradient for each carried value that can have one."""
    return [
        torch.zeros(x.shape, dtype=x.dtype, device=device) if grad is None else grad
        for grad, x in zip(grads, types, strict=False)
        if dtypes.is_inexact(x.dtype)
    ]
