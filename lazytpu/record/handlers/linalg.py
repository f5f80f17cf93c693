"""Linear algebra calls that are recorded with other arguments than they came with."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload

from lazytpu.lowering.registry import aten
from lazytpu.record.dispatch import call, route_for
from lazytpu.record.routes import handler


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
    route = route_for(func)
    return route.record(route, (a.mT,), {})


for _op in (aten._linalg_det, aten._linalg_slogdet):
    handler(_op.default)(functools.partial(_determinant, _op.default))
