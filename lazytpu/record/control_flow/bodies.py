"""Traces the user's code for a loop or a branch, and records the op that holds its bodies.

A body is traced at each call, so that it cannot go stale. Equal traces find the same op.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lazytpu.ir import Function, Layout, NumberRef, Op, OperandRef, ResultRef, source
from lazytpu.ir.op import PyNumber
from lazytpu.record import arguments, recording, rng, tracing
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.tape.tape import UntraceableError, state


@contextlib.contextmanager
def isolated(with_gradients: bool = False) -> Iterator[tracing.Scratch]:
    """A scratch tape for code that must leave the random streams and outer hooks as they were."""
    stream, host_stream = vars(rng.stream).copy(), torch.default_generator.get_state()
    try:
        with (
            tracing.scratch(labels=True) as tape,
            torch.set_grad_enabled(with_gradients),
            _own_saved_tensors(),
        ):
            rng.stream.manual_seed(0)
            yield tape
    finally:
        vars(rng.stream).update(stream)
        if has_drawn := not torch.default_generator.get_state().equal(host_stream):
            torch.default_generator.set_state(host_stream)
    if has_drawn:
        raise UntraceableError("it draws random numbers on the CPU")


@contextlib.contextmanager
def unwritten(operands: Sequence[LazyTPUTensor]) -> Iterator[None]:
    """The block must not write to them, in place or by assigning to `.data`."""
    refs = [x._ref for x in operands]
    yield
    if any(x._ref != ref or ref[0].history for x, ref in zip(operands, refs, strict=True)):
        raise UntraceableError("it writes to an operand")


def _own_saved_tensors() -> contextlib.AbstractContextManager[Any]:
    """The hooks of a checkpoint around the call must not get what the body saves."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)


def holder(
    name: str,
    operands: Sequence[Layout],
    numbers: Sequence[PyNumber],
    results: Sequence[Layout],
    *static: Any,
    runs: Sequence[Function] = (),
    draws: bool = True,
) -> Op:
    """An op whose rule gets a list of operands, a list of numbers, and then `static`.

    `runs` has its bodies. Pass `draws=False` if it reuses the random keys of another op.
    """
    refs = [OperandRef(i) for i in range(len(operands))], [*map(NumberRef, range(len(numbers)))]
    return Op(
        name,
        name,
        tuple(x.type for x in operands),
        tuple(results),
        (*refs, *static),
        returns=[ResultRef(i) for i in range(len(results))],
        random=draws and any(body.draws for body in runs),
        can_fail=any(body.can_fail for body in runs),
    )


def record(op: Op, operands: Sequence[torch.Tensor], numbers: Sequence[PyNumber]) -> list[Any]:
    with state.lock:
        state.source = source.here()
        refs = [arguments.on_device(x)._ref for x in operands]
        return recording.returned(op, recording.append(op, refs, list(numbers), (), {}), (), {})
