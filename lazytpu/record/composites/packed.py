"""Packs and pads sequences in a fixed number of ops. The lengths reach the device as indices.

Each function takes the arguments of an aten op. It leaves what is not a well-formed call to
PyTorch's kernel, which slices once for each length, and has the errors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lazytpu.lowering.registry import aten
from lazytpu.record.tensor import DEVICE, LazyTPUTensor

#: The CPU has no kernel that indexes the others.
_INDEXABLE = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)


class Packing:
    """Where the rows of a packed sequence lie in a (time, batch) grid."""

    def __init__(self, batch_sizes: torch.Tensor) -> None:
        self.mask = _below(batch_sizes)
        """On the host, whether each place has a row."""
        self._places = tuple(x.int().to(DEVICE) for x in self.mask.nonzero(as_tuple=True))

    def rows(self, padded: torch.Tensor) -> torch.Tensor:
        return padded[self._places].contiguous()

    def padded(self, rows: torch.Tensor, grid: Sequence[int], fill: Any = 0) -> torch.Tensor:
        return rows.new_full((*grid, *rows.shape[1:]), fill).index_put(self._places, rows)


def _below(counts: torch.Tensor) -> torch.Tensor:
    return torch.arange(int(counts[0]), device="cpu") < counts[:, None]


def _are_counts(counts: torch.Tensor) -> bool:
    """Lengths and batch sizes alike are positive, and never rise."""
    if type(counts) is not torch.Tensor or not counts.is_cpu or counts.dtype != torch.int64:
        return False
    values = counts.tolist() if counts.dim() == 1 else []
    return bool(values) and values[-1] > 0 and values == sorted(values, reverse=True)


def _can_index(x: torch.Tensor, rank: int) -> bool:
    return isinstance(x, LazyTPUTensor) and x.dim() >= rank and x.dtype in _INDEXABLE


def is_packed(data: torch.Tensor, batch_sizes: torch.Tensor) -> bool:
    return _can_index(data, 1) and _are_counts(batch_sizes) and len(data) == int(batch_sizes.sum())


def pack(padded: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
    if _can_index(padded, 2) and padded.numel() and _are_counts(lengths):
        by_time = padded.transpose(0, 1) if batch_first else padded
        if len(lengths) == by_time.shape[1] and int(lengths[0]) <= len(by_time):
            batch_sizes = _below(lengths).sum(0)
            return Packing(batch_sizes).rows(by_time), batch_sizes
    kernel = torch._C.DispatchKey.CompositeExplicitAutograd
    return aten._pack_padded_sequence.default._op_dk(kernel, padded, lengths, batch_first)


def _pack_backward(
    grad: torch.Tensor, shape: Sequence[int], batch_sizes: torch.Tensor, batch_first: bool
) -> Any:
    if not is_packed(grad, batch_sizes):
        return NotImplemented
    padded = Packing(batch_sizes).padded(grad, shape[1::-1] if batch_first else shape[:2])
    return padded.transpose(0, 1) if batch_first else padded


def _pad(
    data: torch.Tensor, batch_sizes: torch.Tensor, batch_first: bool, fill: Any, total_length: int
) -> Any:
    if not is_packed(data, batch_sizes) or 0 < total_length < len(batch_sizes):
        return NotImplemented
    packing = Packing(batch_sizes)
    steps, batch = packing.mask.shape
    padded = packing.padded(data, (max(steps, total_length), batch), fill)
    return padded.transpose(0, 1) if batch_first else padded, packing.mask.sum(0)


#: Replacements for these ops' composite kernels. One that returns `NotImplemented` declines.
COMPOSITES: dict[Any, Callable[..., Any]] = {
    aten._pack_padded_sequence_backward.default: _pack_backward,
    aten._pad_packed_sequence.default: _pad,
}
