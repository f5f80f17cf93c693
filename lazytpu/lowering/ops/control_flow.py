"""`torch.cond`, `torch.while_loop` and `scan_layers`."""

import functools
from collections.abc import Callable, Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import bodies
from lazytpu.ir.bodies import Body, Loop
from lazytpu.ir.numbers import Number
from lazytpu.lowering.bodies import Runner, parts, row, with_row
from lazytpu.lowering.context import Context
from lazytpu.lowering.registry import rule

Values = list[Value]
Numbers = Sequence[Number]
Groups = Sequence[Sequence[Value]]

#: How many states of a `while_loop` its backward keeps. It computes those between them again.
_SNAPSHOTS = 32


def _loop(
    first: Value, stop: Operand, body: Callable[..., Groups], state: Groups
) -> Sequence[Values]:
    """Counts from `first` up to `stop`. The state is several lists."""
    counts = [len(group) for group in state[:-1]]

    def turn(i: Value, *flat: Value) -> Values:
        return [i + 1, *(x for group in body(i, *parts(flat, *counts)) for x in group)]

    flat = [first, *(x for group in state for x in group)]
    return parts(hlo.while_loop(lambda i, *_: i < stop, turn, flat)[1:], *counts)


def _truth(x: Value) -> Value:
    return hlo.reshape(x, ()).to(torch.bool)


def _added(totals: Values, terms: Values) -> Values:
    return [total + term for total, term in zip(totals, terms, strict=True)]


def _with_rows(stacks: Values, index: Value, rows: Values) -> Values:
    return [with_row(stack, index, x) for stack, x in zip(stacks, rows, strict=True)]


def _zeros(b: Context, start: int, count: int, *lead: int) -> Values:
    """In the types of some of the op's results, or of stacks of them."""
    return [b.full((*lead, *x.shape), 0, x.dtype) for x in b.results[start : start + count]]


@rule(bodies.COND)
def cond(b: Context, operands: Values, numbers: Numbers, if_true: Body, if_false: Body) -> Values:
    runner = Runner(b, numbers)

    def branch(body: Body) -> Values:
        outputs, failure = runner.run(body, operands[1:], 0, runner.no_failure)
        return failure + outputs

    branches = [functools.partial(branch, body) for body in (if_false, if_true)]
    failure, outputs = parts(hlo.case(_truth(operands[0]).to(torch.int32), branches), 2)
    runner.finish(failure)
    return outputs


@rule(bodies.WHILE)
def while_loop(b: Context, operands: Values, numbers: Numbers, test: Body, loop: Loop) -> Values:
    """What is carried, the number of turns and the seed."""
    runner, (carried, shared) = Runner(b, numbers), parts(operands, loop.inputs.carried)

    def tested(turns: Value, carried: Values, failure: Values) -> Values:
        (goes_on,), failure = runner.run(test, carried + shared, -turns - 1, failure)
        return [_truth(goes_on) & (failure[0] == 0), turns, *failure, *carried]

    def turn(_: Value, turns: Value, *rest: Value) -> Values:
        failure, carried = parts(rest, 2)
        carried, failure = runner.run(loop.forward, carried + shared, turns, failure)
        return tested(turns + 1, carried, failure)

    start = tested(b.constant(0, torch.int32), carried, runner.no_failure)
    _, turns, *rest = hlo.while_loop(lambda goes_on, *_: goes_on, turn, start)
    runner.finish(rest[:2])
    return [*rest[2:], turns, runner.seed]


@rule(bodies.WHILE_BACKWARD)
def while_loop_backward(
    b: Context, operands: Values, numbers: Numbers, loop: Loop, saved: tuple[int, ...]
) -> Values:
    """`saved` says which of the carried values the backward body takes."""
    first, shared, (turns, seed), grads = parts(operands, *loop.inputs[:2], 2)
    runner, zero = Runner(b, numbers, seed), b.constant(0, torch.int32)
    stride = hlo.maximum((turns + (_SNAPSHOTS - 1)) / _SNAPSHOTS, 1)

    def advanced(carried: Values, start: Value, stop: Value) -> Values:
        def turn(i: Value, carried: Values) -> Groups:
            return [runner.run(loop.forward, carried + shared, i, runner.no_failure)[0]]

        return _loop(start, stop, turn, [carried])[0]

    def snapshot(i: Value, carried: Values, stacks: Values) -> Groups:
        later = advanced(carried, i * stride, hlo.minimum((i + 1) * stride, turns))
        return later, _with_rows(stacks, i, carried)

    empty = [b.full((_SNAPSHOTS, *x.shape), 0, x.dtype) for x in first]
    _, stacks = _loop(zero, (turns + stride - 1) / stride, snapshot, [first, empty])

    def turn_back(count: Value, grads: Values, totals: Values, failure: Values) -> Groups:
        i = turns - 1 - count
        carried = advanced([row(x, i / stride) for x in stacks], i / stride * stride, i)
        inputs = shared + grads + [carried[position] for position in saved]
        outputs, failure = runner.run(loop.backward, inputs, i, failure)
        grads, terms = parts(outputs, len(grads))
        return grads, _added(totals, terms), failure

    totals = _zeros(b, len(grads), loop.gradients.shared)
    grads, totals, failure = _loop(zero, turns, turn_back, [grads, totals, runner.no_failure])
    runner.finish(failure)
    return grads + totals


def _picker(own: Values, layers: int) -> Callable[[Value], Values]:
    """Gives one layer's tensors. Stacking them would take the memory of all weights again."""
    groups = parts(own, *[len(own) // layers] * (layers - 1))
    branches = [group.copy for group in groups]
    return lambda i: hlo.case(i, branches) if own else []


def _unstacked(stacks: Values, layers: int) -> Values:
    """XLA would compile a kernel for each index that it can see."""
    if not stacks:
        return []
    b = stacks[0].builder
    indices = hlo.fence([b.constant(layer, torch.int32) for layer in range(layers)])
    return [row(stack, index) for index in indices for stack in stacks]


@rule(bodies.SCAN)
def scan(b: Context, operands: Values, numbers: Numbers, loop: Loop, layers: int) -> Values:
    """What is carried, each layer's writes, a stack of each saved value, and the seed."""
    runner, (carried, shared, own) = Runner(b, numbers), parts(operands, *loop.inputs[:2])
    pick, count = _picker(own, layers), len(carried)

    def layer(i: Value, carried: Values, stacks: Values, failure: Values) -> Groups:
        outputs, failure = runner.run(loop.forward, carried + shared + pick(i), i, failure)
        return outputs[:count], _with_rows(stacks, i, outputs[count:]), failure

    saved = len(loop.forward.outputs) - count - loop.written
    stacks = _zeros(b, count, loop.written, layers)
    stacks += _zeros(b, count + layers * loop.written, saved)
    start = [carried, stacks, runner.no_failure]
    carried, stacks, failure = _loop(b.constant(0, torch.int32), layers, layer, start)
    runner.finish(failure)
    written, stacks = parts(stacks, loop.written)
    return [*carried, *_unstacked(written, layers), *stacks, runner.seed]


@rule(bodies.SCAN_BACKWARD)
def scan_backward(
    b: Context, operands: Values, numbers: Numbers, loop: Loop, layers: int
) -> Values:
    counts = loop.inputs.shared, layers * loop.inputs.own, loop.gradients.carried
    shared, own, grads, (*saved, seed) = parts(operands, *counts)
    runner, pick = Runner(b, numbers, seed), _picker(own, layers)

    def layer(
        count: Value, grads: Values, totals: Values, stacks: Values, failure: Values
    ) -> Groups:
        i = layers - 1 - count
        inputs = shared + pick(i) + grads + [row(stack, i) for stack in saved]
        outputs, failure = runner.run(loop.backward, inputs, i, failure)
        grads, terms, rows = parts(outputs, len(grads), len(totals))
        return grads, _added(totals, terms), _with_rows(stacks, i, rows), failure

    totals = _zeros(b, len(grads), loop.gradients.shared)
    stacks = _zeros(b, len(grads) + len(totals), loop.gradients.own, layers)
    start = [grads, totals, stacks, runner.no_failure]
    grads, totals, stacks, failure = _loop(b.constant(0, torch.int32), layers, layer, start)
    runner.finish(failure)
    return grads + totals + _unstacked(stacks, layers)
