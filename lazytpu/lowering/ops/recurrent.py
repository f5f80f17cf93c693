"""The LSTM and GRU cells, as PyTorch calls them on any device but the CPU.

They get the gates after the matrix products. The workspace holds what the backward pass needs.
"""

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering.context import Context
from lazytpu.lowering.missing_meta import meta_kernel
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

Optional = Value | None


def _chunks(x: Value, count: int) -> list[Value]:
    size = x.shape[1] // count
    return [hlo.narrow(x, 1, index * size, (index + 1) * size) for index in range(count)]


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


def _through_sigmoid(grad: Value, out: Value) -> Value:
    return grad * ((1 - out) * out)


def _through_tanh(grad: Value, out: Value) -> Value:
    return grad * (1 - out * out)


@rule(aten._thnn_fused_lstm_cell)
def lstm_cell(
    b: Context,
    gates: Value,
    hidden_gates: Value,
    cell: Value,
    bias: Optional,
    hidden_bias: Optional,
) -> tuple[Value, Value, Value]:
    _check_state(gates, hidden_gates, cell, 4)
    admit, keep, new, show = _chunks(_biased(gates, bias) + _biased(hidden_gates, hidden_bias), 4)
    admit, keep, show = map(hlo.logistic, (admit, keep, show))
    new = hlo.tanh(new)
    cell = keep * cell.to(new.dtype) + admit * new
    return show * hlo.tanh(cell), cell, hlo.concatenate([admit, keep, new, show], 1)


@rule(aten._thnn_fused_lstm_cell_backward_impl)
def lstm_cell_backward(
    b: Context,
    hidden_grad: Optional,
    cell_grad: Optional,
    old_cell: Value,
    cell: Value,
    workspace: Value,
    has_bias: bool,
) -> tuple[Value, Value, Value]:
    admit, keep, new, show = _chunks(wide(workspace), 4)
    hidden_grad, cell_grad = (
        b.full(cell.shape, 0 if grad is None else grad, new.dtype)
        for grad in (hidden_grad, cell_grad)
    )
    squashed = hlo.tanh(cell.to(new.dtype))
    cell_grad = cell_grad + _through_tanh(hidden_grad * show, squashed)
    parts = [
        _through_sigmoid(cell_grad * new, admit),
        _through_sigmoid(cell_grad * old_cell.to(new.dtype), keep),
        _through_tanh(cell_grad * admit, new),
        _through_sigmoid(hidden_grad * squashed, show),
    ]
    gates_grad = hlo.concatenate(parts, 1)
    return gates_grad, cell_grad * keep, hlo.sum(gates_grad, [0])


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
    fed, recalled = (
        _chunks(_biased(*pair), 3) for pair in ((gates, bias), (hidden_gates, hidden_bias))
    )
    reset, keep = (hlo.logistic(fed[gate] + recalled[gate]) for gate in range(2))
    new = hlo.tanh(fed[2] + reset * recalled[2])
    old = old.to(new.dtype)
    return new + keep * (old - new), hlo.concatenate([reset, keep, new, old, recalled[2]], 1)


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
) -> tuple[Value, ...]:
    reset, keep, new, old, recalled = _chunks(wide(workspace), 5)
    grad = grad.to(new.dtype)
    new_grad = _through_tanh(grad * (1 - keep), new)
    shared = [
        _through_sigmoid(new_grad * recalled, reset),
        _through_sigmoid(grad * (old - new), keep),
    ]
    gates = [hlo.concatenate([*shared, last], 1) for last in (new_grad, new_grad * reset)]
    return *gates, grad * keep, *(hlo.sum(part, [0]) for part in gates)
