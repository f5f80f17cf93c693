"""`torch.cond`, `torch.while_loop`, `scan_layers`, and the loop over the tiles of a loss."""

import functools
import weakref
from collections.abc import Callable, Sequence

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import Function, bodies
from lazytpu.ir.bodies import Loop, Scan, Tiles
from lazytpu.ir.instructions import Id
from lazytpu.ir.numbers import Number
from lazytpu.lowering.bodies import Runner, parts
from lazytpu.lowering.context import Context
from lazytpu.lowering.registry import rule

Values = list[Value]
Numbers = Sequence[Number]
Groups = Sequence[Sequence[Value]]

#: How many states of a `while_loop` its backward keeps. It computes those between them again.
_SNAPSHOTS = 32
#: For each module being built, maps a row of a stack to that stack and all of its rows.
_stacks: weakref.WeakKeyDictionary[Context, dict[Id, tuple[Id, list[Id]]]]
_stacks = weakref.WeakKeyDictionary()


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
    return [hlo.with_row(stack, index, x) for stack, x in zip(stacks, rows, strict=True)]


def _zeros(b: Context, start: int, count: int) -> Values:
    """Zeros in the types of `count` of the op's results."""
    return [b.full(x.shape, 0, x.dtype) for x in b.results[start : start + count]]


@rule(bodies.COND)
def cond(
    b: Context, operands: Values, numbers: Numbers, if_true: Function, if_false: Function
) -> Values:
    runner = Runner(b, numbers)

    def branch(body: Function) -> Values:
        outputs, failure = runner.run(body, operands[1:], 0, runner.no_failure)
        return failure + outputs

    branches = [functools.partial(branch, body) for body in (if_false, if_true)]
    failure, outputs = parts(hlo.case(_truth(operands[0]).to(torch.int32), branches), 2)
    runner.finish(failure)
    return outputs


@rule(bodies.WHILE)
def while_loop(
    b: Context, operands: Values, numbers: Numbers, test: Function, loop: Loop
) -> Values:
    """Gives the carried values, the number of iterations and the random seed."""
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
        carried = advanced([hlo.row(x, i / stride) for x in stacks], i / stride * stride, i)
        inputs = shared + grads + [carried[position] for position in saved]
        outputs, failure = runner.run(loop.backward, inputs, i, failure)
        grads, terms = parts(outputs, len(grads))
        return grads, _added(totals, terms), failure

    totals = _zeros(b, len(grads), loop.gradients.shared)
    grads, totals, failure = _loop(zero, turns, turn_back, [grads, totals, runner.no_failure])
    runner.finish(failure)
    return grads + totals


@rule(bodies.RANDOM_KEY)
def random_key(b: Context) -> Value:
    words = [b.value(word, torch.uint32) for word in b.random_key]
    return hlo.bitcast(hlo.stack(words, 0), torch.int32)


def _picker(b: Context, columns: Sequence[Values]) -> Callable[[Value], Values]:
    """Gives one layer's inputs. Stacking them would take the memory of all weights again."""
    stacks = _stacks.get(b, {})

    def reader(column: Values) -> Callable[[Value], Value] | None:
        """Reads the column from an earlier loop's stack, if it is one, as saved activations are."""
        ids = [x.id for x in column]
        stack, rows = stacks.get(ids[0]) or stacks.get(ids[1]) or (None, [])
        if stack is None or not {*ids} <= {*rows}:
            return None
        first, step = rows.index(ids[0]), rows.index(ids[1]) - rows.index(ids[0])
        if step and rows[first::step][: len(ids)] == ids:
            return lambda i: hlo.row(Value(b, stack, b.types[stack]), i * step + first)
        return None

    readers = list(map(reader, columns))
    rest = [column for column, read in zip(columns, readers, strict=True) if read is None]
    branches = [list(layer).copy for layer in zip(*rest, strict=True)]

    def pick(i: Value) -> Values:
        picked = iter(hlo.case(i, branches) if branches else ())
        return [read(i) if read else next(picked) for read in readers]

    return pick


def _unstacked(b: Context, stacks: Values, firsts: Sequence[Value | None], layers: int) -> Values:
    """Each stack's rows. `firsts` has, where there is one, a value that equals the first row."""
    if not stacks:
        return []
    # XLA would compile a kernel for each index that it can see.
    indices = hlo.fence([b.constant(layer, torch.int32) for layer in range(layers)])
    results: Values = []
    for stack, first in zip(stacks, firsts, strict=True):
        rows = [hlo.row(stack, index) for index in indices]
        ids = [(rows[0] if first is None else first).id, *(x.id for x in rows[1:])]
        _stacks.setdefault(b, {}).update({x.id: (stack.id, ids) for x in rows})
        results += rows
    return results


@rule(bodies.SCAN)
def scan(b: Context, operands: Values, numbers: Numbers, loop: Scan) -> Values:
    runner, (carried, shared, own) = Runner(b, numbers), parts(operands, *loop.inputs[:2])
    body, count, layers = loop.body, loop.final, loop.layers
    pick = _picker(b, parts(own, *[layers] * loop.inputs.own)[:-1])

    def layer(i: Value, latest: Values, stacks: Values, failure: Values) -> Groups:
        inputs = latest[: len(carried)] + shared + pick(i)
        outputs, failure = runner.run(body, inputs, i, failure, loop.keys)
        return outputs[:count], _with_rows(stacks, i, outputs[count:]), failure

    stacks = [b.full((layers, *x.shape), 0, x.dtype) for x in b.results[count::layers]]
    start = [carried + _zeros(b, len(carried), count - len(carried)), stacks, runner.no_failure]
    last, stacks, failure = _loop(b.constant(0, torch.int32), layers, layer, start)
    runner.finish(failure)
    initial = dict(zip(body.inputs, carried, strict=False))
    return last + _unstacked(b, stacks, [*map(initial.get, body.outputs[count:])], layers)


@rule(bodies.TILES)
def tiles(b: Context, operands: Values, numbers: Numbers, loop: Tiles) -> Values:
    """A tile's rows lie `count` apart, so that each device of a mesh has its share of them."""
    runner, (sliced, shared) = Runner(b, numbers), parts(operands, loop.sliced)
    body, count, summed = loop.body, loop.count, loop.summed
    rows, height = sliced[0].shape[0], body.types[body.inputs[0]].shape[0]
    padded = [hlo.pad_dim(x, 0, 0, height * count - rows) for x in sliced]
    grids = [hlo.reshape(x, (height, count, x.shape[1])) for x in padded]

    def tile(i: Value, totals: Values, results: Values, failure: Values) -> Groups:
        own = [hlo.reshape(hlo.slice_along(x, 1, i), (height, x.shape[2])) for x in grids]
        outputs, failure = runner.run(body, own + shared, i, failure)
        pairs = zip(results, outputs[summed:], strict=True)
        results = [hlo.update_along(x, hlo.unsqueeze(y, 1), 1, i) for x, y in pairs]
        return _added(totals, outputs[:summed]), results, failure

    results = [b.full((height, count, x.shape[1]), 0, x.dtype) for x in b.results[summed:]]
    start = [_zeros(b, 0, summed), results, runner.no_failure]
    totals, results, failure = _loop(b.constant(0, torch.int32), count, tile, start)
    runner.finish(failure)
    flat = [hlo.reshape(x, (height * count, x.shape[2])) for x in results]
    return totals + [hlo.narrow(x, 0, 0, rows) for x in flat]
