"""Appends a call to the tape and makes its result tensors."""

from collections.abc import Sequence
from typing import Any

from lazytpu.frontend import arguments, rng
from lazytpu.frontend.fallback import run_on_cpu
from lazytpu.frontend.plans import Args, Kwargs, Plan
from lazytpu.frontend.signatures import Declined, select
from lazytpu.frontend.storage import Ref
from lazytpu.frontend.tape import state
from lazytpu.frontend.tensor import wrap
from lazytpu.ir import Op, OperandRef, ResultRef
from lazytpu.ir.op import PyNumber, substitute


def record(plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    op, refs, numbers = select(plan, args, kwargs)
    if isinstance(op, Declined):
        return run_on_cpu(plan, args, kwargs, op.reason)
    value = append(op, refs, numbers, args, kwargs)
    if type(op.returns) is ResultRef:
        layout = op.results[0]
        return wrap((state.tape.new_storage(layout, value), layout, 0))
    return returned(op, value, args, kwargs)


def append(op: Op, refs: Sequence[Ref], numbers: list[PyNumber], args: Args, kwargs: Kwargs) -> int:
    """Records the node, applies its writes, and gives its first value."""
    tape = state.tape
    for validate in op.validators:
        validate(numbers)
    read = tape.read
    operands = [read(ref) for ref in refs]
    if op.random:
        numbers = [*numbers, *((0, 0) if tape.tracing else rng.next_key(args, kwargs))]
    value = tape.append(op, operands, numbers)
    if op.writes:
        write = tape.write
        for new, index in enumerate(op.writes, value + len(op.results) - len(op.writes)):
            write(refs[index], new)
    return value


def returned(op: Op, value: int, args: Args, kwargs: Kwargs) -> Any:
    """What the caller of a recorded node gets back."""
    new_storage, results = state.tape.new_storage, op.results

    def fill(leaf: Any) -> Any:
        if type(leaf) is ResultRef:
            layout = results[leaf.index]
            return wrap((new_storage(layout, value + leaf.index), layout, 0))
        if type(leaf) is OperandRef:
            return arguments.tensors_in(args, *kwargs.values())[leaf.index]
        return leaf

    return substitute(op.returns, fill)
