"""`gather`, and the `scatter` and `index_` ops that write or reduce along one dimension."""

from collections.abc import Callable

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import dtypes
from lazytpu.ir.numbers import Number
from lazytpu.lowering.arguments import checked_along, fill_value
from lazytpu.lowering.context import Context
from lazytpu.lowering.math import lines
from lazytpu.lowering.ops.indexing import add
from lazytpu.lowering.promotion import wide
from lazytpu.lowering.registry import aten, rule

Writer = Callable[[Value, Value, hlo.Combine | None], Value]
"""Puts updates into a target, at places that it knows."""


def _multiply(a: Value, c: Value) -> Value:
    return a & c if a.dtype == torch.bool else a * c


_REDUCTIONS: dict[str, tuple[hlo.Combine, Callable[[torch.dtype], Operand]]] = {
    "sum": (add, lambda _: 0),
    "mean": (add, lambda _: 0),
    "prod": (_multiply, lambda _: 1),
    "amax": (hlo.maximum, dtypes.lowest),
    "amin": (hlo.minimum, dtypes.highest),
}
_OTHER_NAMES = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}


def _reduce_into(write: Writer, x: Value, source: Value, how: str, include_self: bool) -> Value:
    b, x = x.builder, wide(x)
    combine, identity = _REDUCTIONS[_OTHER_NAMES.get(how, how)]
    if not include_self:
        x = write(x, b.value(identity(x.dtype), x.dtype), None)
    total = write(x, source, combine)
    if how != "mean" or x.dtype == torch.bool:
        return total
    counts = write(b.full(x.shape, include_self, torch.int32), b.constant(1, torch.int32), add)
    counts = hlo.maximum(counts, 1)
    if dtypes.is_inexact(x.dtype):
        return total / counts.to(x.dtype)
    total = total.to(torch.promote_types(x.dtype, counts.dtype))
    counts = counts.to(total.dtype)
    return total / counts - (total % counts < 0).to(total.dtype)  # rounded down


def _corner(x: Value, index: Value, dim: int) -> Value:
    """The lines of `x` that the index has too."""
    limits = [x.shape[dim] if d == dim else size for d, size in enumerate(index.shape)]
    return hlo.slice(x, [0] * x.rank, limits)


@rule(aten.gather.default)
def gather(b: Context, x: Value, dim: int, index: Value) -> Value:
    if index.numel == 0:
        return b.full(index.shape, 0, x.dtype)
    x, dim = lines.with_dim(x, dim)
    index = checked_along(b, lines.with_dim(index, 0)[0], x, dim, RuntimeError)
    return hlo.reshape(hlo.gather_along(_corner(x, index, dim), index, dim), b.result.shape)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(
    b: Context, x: Value, dim: int, index: Value, source: Operand, *, reduce: str | None = None
) -> Value:
    return scatter_reduce(b, x, dim, index, source, reduce)


@rule(aten.scatter_add.default)
def scatter_add(b: Context, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter_reduce(b, x, dim, index, source, "sum")


@rule(aten.scatter_reduce.two)
def scatter_reduce(
    b: Context,
    x: Value,
    dim: int,
    index: Value,
    source: Operand,
    how: str | None,
    *,
    include_self: bool = True,
) -> Value:
    if index.numel == 0:
        return x
    x, dim = lines.with_dim(x, dim)
    index = checked_along(b, lines.with_dim(index, 0)[0], x, dim, RuntimeError)
    source = fill_value(b, source, x.dtype)
    if source.rank:
        source = hlo.slice(source, [0] * x.rank, index.shape)

    def write(target: Value, updates: Value, combine: hlo.Combine | None) -> Value:
        part = hlo.scatter_along(_corner(target, index, dim), index, dim, updates, combine)
        return hlo.update_at(target, part, [0] * x.rank)

    result = _reduce_into(write, x, source, how, include_self) if how else write(x, source, None)
    return hlo.reshape(result, b.result.shape)


def _slice_writer(
    b: Context, x: Value, dim: int, index: Value, source: Value, error: type[Exception] = IndexError
) -> Writer:
    line, at = lines.with_dim(x, dim)
    wanted = (*line.shape[:at], index.numel, *line.shape[at + 1 :])
    if index.rank > 1 or (source.shape or (1,), source.dtype) != (wanted, x.dtype):
        raise RuntimeError(
            f"{b.op.name}: expected a vector of indices and a source of {x.dtype} with shape "
            f"{list(wanted)}, but got {index.type} and {source.type}"
        )
    checked = checked_along(b, lines.flat(index), line, at, error)

    def write(target: Value, updates: Value, combine: hlo.Combine | None) -> Value:
        target = hlo.reshape(target, line.shape)
        return hlo.reshape(hlo.scatter(target, [checked], [at], updates, combine, at), x.shape)

    return write


@rule(aten.index_copy.default)
def index_copy(b: Context, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _slice_writer(b, x, dim, index, source)(x, source, None)


@rule(aten.index_add.default)
def index_add(
    b: Context, x: Value, dim: int, index: Value, source: Value, *, alpha: Number
) -> Value:
    # The CPU leaves the usual cases to scatter_add, which has another exception.
    outer = x.rank > 1 and dim % x.rank in (0, x.rank - 1)
    usual = outer and index.dtype == torch.int64 and alpha.equals_constant(1)
    write = _slice_writer(b, x, dim, index, source, RuntimeError if usual else IndexError)
    source = wide(source)
    if not alpha.equals_constant(1):
        source = _multiply(source, b.value(alpha, source.dtype))
    return write(wide(x), source, add)


@rule(aten.index_reduce.default)
def index_reduce(
    b: Context, x: Value, dim: int, index: Value, source: Value, how: str, *, include_self: bool
) -> Value:
    return _reduce_into(_slice_writer(b, x, dim, index, source), x, source, how, include_self)
