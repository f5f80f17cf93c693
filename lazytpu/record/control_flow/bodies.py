"""Traces the body of a loop or a branch, with its backward pass, and records the op that holds it.

A body is traced at each call, so that it cannot go stale. Equal traces find the same op.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from lazytpu.errors import LazyTPUError
from lazytpu.ir import (
    Layout,
    Node,
    NumberRef,
    Op,
    OperandRef,
    ResultRef,
    dtypes,
    primitives,
    source,
)
from lazytpu.ir.bodies import Body
from lazytpu.ir.op import PyNumber, passed_number
from lazytpu.lru import LRU
from lazytpu.record import arguments, recording, rng
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor, whole
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import Tape, UntraceableError, state

_known: LRU[Any] = LRU(capacity=1024)
_NO_VALUE = "it was made inside the body of a loop or a branch"


def interned(key: Hashable, make: Callable[[], Any]) -> Any:
    if (found := _known.get(key)) is None:
        _known.put(key, found := make())
    return found


class Scratch(Tape):
    """The tape of one body. It starts with the inputs, which have no values."""

    __slots__ = ()

    def placeholder(self, like: torch.Tensor, learns: bool = False) -> LazyTPUTensor:
        layout = Layout.of(like).packed()
        made = whole(self.new_storage(layout, self.append(primitives.input_op(layout), ())))
        return made.requires_grad_() if learns else made  # type: ignore[return-value]

    def value_of(self, x: torch.Tensor) -> int:
        return self.read(arguments.on_device(x)._ref)

    def append(self, op: Op, operands: Sequence[int], numbers: Sequence[PyNumber] = ()) -> int:
        if op.random and not any(numbers[-2:]):
            # A checkpoint sets the stream back, and so repeats the label.
            numbers = [*numbers[:-2], *rng.next_key((), {})]
        elif op.target == primitives.CONSTANT:
            op = interned((op.results[0], dtypes.tensor_bytes(op.args[0])), lambda: op)
        return super().append(op, operands, numbers)

    def rebind(self, storage: Storage, layout: Layout, value: int) -> None:
        if storage.epoch is not self.epoch:
            raise UntraceableError("it writes to a tensor that is not one of its arguments")
        super().rebind(storage, layout, value)

    def gradients(
        self, outputs: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor]
    ) -> tuple[list[int], list[int | None]]:
        """Traces the backward pass. It gives an input for each output, and each leaf's gradient."""
        seeds = [self.placeholder(output) for output in outputs]
        inputs = [self.value_of(seed) for seed in seeds]
        pairs = [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad]
        if pairs:  # not `autograd.grad`, which a reentrant checkpoint refuses
            with torch.autocast(DEVICE_TYPE, enabled=False):
                torch.autograd.backward([x for x, _ in pairs], [seed for _, seed in pairs])
        return inputs, [None if x.grad is None else self.value_of(x.grad) for x in leaves]

    def passed_numbers(self) -> list[PyNumber]:
        return [x for value, row in self.numbers.items() for x in row[: self._count(value)]]

    def structure(self) -> Hashable:
        """All but the numbers that are passed in."""
        labels = (row[self._count(value) :] for value, row in self.numbers.items())
        return tuple(self.entries), tuple(filter(None, labels))

    def body_nodes(self, first_slot: int = 0) -> list[Node]:
        nodes, slot = [], first_slot
        for node in self.nodes():
            count = self._count(node.value) if node.numbers else 0
            passed = [passed_number(x, i) for i, x in enumerate(node.numbers[:count], slot)]
            nodes.append(dataclasses.replace(node, numbers=[*passed, *node.numbers[count:]]))
            slot += count
        return nodes

    def _count(self, value: int) -> int:
        entry: Any = self.entries[value]
        return len(self.numbers[value]) - 2 * entry[0].random


@contextlib.contextmanager
def scratch(with_gradients: bool = False) -> Iterator[Scratch]:
    """Call it with the lock held."""
    outer, place, stream = state.tape, state.source, vars(rng.stream).copy()
    host_stream = torch.default_generator.get_state()
    tape = Scratch(tracing=True)
    tape.review_at = sys.maxsize
    try:
        state.tape = tape
        rng.stream.manual_seed(0)
        with torch.set_grad_enabled(with_gradients), _own_saved_tensors():
            yield tape
    finally:
        state.tape, state.source = outer, place
        vars(rng.stream).update(stream)
        gone = LazyTPUError(_NO_VALUE)
        for storage in tape.live_storages():
            storage.buffer, storage.epoch, storage.history = gone, None, None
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
    runs: Sequence[Body] = (),
    draws: bool = True,
) -> Op:
    """An op whose rule gets a list of operands, a list of numbers, and then `static`.

    `runs` has its bodies. One that repeats the bits of another op `draws` none.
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
