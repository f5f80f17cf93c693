"""How the ops that combine many elements are padded: they get their identity in the padding."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from lazytpu import hlo
from lazytpu.hlo.value import Operand, Value
from lazytpu.ir.instructions import FOREIGN, Instruction, Module
from lazytpu.padding.dims import Dims, Variable, variables_in
from lazytpu.padding.modules import RUNNING, WHOLE
from lazytpu.padding.rules.axes import resized
from lazytpu.padding.rules.padder import Padder, pads, unchanged


def _filled(p: Padder, value: Value, dims: Dims, axes: Sequence[int], fill: Operand) -> Value:
    """Packed along these axes, with `fill` after the elements."""
    value = p.axes.packed(value, dims, axes)
    for axis in axes:
        if isinstance(dims[axis], Variable):
            value = hlo.where(p.b.iota(value.shape, axis) < p.axes.size(dims[axis]), value, fill)
    return value


@pads("stablehlo.reduce")
def reduce(p: Padder, x: Instruction, *operands: Value, **attributes: Any) -> Any:
    values, starts = operands[: len(x.results)], operands[len(x.results) :]
    shape, axes = p.dims(x.operands[0]), attributes["dims"]
    masked = [p.axes.masked(v, shape, axes, start) for v, start in zip(values, starts, strict=True)]
    return unchanged(p, x, *masked, *starts, **attributes)


@pads("stablehlo.dot_general")
def dot(p: Padder, x: Instruction, *operands: Value, **attributes: Any) -> Any:
    """Both sides, since zero times NaN is NaN."""
    sides = zip(operands, x.operands, attributes["contract"], strict=True)
    masked = [_zeroed(p, value, p.dims(id_), axes) for value, id_, axes in sides]
    return unchanged(p, x, *masked, **attributes)


@pads("chlo.ragged_dot")
def ragged_dot(
    p: Padder, x: Instruction, rows: Value, other: Value, sizes: Value, **attributes: Any
) -> Value:
    """The groups count rows from the first, so the rows are packed."""
    left, right, groups = map(p.dims, x.operands)
    p.require_fixed(x, groups, left[1:], right[other.rank == 2 :])
    rows = _filled(p, rows, left, [0], 0)
    other = _filled(p, other, right, [0], 0)
    (result,) = unchanged(p, x, rows, other, sizes, **attributes)
    return p.axes.unpacked(result, p.dims(x.results[0]), [0])


def _zeroed(p: Padder, value: Value, dims: Dims, axes: Sequence[int]) -> Value:
    """A matrix is masked alike for all of its products, so that XLA keeps one copy of it."""
    if value.rank != 2:
        return p.axes.masked(value, dims, axes, 0)
    if value.made_by and value.made_by[0] == "transpose":
        mirrored = _zeroed(p, value.made_by[1], dims[::-1], [1 - axis for axis in axes])
        return hlo.transpose(mirrored, (1, 0))
    summed = [axis for axis in (0, 1) if axis in axes or dims[axis] in p.axes.summed]
    return p.axes.masked(value, dims, summed, 0)


def summed_in_matrices(modules: Iterable[Module]) -> set[Variable]:
    """The sizes that a product of matrices sums over, as a weight's gradient does the batch."""
    return {
        dim
        for module in modules
        for x in module.walk()
        if x.name == "stablehlo.dot_general" and len(dims := module.types[x.operands[0]].shape) == 2
        for dim in variables_in(dims[axis] for axis in x.attributes["contract"][0])
    }


def _high(length: int, low: int, window: int, stride: int, dilation: int, count: int) -> int:
    """The padding at the end with which a window fits `count` times."""
    return (count - 1) * stride + (window - 1) * dilation + 1 - length - low


@pads("stablehlo.reduce_window")
def reduce_window(p: Padder, x: Instruction, *operands: Value, **given: Any) -> Any:
    values, starts = operands[: len(x.results)], operands[len(x.results) :]
    before, after = p.dims(x.operands[0]), p.dims(x.results[0])
    window, padding, changed = list(given["window"]), [], []
    for axis, (low, stride) in enumerate(zip(given["padding"], given["strides"], strict=True)):
        length, count = values[0].shape[axis], p.axes.extent(after[axis])
        if window[axis] in (RUNNING, WHOLE):
            window[axis], low = length, length - 1 if window[axis] == RUNNING else 0
        if (window[axis], low, stride, before[axis]) != (1, 0, 1, after[axis]):
            changed.append(axis)
        padding.append(
            (low, _high(length, low, window[axis], stride, given["dilations"][axis], count))
        )
    filled = [
        _filled(p, v, before, changed, start) for v, start in zip(values, starts, strict=True)
    ]
    for axis, (low, high) in enumerate(padding):
        if high < 0:  # XLA's CPU back end takes no negative padding here
            filled = [resized(value, axis, max(value.shape[axis] + high, 0)) for value in filled]
            padding[axis] = (low, 0)
    attributes = given | {"window": tuple(window), "padding": tuple(padding)}
    results = unchanged(p, x, *filled, *starts, **attributes)
    return [p.axes.unpacked(result, after, changed) for result in results]


@pads("stablehlo.convolution")
def convolution(p: Padder, x: Instruction, image: Value, kernel: Value, **given: Any) -> Value:
    (image_dims, kernel_dims), after = map(p.dims, x.operands), p.dims(x.results[0])
    if given["feature_groups"] > 1:
        p.require_fixed(x, image_dims[-1:], kernel_dims[-2:])
    if given["batch_groups"] > 1:
        p.require_fixed(x, image_dims[:1], kernel_dims[-1:], after[:1])
    space, last = range(1, image.rank - 1), image.rank - 1
    image = p.axes.masked(_filled(p, image, image_dims, space, 0), image_dims, [last], 0)
    kernel = _filled(p, kernel, kernel_dims, range(len(space)), 0)
    kernel = p.axes.masked(kernel, kernel_dims, [last - 1], 0)
    padding = []
    for i, low in enumerate(given["padding"]):
        length = (image.shape[i + 1] - 1) * given["input_dilation"][i] + 1
        window = kernel.shape[i], given["strides"][i], given["kernel_dilation"][i]
        padding.append((low, _high(length, low, *window, p.axes.extent(after[i + 1]))))
    (result,) = unchanged(p, x, image, kernel, **given | {"padding": tuple(padding)})
    return p.axes.unpacked(result, after, space)


@pads("stablehlo.sort")
def sort(p: Padder, x: Instruction, *values: Value, dim: int) -> Any:
    """A further key sends the padding to the end."""
    dims, (comparator,) = p.dims(x.results[0]), x.regions
    valid = p.axes.valid(dims, [dim], values[0].shape)
    if valid is None:
        return unchanged(p, x, *values, dim=dim)
    p.require_closed(x, comparator)

    def before(first: Value, second: Value, *pairs: Value) -> Value:
        return first & (~second | p.run(comparator, pairs)[0])

    _, *ordered = hlo.sort([valid, *values], dim, before)
    return [p.axes.unpacked(value, dims, [dim]) for value in ordered]


@pads("chlo.top_k")
def top_k(p: Padder, x: Instruction, value: Value) -> Any:
    """A negative NaN ranks last, and of equals the first wins."""
    after, last = p.dims(x.results[0]), value.rank - 1
    k, dims = p.axes.extent(after[last]), p.dims(x.operands[0])
    value = _filled(p, value, dims, [last], -math.nan)
    value = hlo.pad_dim(value, last, 0, max(k - value.shape[last], 0), fill=-math.nan)
    return [p.axes.unpacked(result, after, [last]) for result in hlo.top_k(value, k)]


def _matrices(p: Padder, value: Value, dims: Dims) -> Value:
    """Packed, with the identity matrix in the padding, so that factors and solutions are kept."""
    rows, columns = value.rank - 2, value.rank - 1
    if not isinstance(dims[rows], Variable):
        return value
    diagonal = p.b.iota(value.shape, rows) == p.b.iota(value.shape, columns)
    return _filled(p, value, dims, [rows, columns], diagonal.to(value.dtype))


@pads("stablehlo.cholesky")
def cholesky(p: Padder, x: Instruction, value: Value) -> Value:
    dims = p.dims(x.results[0])
    (factor,) = unchanged(p, x, _matrices(p, value, dims))
    return p.axes.unpacked(factor, dims, [value.rank - 2, value.rank - 1])


@pads("stablehlo.triangular_solve")
def triangular_solve(p: Padder, x: Instruction, a: Value, rhs: Value, **attributes: Any) -> Value:
    dims, rows = p.dims(x.results[0]), [a.rank - 2]
    a, rhs = _matrices(p, a, p.dims(x.operands[0])), _filled(p, rhs, dims, rows, 0)
    return p.axes.unpacked(unchanged(p, x, a, rhs, **attributes)[0], dims, rows)


@pads("stablehlo.fft")
def fft(p: Padder, x: Instruction, value: Value, **attributes: Any) -> Any:
    before = p.dims(x.operands[0])
    p.require_fixed(x, before[-1:], p.dims(x.results[0])[-1:])
    # Some libraries transform two real lines as one complex line, which would spread a NaN.
    return unchanged(p, x, p.axes.masked(value, before, range(value.rank - 1), 0), **attributes)


@pads("stablehlo.custom_call", FOREIGN)
def opaque(p: Padder, x: Instruction, *operands: Value, **attributes: Any) -> Any:
    """What it does to padding is not known."""
    p.require_fixed(x, *map(p.dims, (*x.operands, *x.results)))
    return unchanged(p, x, *operands, **attributes)
