"""Ops whose `alpha`, `beta` or `value` is a device tensor, written as ops on tensors."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload

from lazytpu.ir import dtypes
from lazytpu.record.arguments import tensors_in
from lazytpu.record.dispatch_table import Kwargs
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor

#: The argument that each op's scalar multiplies.
_SCALED = {
    **dict.fromkeys(("add", "sub", "subtract"), "other"),
    **dict.fromkeys(("addcmul", "addcdiv"), "tensor1"),
    "rsub": "self",
}
_PRODUCTS = ("addmm", "addmv", "addr", "addbmm", "baddbmm")


def call(func: OpOverload, named: Kwargs, scalars: dict[str, LazyTPUTensor]) -> Any:
    """`NotImplemented` if the scalars must be read. They take the place of those in `named`."""
    stem = func.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")
    is_ours = all(isinstance(x, LazyTPUTensor) for x in tensors_in(*named.values()))
    if not is_ours or torch._C._is_tracing() or not scalars.keys() <= {"alpha", "beta", "value"}:
        return NotImplemented
    if stem in _SCALED:
        return _pointwise(func, stem, named, *next(iter(scalars.items())))
    if stem in _PRODUCTS and func._overloadname in ("default", "out"):
        return _product(getattr(torch, stem), func._schema.is_mutable, named | scalars)
    return NotImplemented


def _pointwise(func: OpOverload, stem: str, named: Kwargs, key: str, scalar: torch.Tensor) -> Any:
    """The op itself, on an operand that is scaled first. So it makes its own checks."""
    is_list, scaled = type(named["self"]) is list, _SCALED[stem]
    names = [name for name in named if name not in (key, "out")]
    count = len(named["self"]) if is_list else 1
    columns = [named[n] if type(named[n]) is list else [named[n]] * count for n in names]
    if {*map(len, columns)} != {count}:
        return NotImplemented
    if is_list and func._overloadname == "Tensor":  # one `other` for all of the list
        if named[scaled].dim():
            return NotImplemented
        func = func.overloadpacket.List
    rows, index = [*zip(*columns, strict=True)], names.index(scaled)
    types = [_result_type(stem, row, row[index], scalar) for row in rows]
    if None in types:
        return NotImplemented
    products = [
        _times(row[index], scalar, dtype) for row, dtype in zip(rows, types, strict=True) if dtype
    ]
    given = named | {key: 1, scaled: products if is_list else products[0]}
    result = func(given.pop("self"), **given)
    if func._schema.is_mutable:
        return result
    return [*map(_cast, result, types)] if is_list else _cast(result, types[0])


def _result_type(stem: str, row: Any, scaled: Any, scalar: torch.Tensor) -> torch.dtype | None:
    """None where eager PyTorch may raise or cast, as it would not once `scaled` is scaled."""
    tensors = tensors_in(row)
    largest = max(tensors, key=torch.Tensor.dim)
    dtype = functools.reduce(torch.promote_types, (torch.result_type(largest, x) for x in row))
    own = torch.result_type(scaled, scaled)
    if (own == torch.bool and stem != "add") or (stem == "addcdiv" and not dtypes.is_inexact(own)):
        return None
    is_cast = stem.startswith("addc") and torch.is_autocast_enabled(DEVICE_TYPE)
    if is_cast and any(not x.dim() and x.dtype != dtype for x in tensors):
        return None
    fits = dtypes.is_inexact(dtype) or torch.promote_types(scalar.dtype, dtype) == dtype
    return dtype if fits else None


def _product(function: Any, is_written: bool, named: Kwargs) -> Any:
    """`beta * self + alpha * (x @ y)`, rounded once."""
    alpha, beta, out = named.pop("alpha", 1), named.pop("beta", 1), named.pop("out", None)
    operands = [*named.values()]
    with torch.autocast(DEVICE_TYPE, enabled=False) if is_written else torch.no_grad():
        plain = function(*operands)  # for its errors and its dtype. It is never computed
    dtype, target = plain.dtype, operands[0] if out is None else out
    is_odd_write = is_written and (target.dtype, target.shape) != (dtype, plain.shape)
    if not dtypes.is_inexact(dtype) or is_odd_write or (out is not None and plain.requires_grad):
        return NotImplemented
    bias, x, y = (_cast(_cast(each, dtype), dtypes.widened(dtype)) for each in operands)
    with torch.autocast(DEVICE_TYPE, enabled=False):
        total = _times(function(bias.detach(), x, y, beta=0), alpha, x.dtype)
    # With a beta of zero the bias is not read, so a NaN in it does not spread.
    is_read = torch.as_tensor(beta != 0, device=bias.device)
    result = _cast(total + _times(torch.where(is_read, bias, 0), beta, x.dtype), dtype)
    return target.copy_(result) if is_written else result


def _times(x: Any, scalar: Any, dtype: torch.dtype) -> torch.Tensor:
    """In the precision in which an op on `dtype` computes."""
    wide = dtypes.widened(dtype)
    if not isinstance(scalar, torch.Tensor):
        return x * scalar
    factor = _cast(scalar, wide)
    if scalar.dtype == torch.float64 and wide == torch.float32:
        message = "value cannot be converted to type float without overflow"
        torch._assert_async(factor.isinf() == scalar.isinf(), message)
    if not isinstance(x, torch.Tensor):
        return factor * x
    x = _cast(_cast(x, dtype), wide)
    return _Scale.apply(x, factor.clone()) if x.requires_grad else x * factor


def _cast(x: torch.Tensor, dtype: Any) -> torch.Tensor:
    return x if x.dtype == dtype else x.to(dtype)


class _Scale(torch.autograd.Function):
    """`x * factor`. Like a number, the factor is no saved tensor, so backward can run twice."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return x * factor

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        return _Scale.apply(grad, ctx.factor), None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, _: Any) -> torch.Tensor:  # type: ignore[override]
        return tangent * ctx.factor
