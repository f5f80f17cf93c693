"""The LSTM and GRU cells, as PyTorch calls them on any device but the CPU.

They get the gates after the matrix products. The workspace holds what the backward pass needs.
"""

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import cells
from lazytpu.lowering.missing_meta import meta_kernel
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

Optional = Value | None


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
