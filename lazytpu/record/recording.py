"""Appends a call to the tape and makes its result tensors."""

from collections.abc import Sequence
from typing import Any

from lazytpu.ir import Op, OperandRef, ResultRef
from lazytpu.ir.op import PyNumber
from lazytpu.record import arguments, rng, shortcuts
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs
from lazytpu.record.fallback import run_on_cpu
from lazytpu.record.signatures.building import select
from lazytpu.record.tensor import wrap
from lazytpu.tape.storage import Ref
from lazytpu.tape.tape import state


def record(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
    # Not `tuple(map(...))`: the garbage collector would count each as an object that lives on.
    types: Args = (*map(type, args),)
    if kwargs:
        types = (*types, *kwargs, *map(type, kwargs.values()))
    run = entry.shortcuts.get(types)
    if run is None:
        run = entry.shortcuts[types] = shortcuts.write(entry, args, kwargs, _record_any)
    return run(entry, args, kwargs)


def _record_any(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
    op, refs, numbers = select(entry, args, kwargs)
    if not isinstance(op, Op):
        return run_on_cpu(entry, args, kwargs, op.reason)
    return returned(op, append(op, refs, numbers, args, kwargs), args, kwargs)


def append(op: Op, refs: Sequence[Ref], numbers: list[PyNumber], args: Args, kwargs: Kwargs) -> int:
    """Records the node, applies its writes, and gives its first value."""
    tape = state.tape
    for validate in op.validators:
        validate(numbers)
    operands = tape.read_all(refs)
    if op.random:
        numbers = [*numbers, *((0, 0) if tape.tracing else rng.next_key(args, kwargs))]
    value = tape.append(op, operands, numbers)
    if op.writes:
        first = value + len(op.results) - len(op.writes)
        tape.write_all([refs[index] for index in op.writes], first)
    return value


def returned(op: Op, value: int, args: Args, kwargs: Kwargs) -> Any:
    """What the caller of a recorded node gets back."""
    if type(op.returns) is tuple:
        return tuple(_filled(op.returns, op, value, args, kwargs))
    return _filled([op.returns], op, value, args, kwargs)[0]


def _filled(template: Sequence[Any], op: Op, value: int, args: Args, kwargs: Kwargs) -> list[Any]:
    new_storage, results, items = state.tape.new_storage, op.results, []
    for item in template:
        kind = type(item)
        if kind is ResultRef:
            layout = results[item.index]
            item = wrap((new_storage(layout, value + item.index), layout, 0))
        elif kind is tuple or kind is list:
            item = kind(_filled(item, op, value, args, kwargs))
        elif kind is OperandRef:
            item = arguments.tensors_in(args, *kwargs.values())[item.index]
        items.append(item)
    return items
