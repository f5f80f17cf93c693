"""Records a function once, on a scratch tape, as the body of a single op."""

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lazytpu.ir import Graph, Layout, OperandRef, ResultRef, primitives
from lazytpu.ir.op import PyNumber, passed_number, substitute
from lazytpu.record.arguments import on_device
from lazytpu.record.tensor import LazyTPUTensor, whole
from lazytpu.tape.tape import Tape, state


@dataclass(frozen=True)
class Trace:
    body: Graph
    returns: Any
    results: tuple[Layout, ...]
    writes: tuple[int, ...]
    specializes: bool = False

    def with_numbers_passed_in(self, own: Sequence[PyNumber]) -> tuple["Trace", list[PyNumber]]:
        """The trace with no number in its body, and its op's numbers: `own`, and then those.

        Like a view's offset, each is built into a program until it is seen to change.
        """
        numbers, nodes = list(own), []
        for node in self.body.nodes:
            passed = [passed_number(x, slot) for slot, x in enumerate(node.numbers, len(numbers))]
            numbers += node.numbers
            nodes.append(replace(node, numbers=passed))
        return replace(self, body=Graph(tuple(nodes), self.body.outputs), specializes=True), numbers

    def structure(self) -> Hashable:
        """All of it but its numbers."""
        nodes = tuple((node.value, node.op, node.operands) for node in self.body.nodes)
        return nodes, self.body.outputs, self.results, self.writes, repr(self.returns)


def trace(fn: Callable[[list[LazyTPUTensor]], Any], operands: Sequence[Layout]) -> Trace:
    """Calls `fn` with a placeholder for each operand. They have the operands' types, and no values.

    Raises `UntraceableError` if it reads a value or falls back to the CPU.
    """
    outer, source = state.tape, state.source
    tape = Tape(tracing=True)
    tape.review_at = sys.maxsize
    try:
        state.tape = tape
        layouts = [layout.packed() for layout in operands]
        storages = [tape.new_storage(x, tape.append(primitives.input_op(x), ())) for x in layouts]
        placeholders = [whole(storage) for storage in storages]
        refs = [placeholder._ref for placeholder in placeholders]
        returned = fn(placeholders)

        writes = tuple(index for index, storage in enumerate(storages) if storage.history)
        written = {id(placeholders[index]): OperandRef(index) for index in writes}
        outputs: list[int] = []
        results: list[Layout] = []

        def abstract(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if id(leaf) in written:
                return written[id(leaf)]
            ref = on_device(leaf)._ref
            outputs.append(tape.read(ref))
            results.append(ref[1].packed())
            return ResultRef(len(results) - 1)

        returns = substitute(returned, abstract)
        outputs += [tape.read(refs[index]) for index in writes]
        results += [layouts[index] for index in writes]
        return Trace(tape.graph(outputs, tape.checks), returns, tuple(results), writes)
    finally:
        state.tape, state.source = outer, source
