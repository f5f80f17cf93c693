"""What PyTorch's jagged nested tensors, which wrap ours, need of the device."""

from typing import Any

import torch
from torch import Tensor

from lazytpu.lowering.registry import aten
from lazytpu.record.composites.flash_attention import documents_of
from lazytpu.record.dispatch_table import handler


@handler(aten._nested_get_jagged_dummy)
def dummy(_: Tensor) -> Any:
    return aten._nested_get_jagged_dummy(torch.empty(0, device="meta"))


@handler(aten._nested_view_from_jagged)
def wrapped(*_: Any) -> Any:
    """With a handler it is no view of ours, so the jagged tensor among its arguments gets it."""
    return NotImplemented


@handler(aten._jagged_to_padded_dense_forward)
def to_padded(values: Tensor, offsets: list[Tensor], lengths: list[int], fill: float = 0.0) -> Any:
    if len(offsets) != 1 or len(lengths) != 1 or not len(values):
        return NotImplemented
    (bounds,), places = offsets, torch.arange(lengths[0], device=values.device)
    places = bounds[:-1, None] + places
    is_padding = places >= bounds[1:, None]
    padded = values[places.masked_fill(is_padding, 0)]
    return padded.masked_fill(is_padding.view(*places.shape, *[1] * (values.dim() - 1)), fill)


@handler(aten._padded_dense_to_jagged_forward)
def from_padded(padded: Tensor, offsets: list[Tensor], total: int | None = None) -> Any:
    """Without the `total`, the number of tokens has to be read."""
    if len(offsets) != 1 or not padded.numel():
        return NotImplemented
    total = int(offsets[0][-1]) if total is None else total
    places = torch.arange(total, dtype=torch.int32, device=padded.device)
    documents, starts, _ = documents_of(offsets[0], places)
    return padded[documents, places - starts[documents]]
