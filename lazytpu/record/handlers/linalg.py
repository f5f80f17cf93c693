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
