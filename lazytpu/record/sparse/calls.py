"""Serves a call that takes or makes a sparse tensor on the device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from lazytpu.lowering.registry import Unsupported, import_all
from lazytpu.record import arguments, fallback, mutation
from lazytpu.record.dispatch_table import DispatchEntry
from lazytpu.record.sparse import entries, table
from lazytpu.record.sparse.entries import COO, is_sparse
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE

_Key = torch._C.DispatchKey
#: PyTorch's kernels for these touch only metadata, or are dense ops on the indices and values. Any
#: other may read their memory, and must never get a tensor on the device.
_PORTABLE = """
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors empty empty_like zeros
    sparse_dim dense_dim _dimI _dimV _nnz is_coalesced _coalesced _indices _values indices values
    crow_indices col_indices ccol_indices row_indices
    resize sparse_resize sparse_resize_and_clear resize_as_sparse
    clone copy copy_sparse_to_sparse zero fill normal
    cat narrow_copy permute unsqueeze view_as_real view_as_complex _sparse_broadcast_to
    sum any norm native_norm div floor_divide pow threshold_backward
    abs angle asin asinh atan atanh ceil _conj_physical conj_physical deg2rad erf erfinv expm1 floor
    frac isinf isnan isneginf isposinf log1p nan_to_num neg rad2deg relu round sgn sign signbit sin
    sinh sqrt tan tanh trunc
"""
_COMPOSITES = (_Key.CompositeExplicitAutograd, _Key.CompositeImplicitAutograd)
_MOVES = ("copy", "copy_sparse_to_sparse", "_to_copy", "empty_like", "resize_as_sparse")


def run(func: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    operands = arguments.tensors_in(args, *kwargs.values())
    layouts = [x.layout for x in operands if is_sparse(x)] or [kwargs.get("layout") or COO]
    if _stem(func) not in _MOVES:
        for x in operands:
            if x.device.type != DEVICE_TYPE and (x.dim() or is_sparse(x)):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {DEVICE} and {x.device}!"
                )
    key = _Key.SparseCPU if set(layouts) == {COO} else _Key.SparseCsrCPU
    try:
        return _kernel(func, key)(*args, **kwargs)
    except Unsupported as error:
        reason = f"its kernel for sparse tensors does not cover {error}"
    return fallback.run_on_cpu(_entry(func), args, kwargs, reason)


_entry = functools.cache(DispatchEntry)


def have_been_made() -> bool:
    return _kernel.cache_info().currsize > 0


def _stem(func: OpOverload) -> str:
    return func.overloadpacket.__name__.removesuffix("_")


@functools.cache
def _kernel(func: OpOverload, key: Any) -> Callable[..., Any]:
    import_all(__package__)
    if func in table.kernels:
        return table.kernels[func]
    entry, twin = _entry(func), mutation.functional_twin(func)
    if twin in table.kernels:
        return functools.partial(_write_result, entry, table.kernels[twin])
    if entry.has_kernel(key.name):
        if _stem(func) in _PORTABLE.split():
            return functools.partial(func._op_dk, key)
    elif composite := next((x for x in _COMPOSITES if entry.has_kernel(x.name)), None):
        return functools.partial(func._op_dk, composite)
    return lambda *args, **kwargs: fallback.run_on_cpu(
        entry, args, kwargs, "it has no kernel for sparse tensors"
    )


def _write_result(
    entry: DispatchEntry, compute: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> torch.Tensor:
    target = kwargs.pop(entry.outs[0]) if entry.outs else args[0]
    result = compute(*args, **kwargs)
    mutation.check_castable(result.dtype, target.dtype)
    result = result if is_sparse(target) else result.to_dense()
    if result.layout != target.layout:
        raise RuntimeError(f"{entry.name} cannot write a {result.layout} result to {target.layout}")
    if not entry.outs and result.shape != target.shape:
        raise mutation.shape_mismatch(target.shape, result.shape)
    if is_sparse(target):
        entries.overwrite(target, result)
        return target
    return (target.resize_(result.shape) if entry.outs else target).copy_(result)
