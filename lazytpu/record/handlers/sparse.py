"""Ops that make a sparse tensor out of dense ones, or check them for that."""

import functools
from typing import Any

import torch

from lazytpu.lowering.registry import aten, overloads
from lazytpu.record.dispatch_table import handler
from lazytpu.record.sparse import calls

_CONVERSIONS = ("", "_csr", "_csc", "_bsr", "_bsc")
for _func in overloads(tuple(getattr(aten, f"_to_sparse{name}") for name in _CONVERSIONS)):
    handler(_func)(functools.partial(calls.run, _func))  # type: ignore[arg-type]


@handler(aten._validate_sparse_coo_tensor_args)
def validate_coo(indices: torch.Tensor, values: torch.Tensor, size: Any, *options: Any) -> None:
    """Only the values' shape matters, so they stay on the device."""
    like = torch.empty((), dtype=values.dtype, device="cpu").expand(values.shape)
    torch._validate_sparse_coo_tensor_args(indices.cpu(), like, size, *options)
