"""One direction of one recurrent layer, forward and backward, as a loop over time.

Only the products with the hidden state are inside the loops, and the instructions are the same for
every length and batch size.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.lowering.context import Context
from lazytpu.lowering.math.cells import CELLS
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.recurrent_ops import recurrence, recurrence_backward
from lazytpu.lowering.registry import rule

Values = Sequence[Value]


class _Weights(NamedTuple):
    input: Value
    hidden: Value
    biases: Values
    projection: Value | None

    @classmethod
    def of(cls, flat: Values, has_biases: bool) -> "_Weights":
        biases = flat[2:4] if has_biases else []
        return cls(flat[0], flat[1], biases, flat[-1] if len(flat) % 2 else None)


def _times(b: Context, x: Value, matrix: Value) -> Value:
    return hlo.dot_general(
        x.to(matrix.dtype), matrix, ([x.rank - 1], [0]), precision=b.op.precision
    )


def _where_running(mask: Value | None, new: Value, old: Value | int) -> Value:
    if mask is None:
        return new
    return hlo.where(new.builder.broadcast(mask, new.shape, range(mask.rank)), new, old)


def _scan(
    step: Callable[[Value, Values], tuple[Values, Values]],
    state: Values,
    like: Sequence[tuple[Sequence[int], torch.dtype]],
    reverse: bool,
) -> tuple[Values, Values]:
    """Runs `state, rows = step(time, state)`. Gives the last state, and the rows stacked `like`."""
    b, count, steps = state[0].builder, len(state), like[0][0][0]

    def body(time: Value, *values: Value) -> Values:
        new, rows = step(time, values[:count])
        pairs = zip(values[count:], rows, strict=True)
        return [*new, *(hlo.with_row(x, time, y.to(x.dtype)) for x, y in pairs)]

    values = [*state, *(b.full(shape, 0, dtype) for shape, dtype in like)]
    if reverse:
        _, *values = hlo.while_loop(
            lambda left, *_: left > 0,
            lambda left, *rest: [left + -1, *body(left + -1, *rest)],
            [b.constant(steps, torch.int32), *values],
        )
    else:
        values = hlo.for_loop(steps, body, values)
    return values[:count], values[count:]


@rule(recurrence, precision="matmul")
def forward(
    b: Context,
    x: Value,
    mask: Value | None,
    flat_weights: Values,
    state: Values,
    cell: str,
    has_biases: bool,
    reverse: bool,
) -> tuple[Values, Values]:
    weights = _Weights.of(flat_weights, has_biases)
    biases = list(map(wide, weights.biases))
    all_fed = _times(b, x, hlo.matrix_transpose(weights.input))
    recall = hlo.matrix_transpose(weights.hidden)
    project = None if weights.projection is None else hlo.matrix_transpose(weights.projection)

    def step(time: Value, old: Values) -> tuple[Values, Values]:
        fed, recalled = hlo.row(all_fed, time), _times(b, old[0], recall)
        if biases:
            fed, recalled = fed + biases[0], recalled + biases[1]
        new, workspace = CELLS[cell].forward(fed, recalled, old)
        saved = [*old, workspace]
        if project is not None:
            saved.append(new[0])
            new = [_times(b, new[0], project), *new[1:]]
        running = None if mask is None else hlo.row(mask, time)
        carried = [_where_running(running, *pair) for pair in zip(new, old, strict=True)]
        return carried, [_where_running(running, new[0], 0), *saved]

    stacked = [b.results[0], *b.results[1 + len(state) :]]
    last, (out, *saved) = _scan(step, list(map(wide, state)), stacked, reverse)
    return [out, *last], saved


@rule(recurrence_backward, precision="matmul")
def backward(
    b: Context,
    grads: Sequence[Value | None],
    x: Value,
    mask: Value | None,
    flat_weights: Values,
    saved: Values,
    cell: str,
    has_biases: bool,
    reverse: bool,
) -> Values:
    weights = _Weights.of(flat_weights, has_biases)
    project, (out_grad, *last_grads) = weights.projection, grads
    count = len(last_grads)
    olds, workspaces = saved[:count], saved[count]
    # Only a GRU's two shares of the gates have different gradients.
    widths = {"recalled": weights.hidden.shape[0]}
    if cell == "gru":
        widths["fed"] = weights.input.shape[0]
    if project is not None:
        widths["projected"] = project.shape[0]

    def step(time: Value, later: Values) -> tuple[Values, Values]:
        projected = later[0] if out_grad is None else later[0] + wide(hlo.row(out_grad, time))
        hidden = projected if project is None else _times(b, projected, project)
        *old, workspace = (wide(hlo.row(part, time)) for part in (*olds, workspaces))
        fed, recalled, (direct, *rest) = CELLS[cell].backward([hidden, *later[1:]], old, workspace)
        through = _times(b, recalled, weights.hidden)
        earlier = [through if direct is None else through + direct]
        earlier += [part for part in rest if part is not None]
        running = None if mask is None else hlo.row(mask, time)
        carried = [_where_running(running, *pair) for pair in zip(earlier, later, strict=True)]
        rows = {"recalled": recalled, "fed": fed, "projected": projected}
        return carried, [_where_running(running, rows[name], 0) for name in widths]

    def weight_grad(grad: Value, given: Value) -> Value:
        # A step that did not run may have saved an infinity, which its zero would make a NaN.
        given = _where_running(mask, given, 0)
        return hlo.dot_general(grad, given, ([0, 1], [0, 1]), precision=b.op.precision)

    start = [
        b.full(old.shape[1:], 0 if grad is None else grad, dtypes.widened(x.dtype))
        for old, grad in zip(olds, last_grads, strict=True)
    ]
    like = [((*x.shape[:2], width), x.dtype) for width in widths.values()]
    state_grads, stacks = _scan(step, start, like, not reverse)
    found = dict(zip(widths, stacks, strict=True))
    fed, recalled = found.get("fed", found["recalled"]), found["recalled"]
    weight_grads = [weight_grad(fed, x), weight_grad(recalled, olds[0])]
    if has_biases:
        weight_grads += [hlo.sum(wide(gates), [0, 1]) for gates in (fed, recalled)]
    if project is not None:
        weight_grads.append(weight_grad(found["projected"], saved[-1]))
    return [_times(b, fed, weights.input), *weight_grads, *state_grads]
