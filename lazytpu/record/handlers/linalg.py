"""Linear algebra and matrix products that are recorded as other calls than the user made."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload

from lazytpu.lowering.registry import aten
from lazytpu.record.dispatch import call, entry_for
from lazytpu.record.dispatch_table import handler


def _report(info: torch.Tensor, name: str) -> None:
    call(aten._linalg_check_errors.default, info, name, is_matrix=info.dim() == 0)


def _checked(func: OpOverload, *args: Any, check_errors: bool = False, **options: Any) -> Any:
    """The check is an op of its own, so that type inference can try the other on any matrix."""
    if not check_errors:
        return NotImplemented
    results = call(func, *args, **options)
    _report(results[-1], func.overloadpacket.__name__.lstrip("_").replace("_", ".", 1))
    return results


for _op in (
    aten.linalg_cholesky_ex,
    aten.linalg_inv_ex,
    aten.linalg_lu_factor_ex,
    aten._linalg_solve_ex,
):
    handler(_op.default)(functools.partial(_checked, _op.default))


def cholesky(a: torch.Tensor, upper: bool = False) -> torch.Tensor:
    factor, info = call(aten.linalg_cholesky_ex.default, a, upper=upper)
    _report(info, "cholesky")
    return factor


if hasattr(aten, "cholesky"):  # torch 2.14 has removed it
    handler(aten.cholesky.default)(cholesky)


def _determinant(func: OpOverload, a: torch.Tensor) -> Any:
    """PyTorch's derivatives expect the LU factors of such a matrix's transpose."""
    if a.dim() < 2 or a.shape[-1] != a.shape[-2] or a.is_complex() or not a.is_contiguous():
        return NotImplemented
    entry = entry_for(func)
    return entry.record(entry, (a.mT,), {})


for _op in (aten._linalg_det, aten._linalg_slogdet):
    handler(_op.default)(functools.partial(_determinant, _op.default))


def _solve_by_qr(a: torch.Tensor, rhs: torch.Tensor) -> torch.Tensor:
    is_tall = a.shape[-2] >= a.shape[-1]
    q, r = torch.linalg.qr(a if is_tall else a.mH.resolve_conj())
    singular = aten.constant_pad_nd(r.diagonal(dim1=-2, dim2=-1) == 0, [1, 0])
    _report(singular.int().argmax(-1).int(), "torch.linalg.lstsq")
    if is_tall:
        return torch.linalg.solve_triangular(r, q.mH @ rhs, upper=True)
    return q @ torch.linalg.solve_triangular(r.mH, rhs, upper=False)


@handler(aten.linalg_lstsq.default)
def least_squares(
    a: torch.Tensor, b: torch.Tensor, rcond: float | None = None, *, driver: str | None = None
) -> tuple[torch.Tensor, ...]:
    """The CPU's drivers, each with the results that it gives there. All but `gels` use the SVD.

    Whether `gelsd` and `gelss` give residuals depends on the ranks, which costs a host read.
    """
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    if (
        a.dim() < 2
        or not 0 <= a.dim() - b.dim() <= 1
        or b.shape[-1 if is_vector else -2] != a.shape[-2]
    ):
        raise RuntimeError(f"torch.linalg.lstsq: cannot solve {list(a.shape)} for {list(b.shape)}")
    # The CPU kernel checks the dtypes and the driver.
    ones = (torch.ones(1, 1, dtype=x.dtype, device="cpu") for x in (a, b))
    aten.linalg_lstsq.default(*ones, rcond, driver=driver)
    (height, width), driver = a.shape[-2:], (driver or "gelsy").lower()
    rhs, nothing = b.unsqueeze(-1) if is_vector else b, a.new_empty(0, dtype=a.dtype.to_real())
    a = a.expand(*torch.broadcast_shapes(a.shape[:-2], rhs.shape[:-2]), height, width)
    if driver == "gels":
        solution, ranks, values = _solve_by_qr(a, rhs), nothing.long(), nothing.clone()
    else:
        u, values, vh = torch.linalg.svd(a, full_matrices=False)
        eps = torch.finfo(a.dtype).eps
        cutoff = eps * max(height, width) if rcond is None else eps if rcond < 0 else rcond
        kept = values > cutoff * values[..., :1]
        solution = vh.mH @ (torch.where(kept, 1 / values, 0).unsqueeze(-1) * (u.mH @ rhs))
        ranks, values = kept.sum(-1), nothing.clone() if driver == "gelsy" else values
    residuals = nothing
    if height > width and driver != "gelsy" and (driver == "gels" or (ranks == width).all()):
        residuals = (a @ solution - rhs).abs().square().sum(-2)
    return solution.squeeze(-1) if is_vector else solution, residuals, ranks, values


@handler(aten.addmm.dtype, aten.baddbmm.dtype)
def add_product_in_dtype(
    bias: torch.Tensor, x: Any, y: Any, dtype: torch.dtype, *, beta: Any = 1, alpha: Any = 1
) -> torch.Tensor:
    total = call(aten.mm.dtype if x.dim() == 2 else aten.bmm.dtype, x, y, dtype).mul_(alpha)
    return total.add_(bias, alpha=beta) if beta else total


@handler(aten.matmul.out)
def matmul_into(x: torch.Tensor, y: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
    """PyTorch's kernel asks C++ whether a view shares the memory of `out`, and C++ cannot tell."""
    product = aten.matmul.default.decompose(x, y)
    if product.dtype != out.dtype:
        raise RuntimeError(
            f"Expected out tensor to have dtype {product.dtype}, but got {out.dtype} instead"
        )
    return call(aten.clone.out, product, out=out)
