"""Calls of layers for which PyTorch's meta kernel does not give the result that is wanted."""

from typing import Any

import torch

from lazytpu.ir import dtypes
from lazytpu.lowering.registry import aten
from lazytpu.record.dispatch import call
from lazytpu.record.dispatch_table import handler


def _is_wider(other: torch.Tensor | None, x: torch.Tensor) -> bool:
    return other is not None and x.dtype != other.dtype == dtypes.widened(x.dtype)


@handler(aten.native_group_norm.default)
def group_norm(x: torch.Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    """With float32 parameters, the statistics of a half-precision input stay in float32."""
    if not _is_wider(bias if weight is None else weight, x):
        return NotImplemented
    out, *statistics = call(aten.native_group_norm.default, x.float(), weight, bias, *rest)
    return out.to(x.dtype), *statistics


@handler(aten.native_group_norm_backward.default)
def group_norm_backward(grad: torch.Tensor, x: torch.Tensor, mean: torch.Tensor, *rest: Any) -> Any:
    if not _is_wider(mean, x):
        return NotImplemented
    x_grad, *others = call(
        aten.native_group_norm_backward.default, grad.float(), x.float(), mean, *rest
    )
    return None if x_grad is None else x_grad.to(x.dtype), *others


@handler(aten.multi_margin_loss.default)
def multi_margin_loss(x: torch.Tensor, target: torch.Tensor, *rest: Any) -> Any:
    """A 0-d target has a 0-d loss, even without a reduction."""
    if target.dim():
        return NotImplemented
    return call(aten.multi_margin_loss.default, x, target.reshape(1), *rest).reshape(())


@handler(aten._embedding_bag_backward.default)
def embedding_bag_backward(*args: Any) -> Any:
    before, sparse, after = args[:9], args[9], args[10:]
    if not sparse:
        return NotImplemented
    # That op does not take the places of maxima, since that mode has no sparse gradient.
    return aten._embedding_bag_sparse_backward(*before[:5], *before[6:], *after)
