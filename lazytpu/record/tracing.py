"""The tracer: records a Python function on a scratch tape, as the body of one op."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch

from lazytpu.errors import LazyTPUError
from lazytpu.ir import Function, Layout, Op, OperandRef, ResultRef, dtypes, primitives
from lazytpu.ir.op import PyNumber, substitute
from lazytpu.lru import LRU
from lazytpu.record import arguments, rng
from lazytpu.record.tensor import LazyTPUTensor, whole
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import Tape, UntraceableError, state

_known: LRU[Any] = LRU(capacity=1024)
_NO_VALUE = "it was made inside the body of a loop or a branch"


def interned(key: Hashable, make: Callable[[], Any]) -> Any:
    """Ops compare by identity, so equal traces must find the same one."""
    if (found := _known.get(key)) is None:
        _known.put(key, found := make())
    return found


class Scratch(Tape):
    """The tape of one body. Its inputs have no values, and it never runs."""

    __slots__ = ("_labels", "placeholders")

    def __init__(self, labels: bool) -> None:
        super().__init__(tracing=True)
        self.review_at, self._labels = sys.maxsize, labels
        self.placeholders: list[int] = []

    def placeholder(self, layout: Layout) -> LazyTPUTensor:
        layout = layout.packed()
        self.placeholders.append(self.append(primitives.input_op(layout), ()))
        return whole(self.new_storage(layout, self.placeholders[-1]))

    def value_of(self, x: torch.Tensor) -> int:
        return self.read(arguments.on_device(x)._ref)

    def body(self, outputs: Iterable[int]) -> Function:
        """It takes all the placeholders, and has all the checks."""
        return Function.of(self.nodes(), outputs, self.checks, self.placeholders)

    def append(self, op: Op, operands: Sequence[int], numbers: Sequence[PyNumber] = ()) -> int:
        if self._labels and op.random and not any(numbers[-2:]):
            # A checkpoint sets the stream back, and so repeats the label.
            numbers = [*numbers[:-2], *rng.next_key((), {})]
        elif op.target == primitives.CONSTANT:
            op = interned((op.results[0], dtypes.tensor_bytes(op.args[0])), lambda: op)
        return super().append(op, operands, numbers)

    def rebind(self, storage: Storage, layout: Layout, value: int) -> None:
        if storage.epoch is not self.epoch:
            raise UntraceableError("it writes to a tensor that is not one of its arguments")
        super().rebind(storage, layout, value)


@contextlib.contextmanager
def scratch(labels: bool = False) -> Iterator[Scratch]:
    """The block's ops go to a new tape. Call it with the lock held.

    It raises `UntraceableError` if the block reads a value or falls back to the CPU. With `labels`,
    each random op takes a key from the device's stream, by which it is known within the body.
    """
    outer, source, tape = state.tape, state.source, Scratch(labels)
    try:
        state.tape = tape
        yield tape
    finally:
        state.tape, state.source = outer, source
        gone = LazyTPUError(_NO_VALUE)
        for storage in tape.live_storages():
            storage.buffer, storage.epoch, storage.history = gone, None, None


def trace(name: str, fn: Callable[[list[LazyTPUTensor]], Any], operands: Sequence[Layout]) -> Op:
    """An op whose body does what `fn` does to a placeholder for each operand, writes included."""
    with scratch() as tape:
        placeholders = list(map(tape.placeholder, operands))
        refs = [placeholder._ref for placeholder in placeholders]
        returned = fn(placeholders)

        writes = tuple(index for index, ref in enumerate(refs) if ref[0].history)
        written = {id(placeholders[index]): OperandRef(index) for index in writes}
        outputs: list[int] = []
        results: list[Layout] = []

        def abstract(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if id(leaf) in written:
                return written[id(leaf)]
            ref = arguments.on_device(leaf)._ref
            outputs.append(tape.read(ref))
            results.append(ref[1].packed())
            return ResultRef(len(results) - 1)

        returns = substitute(returned, abstract)
        outputs += [tape.read(refs[index]) for index in writes]
        results += [refs[index][1] for index in writes]
    types, args = tuple(x.type for x in operands), tuple(map(OperandRef, range(len(operands))))
    return Op(name, name, types, tuple(results), args, {}, returns, writes, tape.body(outputs))
