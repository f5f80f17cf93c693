"""Traces one turn of a loop, forward and backward, and cuts the trace into the loop's bodies."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lazytpu.ir import Function, Layout, dtypes
from lazytpu.ir.bodies import Counts, Loop
from lazytpu.ir.op import PyNumber
from lazytpu.record.control_flow import bodies
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.tape.tape import UntraceableError

SEED = Layout.contiguous((2,), torch.int32)


class Turn(NamedTuple):
    """Forward and backward in one function. Turns that compare equal are one loop."""

    function: Function
    """It takes the inputs of `counts` and then the gradients of what is carried on. It gives what
    is carried on, and then the gradients of the `learners`."""
    counts: Counts
    learners: tuple[int, ...]
    """The inputs that get a gradient. All that are carried on and can have one are among them."""
    forward_checks: int

    def loop(self) -> tuple[Loop, tuple[int, ...]]:
        """The loop, and the carried values that its backward takes. It recomputes the others."""
        whole, counts, checks = self.function, self.counts, self.forward_checks
        carried, given = counts.carried, sum(counts)
        forward = whole.slice(whole.outputs[:carried], whole.effects[:checks], whole.inputs[:given])
        others = whole.inputs[carried:]
        backward = whole.slice(whole.outputs[carried:], whole.effects[checks:], others)
        seeds = len(whole.inputs) - given
        gradients = Counts(seeds, len(self.learners) - seeds)
        return Loop(forward, counts, backward, gradients), backward.inputs[len(others) :]


def trace_turn(
    fn: Callable[[list[Any]], Sequence[torch.Tensor]],
    like: Sequence[torch.Tensor],
    counts: Counts,
    first_slot: int,
) -> tuple[Turn, list[PyNumber]]:
    """The turn and its numbers. `fn` maps a placeholder for each of `like` to carried values."""
    has_backward = torch.is_grad_enabled() and any(x.requires_grad for x in like)
    can_learn = [dtypes.is_inexact(x.dtype) for x in like[: counts.carried]]
    learns = [*can_learn, *(x.requires_grad for x in like[counts.carried :])]
    with bodies.isolated(has_backward) as tape:
        inputs = [
            tape.placeholder(layout).requires_grad_(has_backward and learner)
            for layout, learner in zip(layouts(like), learns, strict=True)
        ]
        # Clones, since a leaf cannot be written.
        operands: list[Any] = [x.clone() for x in inputs[: counts.carried]]
        with bodies.unwritten(operands := operands + inputs[counts.carried :]):
            carried = fn(operands)
        taken, given = ([Layout.of(x).type for x in xs] for xs in (like[: counts.carried], carried))
        if taken != given:
            raise UntraceableError("it returns other types than it takes")
        outputs, checks, grads = [*map(tape.value_of, carried)], len(tape.checks), {}
        if has_backward:
            ends = [x for x, can in zip(carried, can_learn, strict=True) if can]
            _backward(ends, [*map(tape.placeholder, layouts(ends))])
            grads = {i: tape.value_of(x.grad) for i, x in enumerate(inputs) if x.grad is not None}
            for i, can in enumerate(can_learn):
                if can and i not in grads:
                    grads[i] = tape.value_of(torch.zeros_like(inputs[i]))
    learners = tuple(sorted(grads))
    function = tape.body([*outputs, *map(grads.__getitem__, learners)])
    function, numbers = function.with_numbers_passed(first_slot)
    return Turn(function, counts, learners, checks), numbers


def _backward(outputs: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor]) -> None:
    """Uses `backward`, because a reentrant checkpoint refuses `autograd.grad`."""
    if pairs := [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad]:
        with torch.autocast(DEVICE_TYPE, enabled=False):
            torch.autograd.backward([x for x, _ in pairs], [seed for _, seed in pairs])


def layouts(tensors: Sequence[torch.Tensor]) -> list[Layout]:
    return [Layout.of(x).packed() for x in tensors]


def or_zeros(grads: Sequence[Any], types: Sequence[Layout], device: Any) -> list[torch.Tensor]:
    """A gradient for each carried value that can have one."""
    return [
        torch.zeros(x.shape, dtype=x.dtype, device=device) if grad is None else grad
        for grad, x in zip(grads, types, strict=False)
        if dtypes.is_inexact(x.dtype)
    ]
