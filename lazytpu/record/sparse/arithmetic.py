"""Sums and products of sparse tensors, element by element."""

from typing import Any

import torch

from lazytpu.lowering.registry import Unsupported, aten
from lazytpu.record.sparse import entries
from lazytpu.record.sparse.entries import Entries, Tensor, is_sparse
from lazytpu.record.sparse.table import kernel, require


def _require_alike(name: str, x: Any, y: Any) -> None:
    shapes = [list(getattr(each, "shape", ())) for each in (x, y)]
    message = f"{name}: expected 'self' and 'other' to have the same size, but got {{}} and {{}}"
    require(shapes[0] == shapes[1] and isinstance(y, Tensor), message.format(*shapes))
    if is_sparse(x) and is_sparse(y):
        require(x.sparse_dim() == y.sparse_dim(), f"{name}: expected equal sparse dimensions")


def _scaled(x: Tensor, alpha: Any, dtype: torch.dtype) -> Entries:
    e = Entries.of(x)
    values = e.values.to(dtype)
    return e._replace(values=values if alpha == 1 else values * alpha)


@kernel(aten.add.Tensor)
def add(x: Tensor, y: Tensor, *, alpha: Any = 1) -> Tensor:
    """Unlike on the CPU, the dense operand may come second, as it does in weight decay."""
    _require_alike("add", x, y)
    dtype = torch.promote_types(x.dtype, y.dtype)
    if not is_sparse(x):
        return _scaled(y, alpha, dtype).added_to(x.to(dtype))
    if not is_sparse(y):
        return Entries.of(x).added_to(y.to(dtype) * alpha)
    first, second = _scaled(x, 1, dtype), _scaled(y, alpha, dtype)
    indices = torch.cat([first.indices, second.indices], 1)
    total = Entries(indices, torch.cat([first.values, second.values]), first.shape)
    # A sum that is added to again and again, such as momentum, must not grow without end.
    if (first.is_coalesced and second.is_coalesced) or total.is_crowded():
        total = total.coalesced()
    return total.like(x)


@kernel(aten.sub.Tensor)
def sub(x: Tensor, y: Tensor, *, alpha: Any = 1) -> Tensor:
    require(torch.bool not in (x.dtype, y.dtype), "Subtraction with a bool tensor is not supported")
    return add(x, y, alpha=-alpha)


@kernel(aten.mul.Tensor, aten.mul.Scalar)
def mul(x: Any, y: Any) -> Tensor:
    x, y = (x, y) if is_sparse(x) else (y, x)
    if not isinstance(y, Tensor) or not (y.dim() or is_sparse(y)):
        return entries.with_values(x, entries.members(x)[-1] * y)
    if torch.broadcast_shapes(x.shape, y.shape) != x.shape or (is_sparse(y) and x.shape != y.shape):
        raise Unsupported("a sparse operand that is broadcast")
    e = Entries.of(x)
    if not is_sparse(y):
        return entries.with_values(x, e.values * entries.values_at(y.expand(x.shape), e.indices))
    if x.sparse_dim() != y.sparse_dim():
        raise Unsupported("operands with different numbers of sparse dimensions")
    e = e.coalesced()
    values, found = Entries.of(y).look_up(e.indices)
    return e._replace(values=e.values * values).selected(found.nonzero().view(-1)).like(x)


@kernel(aten.clamp.default, aten.clamp_min.default)
def clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    keeps_zero = (low is None or low <= 0) and (high is None or high >= 0)
    require(keeps_zero, "a sparse tensor can be clamped only to a range that holds zero")
    e = Entries.of(x).coalesced()
    return e._replace(values=e.values.clamp(low, high)).like(x)


@kernel(aten.clamp_max.default)
def clamp_max(x: Tensor, high: Any) -> Tensor:
    return clamp(x, None, high)
