"""Lowers a function node by node: calls each op's rule or splices in its body."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazytpu.hlo.value import Value
from lazytpu.ir import Function, Literal, Node, NumberRef, Op, OperandRef, ResultRef
from lazytpu.ir.numbers import GuardSet, Number, StepNumbers, apply
from lazytpu.ir.op import PassedNumber, PyNumber, substitute
from lazytpu.ir.random_keys import later_word
from lazytpu.lowering.context import Context
from lazytpu.lowering.registry import rules


def lower_function(
    function: Function, values: dict[int, Value], lower: Callable[[Node, list[Value]], list[Value]]
) -> list[Value]:
    """Gives the outputs. `values` has the inputs that are known, and gains all other values.

    `lower` gives a node's results. It decides where numbers and random keys come from.
    """
    for node in function.nodes:
        if node.value not in values:
            results = lower(node, [values[x] for x in node.operands])
            values.update(zip(node.results, results, strict=True))
    return [values[x] for x in function.outputs]


def numbers_in_body(node: Node, passed: Sequence[Number], specializes: bool) -> list[Number]:
    """Those of a body's node, where the op that holds the body has `passed`."""

    def number(held: PyNumber) -> Number:
        if not isinstance(held, PassedNumber):
            return Number.of(held)
        return passed[held.slot].specialize() if specializes else passed[held.slot]

    return list(map(number, node.numbers))


def lower_op(b: Context, op: Op, operands: list[Value], numbers: Sequence[Number]) -> list[Value]:
    if op.body is not None:
        return _splice(b, op, operands, numbers)
    results, written = _call_rule(b, op, operands, numbers)
    return [*results, *(written[index] for index in op.writes)]


def lower_on_trial(op: Op, numbers: Sequence[PyNumber], any_size: bool = False) -> None:
    """Lowers a new signature once, to fill in what only its rule knows.

    It raises `Unsupported` if the rule declines, and whatever else the rule raises.
    """
    b, guards = Context(any_size=any_size), GuardSet({0: numbers})
    operands = [b.fresh(type_) for type_ in op.operands]
    slots = [guards.slot(0, index) for index in range(len(numbers))]
    if op.body is None:
        op.writes = tuple(_call_rule(b, op, operands, slots)[1])
    else:
        _splice(b, op, operands, slots)
    op.random, op.can_fail = b.draws > 0, bool(b.checks)
    op.validators = tuple(functools.partial(_validate, check) for check in b.validators)


def _validate(check: Callable[[StepNumbers], None], numbers: Sequence[PyNumber]) -> None:
    check({0: numbers})


def _call_rule(
    b: Context, op: Op, operands: list[Value], numbers: Sequence[Number]
) -> tuple[list[Value], dict[int, Value]]:
    """The rule's results, and the new values of the operands that it wrote."""
    # One value may be passed twice; a write must still say which argument it meant.
    operands = [_twin(operand) for operand in operands]

    def fill(arg: Any) -> Any:
        if isinstance(arg, OperandRef):
            return operands[arg.index]
        if isinstance(arg, NumberRef):
            return numbers[arg.index]
        return Number.of(arg.value) if isinstance(arg, Literal) else arg

    rule = rules()[op.target]
    keywords = {key: substitute(op.kwargs[key], fill) for key in rule.keywords & op.kwargs.keys()}
    b.op, b.written = op, []
    args, returned = substitute(op.args, fill), NotImplemented
    if b.target.platform in rule.by_platform:
        returned = rule.by_platform[b.target.platform](b, *args, **keywords)
    if returned is NotImplemented:
        returned = rule.lower(b, *args, **keywords)
    results: list[Value] = []
    _collect(op, op.returns, returned, results)
    positions = {id(operand): index for index, operand in enumerate(operands)}
    return results, {positions[id(operand)]: value for operand, value in b.written}


def _twin(value: Value) -> Value:
    twin = Value(value.builder, value.id, value.type)
    twin.made_by = value.made_by
    return twin


def _collect(op: Op, expected: Any, returned: Any, results: list[Value]) -> None:
    if isinstance(expected, list | tuple):
        for pair in zip(expected, returned, strict=True):
            _collect(op, *pair, results)
    elif isinstance(expected, ResultRef):
        type_ = op.results[expected.index].type
        if not isinstance(returned, Value) or returned.shape != type_.shape:
            raise TypeError(f"the rule for {op.name} gave {returned!r} in place of {type_}")
        results.append(returned.to(type_.dtype))


def _later(key: Any, draws: Any) -> Any:
    """The random key that comes `draws` after this one. Inside a loop, its words are values."""
    if not draws:
        return key
    if isinstance(key[0], Number):
        return tuple(apply(later_word, *key, draws, which) for which in range(2))
    high, low = (word.to(torch.uint64) for word in key)
    return tuple(later_word(high, low, draws, which).to(torch.uint32) for which in range(2))


def _splice(b: Context, op: Op, operands: list[Value], passed: Sequence[Number]) -> list[Value]:
    key: Any = b.random_key
    outer, is_region = b.location, op.name.startswith("compiled.")

    def lower(node: Node, operands: list[Value]) -> list[Value]:
        if is_region:  # a profile names its ops
            b.location = f"{outer}/{node.value}"
        if node.op.random and (label := node.numbers[-1]):
            b.random_key, b.draws = _later(key, label - 1), 0
        return lower_op(b, node.op, operands, numbers_in_body(node, passed, op.specializes))

    assert op.body is not None
    return lower_function(op.body, dict(zip(op.body.inputs, operands, strict=True)), lower)
