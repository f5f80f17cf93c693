"""Reductions over whole dimensions and over sliding windows."""

import builtins
from collections.abc import Callable, Iterable, Sequence

import torch

from lazytpu.hlo import halves
from lazytpu.hlo.shapes import reshape
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import TensorType, dtypes
from lazytpu.ir.instructions import Block

Combiner = Callable[..., Value | Sequence[Value]]


def _without(x: Value, dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for dim, size in enumerate(x.shape) if dim not in dims)


def _reduce_with(name: str, x: Value, init: Operand, dims: Iterable[int], keepdim: bool) -> Value:
    dims = sorted(dims)
    if not dims:
        return x
    start = x.builder.value(init, x.dtype)
    type_, applies = TensorType(_without(x, dims), x.dtype), f"stablehlo.{name}"
    result = x.builder.emit("stablehlo.reduce", [x, start], type_, dims=(*dims,), applies=applies)
    kept = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return reshape(result, kept) if keepdim else result


def sum(x: Value, dims: Iterable[int], keepdim: bool = False) -> Value:
    return _reduce_with("or" if x.dtype == torch.bool else "add", x, 0, dims, keepdim)


def prod(x: Value, dims: Iterable[int], keepdim: bool = False) -> Value:
    return _reduce_with("and" if x.dtype == torch.bool else "multiply", x, 1, dims, keepdim)


def _extreme(name: str, x: Value, dims: Sequence[int], keepdim: bool) -> Value:
    def over(y: Value) -> Value:
        worst = dtypes.lowest(y.dtype) if name == "maximum" else dtypes.highest(y.dtype)
        return _reduce_with(name, y, worst, dims, keepdim)

    if not (dims and halves.is_needed(x, name)):
        return over(x)
    kept = [dim for dim in range(x.rank) if keepdim or dim not in dims]
    return halves.extreme(name, [x], over, lambda best: [x.builder.broadcast(best, x.shape, kept)])


def amax(x: Value, dims: Iterable[int], keepdim: bool = False) -> Value:
    return _extreme("maximum", x, list(dims), keepdim)


def amin(x: Value, dims: Iterable[int], keepdim: bool = False) -> Value:
    return _extreme("minimum", x, list(dims), keepdim)


def any(x: Value, dims: Iterable[int], keepdim: bool = False) -> Value:
    return _reduce_with("or", x.to(torch.bool), False, dims, keepdim)


def all(x: Value, dims: Iterable[int], keepdim: bool = False) -> Value:
    return _reduce_with("and", x.to(torch.bool), True, dims, keepdim)


def _operands_and_region(
    xs: Sequence[Value], inits: Sequence[Operand], combine: Combiner
) -> tuple[list[Value], list[Block]]:
    b = xs[0].builder
    starts = [b.value(init, x.dtype) for x, init in zip(xs, inits, strict=True)]
    return [*xs, *starts], [b.region([start.type for start in starts] * 2, combine)]


def reduce(
    xs: Sequence[Value], inits: Sequence[Operand], dims: Iterable[int], combine: Combiner
) -> list[Value]:
    """Reduces several values together, with `combine(*left, *right)` on scalars."""
    dims = sorted(dims)
    operands, regions = _operands_and_region(xs, inits, combine)
    results = [TensorType(_without(x, dims), x.dtype) for x in xs]
    return xs[0].builder.add("stablehlo.reduce", operands, results, regions, dims=tuple(dims))


def window_count(size: int, window: int, stride: int, padding: Sequence[int], dilation: int) -> int:
    """How many times a window fits along a dimension."""
    return max((size + builtins.sum(padding) - (window - 1) * dilation - 1) // stride + 1, 0)


def reduce_window(
    xs: Sequence[Value],
    inits: Sequence[Operand],
    combine: Combiner,
    window: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Sequence[tuple[int, int]] | None = None,
    dilations: Sequence[int] | None = None,
) -> list[Value]:
    """Each geometry argument has an element for every dimension. Padding holds the init value."""
    rank = xs[0].rank
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    padding = padding or [(0, 0)] * rank
    shape = tuple(map(window_count, xs[0].shape, window, strides, padding, dilations))
    operands, regions = _operands_and_region(xs, inits, combine)
    return xs[0].builder.add(
        "stablehlo.reduce_window",
        operands,
        [TensorType(shape, x.dtype) for x in xs],
        regions,
        window=tuple(window),
        strides=tuple(strides),
        dilations=tuple(dilations),
        padding=tuple(map(tuple, padding)),
    )
