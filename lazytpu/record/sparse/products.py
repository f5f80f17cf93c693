"""Products with a sparse matrix, and dense products that are sampled."""

from typing import Any

import torch

from lazytpu.lowering.private_ops import sparse_product
from lazytpu.lowering.registry import Unsupported, aten
from lazytpu.record.sparse import entries
from lazytpu.record.sparse.entries import CSR, Entries, Tensor, is_sparse
from lazytpu.record.sparse.table import kernel, require


def _require_matrices(name: str, x: Tensor, y: Tensor, rank: int = 2) -> None:
    shapes = f"{list(x.shape)} and {list(y.shape)}"
    fit = x.dim() == y.dim() == rank and x.shape[-1] == y.shape[-2] and x.shape[:-2] == y.shape[:-2]
    require(fit, f"{name}: matrices of shapes {shapes} cannot be multiplied")
    require(x.dtype == y.dtype, f"{name}: expected one dtype, but got {x.dtype} and {y.dtype}")
    require(
        not any(is_sparse(z) and z.dense_dim() for z in (x, y)), f"{name}: scalar values expected"
    )


def _of_two_sparse(first: Entries, second: Entries) -> Entries:
    second = second.coalesced()
    left, right = entries.matches(first.indices[1], second.indices[0].contiguous())
    indices = torch.stack([first.indices[0][left], second.indices[1][right]])
    terms = first.values[left] * second.values[right]
    return Entries(indices, terms, (first.shape[0], second.shape[1])).coalesced()


@kernel(aten.mm.default, aten._sparse_sparse_matmul.default)
def mm(x: Tensor, y: Tensor) -> Tensor:
    e = Entries.of(x if is_sparse(x) else y)
    _require_matrices("mm", x, y)
    if is_sparse(x) and is_sparse(y):
        return _of_two_sparse(e, Entries.of(y)).like(x)
    rows, columns = e.indices.unbind()
    if is_sparse(x):
        return sparse_product(rows, columns, e.values, y, len(x))
    return sparse_product(columns, rows, e.values, x.t(), y.shape[1]).t().contiguous()


def _plus(product: Tensor, start: Tensor, beta: Any, alpha: Any) -> Tensor:
    """With a `beta` of zero, not even a NaN in `start` counts."""
    start, product = start.expand(product.shape), product if alpha == 1 else product * alpha
    return product.add(start, alpha=beta) if beta else product


@kernel(aten.addmm.default, aten._sparse_addmm.default)
def addmm(start: Tensor, x: Tensor, y: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if is_sparse(start):
        raise Unsupported("a product that is added to a sparse matrix")
    return _plus(mm(x, y).to_dense(), start, beta, alpha)


@kernel(aten.mv.default)
def mv(x: Tensor, y: Tensor) -> Tensor:
    require(y.dim() == 1 and not is_sparse(y), "mv: expected a dense vector")
    return mm(x, y.unsqueeze(1)).squeeze(1)


@kernel(aten.addmv.default)
def addmv(start: Tensor, x: Tensor, y: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _plus(mv(x, y), start, beta, alpha)


@kernel(aten.bmm.default)
def bmm(x: Tensor, y: Tensor) -> Tensor:
    """As one product with a block-diagonal matrix."""
    require(not is_sparse(y), "bmm_sparse: Tensor 'mat2' must be dense")
    _require_matrices("bmm", x, y, rank=3)
    (count, height, width), e = x.shape, Entries.of(x)
    batch, rows, columns = e.indices.unbind()
    places = batch * height + rows, batch * width + columns
    product = sparse_product(*places, e.values, y.flatten(0, 1), count * height)
    return product.view(count, height, y.shape[2])


def _sampled(e: Entries, x: Tensor, y: Tensor) -> Tensor:
    """`x @ y.T` at the entries."""
    return (x.index_select(0, e.indices[0]) * y.index_select(0, e.indices[1])).sum(1)


@kernel(aten.sparse_sampled_addmm.default)
def sampled_addmm(start: Tensor, x: Tensor, y: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if start.layout != CSR or x.dim() != 2 or is_sparse(x) or is_sparse(y):
        raise Unsupported("anything but one CSR matrix and two dense ones")
    _require_matrices("sampled_addmm", x, y)
    fits = start.shape == (len(x), y.shape[1]) and start.dtype == x.dtype
    require(fits, "sampled_addmm: self must have the shape and the dtype of the product")
    e = Entries.of(start)
    return entries.with_values(start, _plus(_sampled(e, x, y.t()), e.values, beta, alpha))


def _row_lengths(x: Tensor) -> Tensor:
    return x.crow_indices().diff().clamp(min=1).unsqueeze(1)


_EXTREMES = {"amax": "amax", "max": "amax", "amin": "amin", "min": "amin"}


@kernel(aten._sparse_mm_reduce_impl.default)
def reduced_product(x: Tensor, y: Tensor, how: str) -> tuple[Tensor, Tensor]:
    """For an extreme, it also gives the entry that wins, or their number for an empty row."""
    if x.layout != CSR or how not in ("sum", "mean", *_EXTREMES):
        raise Unsupported(f"the reduction {how!r} in this layout")
    if how not in _EXTREMES:
        total = mm(x, y)
        return total / _row_lengths(x) if how == "mean" else total, x.col_indices().new_empty(0)
    _require_matrices("sparse.mm", x, y)
    e = Entries.of(x)
    (rows, columns), count = e.indices.unbind(), len(e.values)
    terms = e.values.unsqueeze(1) * y.index_select(0, columns)
    out = entries.segment_extremes(terms, rows, len(x), _EXTREMES[how], 0)
    wins = (terms == out.index_select(0, rows)) | terms.isnan()
    places = torch.arange(count, device=y.device).unsqueeze(1).where(wins, count)
    winners = entries.segment_extremes(places, rows, len(x), "amin", count)
    return out, winners.to(x.col_indices().dtype)


@kernel(aten._sparse_mm_reduce_impl_backward.default)
def reduced_product_backward(
    x: Tensor, grad: Tensor, y: Tensor, how: str, winners: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    e = Entries.of(x)
    rows, columns = e.indices.unbind()
    shares = (grad / _row_lengths(x) if how == "mean" else grad).index_select(0, rows)
    if how in _EXTREMES:
        places = torch.arange(len(rows), device=y.device).unsqueeze(1)
        shares = shares.where(winners.index_select(0, rows) == places, 0)
    x_grad = entries.with_values(x, (shares * y.index_select(0, columns)).sum(1))
    y_grad = entries.segment_sums(shares * e.values.unsqueeze(1), columns, len(y))
    return x_grad if wanted[0] else None, y_grad if wanted[1] else None
