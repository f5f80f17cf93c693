"""Ops on batches of sequences."""

from typing import Any

import torch

from lazytpu.frontend.dispatch import call
from lazytpu.frontend.plans import handler
from lazytpu.lowering.registry import aten


@handler(aten._pack_padded_sequence)
def pack_padded_sequence(*args: Any) -> Any:
    """PyTorch's kernel reads the lengths, and only slices and joins the data."""
    kernel = torch._C.DispatchKey.CompositeExplicitAutograd
    return aten._pack_padded_sequence.default._op_dk(kernel, *args)


@handler(aten._thnn_fused_lstm_cell)
def lstm_cell(gates: torch.Tensor, hidden_gates: Any, cell: Any, bias: Any = None, *_: Any) -> Any:
    """PyTorch's meta kernel fails on a cell without biases."""
    if bias is not None:
        return NotImplemented
    zeros = gates.new_zeros(gates.shape[1])
    return call(aten._thnn_fused_lstm_cell.default, gates, hidden_gates, cell, zeros, zeros)
