"""Recurrent layers: PyTorch's fused LSTM and GRU cells, and whole layers as loops over time.

A cell gets the gates after the matrix products, and its workspace holds what backward needs. A loop
has only the products with the hidden state inside, and is the same for every length and batch size.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import dtypes
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import cells
from lazytpu.lowering.math.cells import CELLS
from lazytpu.lowering.missing_meta import meta_kernel
from lazytpu.lowering.private_ops import recurrence, recurrence_backward
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

Optional = Value | None
Values = Sequence[Value]


def _biased(gates: Value, bias: Optional) -> Value:
    gates = wide(gates)
    return gates if bias is None else gates + bias.to(gates.dtype)


def _check_state(gates: Value, hidden_gates: Value, state: Value, count: int) -> None:
    batch, size = state.shape
    if not gates.shape == hidden_gates.shape == (batch, count * size):
        raise RuntimeError(
            f"a state of shape {list(state.shape)} needs gates of shape {[batch, count * size]}, "
            f"but got {list(gates.shape)} and {list(hidden_gates.shape)}"
        )


@rule(aten._thnn_fused_lstm_cell)
def lstm_cell(
    b: Context,
    gates: Value,
    hidden_gates: Value,
    cell: Value,
    bias: Optional,
    hidden_bias: Optional,
) -> tuple[Value, ...]:
    _check_state(gates, hidden_gates, cell, 4)
    fed, recalled = _biased(gates, bias), _biased(hidden_gates, hidden_bias)
    state, workspace = cells.lstm(fed, recalled, [cell.to(fed.dtype)])
    return *state, workspace


@rule(aten._thnn_fused_lstm_cell_backward_impl)
def lstm_cell_backward(
    b: Context,
    hidden_grad: Optional,
    cell_grad: Optional,
    old_cell: Value,
    cell: Value,
    workspace: Value,
    has_bias: bool,
) -> tuple[Optional, ...]:
    workspace = wide(workspace)
    dtype = workspace.dtype
    given = [b.full(cell.shape, 0 if x is None else x, dtype) for x in (hidden_grad, cell_grad)]
    grads = cells.lstm_backward(given, [old_cell.to(dtype)], workspace, cell.to(dtype))
    return grads.fed, grads.state[1], hlo.sum(grads.fed, [0])


@meta_kernel(aten._thnn_fused_gru_cell)
def _gru_cell_types(
    gates: torch.Tensor, hidden_gates: torch.Tensor, hidden: torch.Tensor, *biases: object
) -> tuple[torch.Tensor, torch.Tensor]:
    batch, size = hidden.shape
    return hidden.new_empty(batch, size), hidden.new_empty(batch, 5 * size)


@rule(aten._thnn_fused_gru_cell)
def gru_cell(
    b: Context, gates: Value, hidden_gates: Value, old: Value, bias: Optional, hidden_bias: Optional
) -> tuple[Value, Value]:
    _check_state(gates, hidden_gates, old, 3)
    fed, recalled = _biased(gates, bias), _biased(hidden_gates, hidden_bias)
    old = old.to(fed.dtype)
    (hidden,), workspace = cells.gru(fed, recalled, [old])
    return hidden, hlo.concatenate([old, workspace], 1)


@meta_kernel(aten._thnn_fused_gru_cell_backward)
def _gru_cell_backward_types(
    grad: torch.Tensor, workspace: torch.Tensor, has_bias: bool
) -> tuple[torch.Tensor | None, ...]:
    batch, size = grad.shape
    gates = (grad.new_empty(batch, 3 * size) for _ in range(2))
    biases = (grad.new_empty(3 * size) if has_bias else None for _ in range(2))
    return *gates, grad.new_empty(batch, size), *biases


@rule(aten._thnn_fused_gru_cell_backward)
def gru_cell_backward(
    b: Context, grad: Value, workspace: Value, has_bias: bool
) -> tuple[Optional, ...]:
    workspace, size = wide(workspace), grad.shape[1]
    old, rest = hlo.narrow(workspace, 1, 0, size), hlo.narrow(workspace, 1, size, 5 * size)
    fed, recalled, state = cells.gru_backward([grad.to(old.dtype)], [old], rest)
    return fed, recalled, *state, hlo.sum(fed, [0]), hlo.sum(recalled, [0])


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
