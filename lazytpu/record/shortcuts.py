"""Straight-line code for the usual call: an op with a rule, given tensors and plain values.

Looping over the arguments and testing their types is most of what recording an op costs. So a
function is written once for each overload and each row of argument types. For `x + 0.5` it is:

    def shortcut(entry, args, kwargs):
        (a0, a1, ) = args
        s0, l0, _ = a0._ref
        key = (shortcut, default_dtype(), l0, )
        op = entry.cache.get(key) or signature(entry, key, args, kwargs)
        if op is UNUSUAL:
            return general(entry, args, kwargs)
        tape = state.tape
        epoch = tape.epoch
        operands = (s0.value if s0.epoch is epoch and l0 is s0.layout else tape.read(a0._ref), )
        return results(tape, op, tape.append(op, operands, (a1, )))

Its text comes from PyTorch's schemas alone. It must record just what `general` would.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch

from lazytpu.ir import Op, ResultRef
from lazytpu.record.arguments import STATIC
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs, Runner
from lazytpu.record.signatures.building import select
from lazytpu.record.signatures.ranges import range_of
from lazytpu.record.tensor import PLAIN_CLASSES, wrap
from lazytpu.tape import precision
from lazytpu.tape.tape import Tape, state

_UNUSUAL = object()
_STATIC_LISTS = {"List[int]", "List[bool]", "Optional[List[int]]"}
_TEMPLATE = """
def shortcut(entry, args, kwargs):
    ({positional}) = args
    {unpacking}
    key = (shortcut, default_dtype(), {key})
    op = entry.cache.get(key) or signature(entry, key, args, kwargs)
    if op is UNUSUAL:
        return general(entry, args, kwargs)
    tape = state.tape
    epoch = tape.epoch
    operands = ({operands})
    return results(tape, op, tape.append(op, operands, ({numbers})))
"""


def write(entry: DispatchEntry, args: Args, kwargs: Kwargs, general: Runner) -> Runner:
    """The runner for calls with these types of arguments. It is `general`, if they are unusual."""
    if entry.rule is None:
        return general
    declared = {argument.name: str(argument.type) for argument in entry.schema.arguments}
    named = [*zip(declared, args, strict=False), *kwargs.items()]
    unpacking, key, operands, numbers, checked = [], [], [], [], []
    for i, (name, value) in enumerate(named):
        kind, numeric = type(value), entry.numeric_by_name[name]
        if i >= len(args):
            unpacking.append(f"a{i} = kwargs[{name!r}]")
        if kind in PLAIN_CLASSES:
            unpacking.append(f"s{i}, l{i}, _ = a{i}._ref")
            key.append(f"l{i}")
            is_whole = f"s{i}.epoch is epoch and l{i} is s{i}.layout"
            operands.append(f"s{i}.value if {is_whole} else tape.read(a{i}._ref)")
        elif kind is float or (kind is int and numeric):
            numbers.append(f"a{i}")
            if declared[name] != "Tensor":  # a number in place of a tensor is never refused
                checked.append(f"a{i}")
        elif kind in STATIC or kind is int or kind is bool:
            key.append(f"a{i}")
        elif kind is list and not numeric and declared[name] in _STATIC_LISTS:
            key.append(f"tuple(a{i})")
        else:
            return general
    key += [f"range_of({number})" for number in checked]
    key += [f"{a} < {b}, {a} == {b}" for a, b in pairwise(checked)]
    if entry.rule.precision:
        key.append(f"precision({entry.rule.precision!r})")
    text = _TEMPLATE.format(
        positional=_items(f"a{i}" for i in range(len(args))),
        unpacking="; ".join(unpacking),
        key=_items(key),
        operands=_items(operands),
        numbers=_items(numbers),
    )
    scope: dict[str, Any] = {
        "UNUSUAL": _UNUSUAL,
        "default_dtype": torch.get_default_dtype,
        "general": general,
        "precision": precision.current,
        "range_of": range_of,
        "results": _results,
        "signature": _signature,
        "state": state,
    }
    # Under this file's name, so that the search for the user's line passes over it.
    exec(compile(text, __file__, "exec"), scope)
    return scope["shortcut"]


def _items(expressions: Iterable[str]) -> str:
    return "".join(f"{expression}, " for expression in expressions)


def _signature(entry: DispatchEntry, key: Args, args: Args, kwargs: Kwargs) -> object:
    return entry.find(key) or entry.remember(key, _usual_signature(entry, args, kwargs))


def _usual_signature(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> object:
    op = select(entry, args, kwargs)[0]
    if not isinstance(op, Op) or op.body or op.writes or op.random or op.validators:
        return _UNUSUAL
    returned = op.returns if type(op.returns) is tuple else (op.returns,)
    is_flat = all(item is None or type(item) is ResultRef for item in returned)
    return op if is_flat and op.returns is not None else _UNUSUAL


def _results(tape: Tape, op: Op, value: int) -> Any:
    returns, layouts = op.returns, op.results
    if type(returns) is ResultRef:
        layout = layouts[0]
        return wrap((tape.new_storage(layout, value), layout, 0))
    tensors = []
    for item in returns:
        if item is not None:
            layout = layouts[item.index]
            item = wrap((tape.new_storage(layout, value + item.index), layout, 0))
        tensors.append(item)
    return tuple(tensors)
