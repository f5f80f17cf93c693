"""Ops on batches of sequences. Those that would make a strided nested tensor are refused."""

from typing import Any, NoReturn

import torch

from lazytpu.lowering.registry import aten
from lazytpu.record import transfers
from lazytpu.record.composites import packed, recurrent
from lazytpu.record.dispatch import call
from lazytpu.record.dispatch_table import handler
from lazytpu.record.tensor import DEVICE

handler(aten._pack_padded_sequence.default)(packed.pack)
# These have autograd kernels too, and arrive here only under inference_mode.
for _func, _kernel in (packed.COMPOSITES | recurrent.COMPOSITES).items():
    handler(_func)(_kernel)


@handler(aten._thnn_fused_lstm_cell)
def lstm_cell(gates: torch.Tensor, hidden_gates: Any, cell: Any, bias: Any = None, *_: Any) -> Any:
    """PyTorch's meta kernel fails on a cell without biases."""
    if bias is not None:
        return NotImplemented
    zeros = gates.new_zeros(gates.shape[1])
    return call(aten._thnn_fused_lstm_cell.default, gates, hidden_gates, cell, zeros, zeros)


def _lengths_on_device(lengths: Any) -> torch.Tensor:
    if not isinstance(lengths, torch.Tensor):
        lengths = torch.tensor(lengths, dtype=torch.int64, device="cpu")
    return lengths.to(DEVICE)


@handler(aten._ctc_loss.default)
def ctc_loss(log_probs: Any, targets: Any, steps: Any, sizes: Any, *rest: Any) -> Any:
    """As part of the signature, the lengths would cost a compile for each batch."""
    lengths = map(_lengths_on_device, (steps, sizes))
    return call(aten._ctc_loss.Tensor, log_probs, targets, *lengths, *rest)


@handler(aten._ctc_loss_backward.default)
def ctc_loss_backward(*args: Any) -> Any:
    lengths = map(_lengths_on_device, args[3:5])
    return call(aten._ctc_loss_backward.Tensor, *args[:3], *lengths, *args[5:])


@handler(
    aten._nested_tensor_from_tensor_list,
    aten._nested_tensor_from_mask,
    aten._nested_from_padded,
    aten._nested_view_from_buffer,
)
def refuse_nested(*_: Any, **__: Any) -> NoReturn:
    raise transfers.unsupported("nested")
