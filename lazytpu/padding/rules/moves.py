"""How the ops that make or move elements are padded."""

from collections.abc import Sequence
from typing import Any

import torch

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir.instructions import CONSTANT, Instruction
from lazytpu.padding.dims import Dim, Dims, Variable, variables_in
from lazytpu.padding.rules.axes import resized
from lazytpu.padding.rules.padder import Padder, pads, unchanged


def _sides(p: Padder, x: Instruction) -> tuple[Dims, Dims]:
    return p.dims(x.operands[0]), p.dims(x.results[0])


def _along(x: Value, axis: int, start: Any) -> list[Any]:
    return [start if other == axis else 0 for other in range(x.rank)]


def _stretched(x: Value, axis: int, length: int) -> list[int]:
    return [length if other == axis else size for other, size in enumerate(x.shape)]


@pads(CONSTANT)
def constant(p: Padder, x: Instruction, elements: bytes | Variable) -> Any:
    type_ = p.module.types[x.results[0]]
    if not variables_in([elements], type_.shape):
        return unchanged(p, x, elements=elements)
    if not type_.shape and isinstance(elements, Variable):
        return p.axes.scalar(elements, type_.dtype)
    return p.axes.unpacked(p.table(elements, type_), type_.shape, range(len(type_.shape)))


@pads("stablehlo.iota")
def iota(p: Padder, x: Instruction, dim: int) -> Value:
    (shape, dtype), along = p.type_of(x.results[0]), p.dims(x.results[0])[dim]
    if p.axes.is_packed(along):
        return p.b.iota(shape, dim, dtype)
    return p.b.broadcast(p.axes.positions(along).to(dtype), shape, [dim])


@pads("stablehlo.broadcast_in_dim")
def broadcast(p: Padder, x: Instruction, value: Value, dims: Sequence[int]) -> Value:
    return p.b.broadcast(value, p.type_of(x.results[0]).shape, dims)


@pads("stablehlo.transpose")
def transpose(p: Padder, x: Instruction, value: Value, dims: Sequence[int]) -> Value:
    return hlo.transpose(value, dims)


@pads("stablehlo.bitcast_convert")
def bitcast(p: Padder, x: Instruction, value: Value) -> Any:
    longer, shorter = sorted(_sides(p, x), key=len, reverse=True)
    p.require_fixed(x, longer[len(shorter) :])
    return unchanged(p, x, value)


@pads("stablehlo.reshape")
def reshape(p: Padder, x: Instruction, value: Value) -> Value:
    axes, result = p.axes, p.type_of(x.results[0])
    if result.numel == 0:
        return p.b.full(result.shape, 0, result.dtype)
    outer, before, after, inner = axes.factoring.differing(*_sides(p, x))
    if before or after:
        value = hlo.reshape(value, [axes.extent(*part) for part in (outer, before, inner)])
        if axes.is_packed(*before) and axes.is_packed(*after):
            value = resized(value, 1, axes.extent(*after))
        else:
            value = hlo.take(value, axes.slots(axes.positions(*after), *before), 1)
    return hlo.reshape(value, result.shape)


def _cut(p: Padder, value: Value, axis: int, start: Any, size: Dim) -> Value:
    """From a packed axis, the `size` elements from `start`, with room for their padding."""
    length = p.axes.extent(size)
    if isinstance(start, int):
        value = resized(value, axis, max(value.shape[axis], start + length))
    elif isinstance(size, Variable):  # or XLA would move a start near the end
        value = resized(value, axis, value.shape[axis] + length)
    return hlo.slice_at(value, _along(value, axis, start), _stretched(value, axis, length))


@pads("stablehlo.slice")
def slice_(p: Padder, x: Instruction, value: Value, starts: Dims, steps: Dims) -> Value:
    axes, (before, after) = p.axes, _sides(p, x)
    for axis, (start, step) in enumerate(zip(starts, steps, strict=True)):
        if before[axis] == after[axis]:
            continue
        if step == 1 and axes.is_packed(before[axis]) and axes.is_packed(after[axis]):
            value = _cut(p, value, axis, axes.size(start), after[axis])
        elif isinstance(start, int) and isinstance(step, int) and axes.is_packed(before[axis]):
            limit = start + max((axes.extent(after[axis]) - 1) * step + 1, 0)
            value = resized(value, axis, max(value.shape[axis], limit))
            value = axes.unpacked(hlo.narrow(value, axis, start, limit, step), after, [axis])
        else:
            index = axes.positions(after[axis]) * axes.size(step) + axes.size(start)
            value = hlo.take(value, axes.slots(index, before[axis]), axis)
    return value


def _clamped(p: Padder, start: Value, whole: Dim, part: Dim) -> Value:
    """As XLA would clamp it, were there no padding."""
    room = p.axes.size(whole) - p.axes.size(part)
    return hlo.clamp(start, 0, p.b.value(room, start.dtype))


@pads("stablehlo.dynamic_slice")
def dynamic_slice(p: Padder, x: Instruction, value: Value, *starts: Value) -> Value:
    before, after = _sides(p, x)
    for axis, start in enumerate(starts):
        if before[axis] != after[axis]:
            start = _clamped(p, start, before[axis], after[axis])
            value = _cut(p, p.axes.packed(value, before, [axis]), axis, start, after[axis])
            value = p.axes.unpacked(value, after, [axis])
    return value


@pads("stablehlo.dynamic_update_slice")
def dynamic_update(p: Padder, x: Instruction, value: Value, update: Value, *starts: Value) -> Value:
    axes, whole, part = p.axes, p.dims(x.operands[0]), p.dims(x.operands[1])
    changed = [axis for axis in range(value.rank) if whole[axis] != part[axis]]
    at = [_clamped(p, s, whole[i], part[i]) if i in changed else 0 for i, s in enumerate(starts)]
    value, update = axes.packed(value, whole, changed), axes.packed(update, part, changed)
    ragged = [axis for axis in changed if isinstance(part[axis], Variable)]
    for axis in ragged:
        value = resized(value, axis, value.shape[axis] + update.shape[axis])
    for axis in ragged:  # the update's padding must leave what lies under it
        inside = p.b.iota(update.shape, axis) < axes.size(part[axis])
        update = hlo.where(inside, update, hlo.slice_at(value, at, update.shape))
    return axes.unpacked(hlo.update_at(value, update, at), whole, changed)


@pads("stablehlo.concatenate")
def concatenate(p: Padder, x: Instruction, *parts: Value, dim: int) -> Value:
    axes, result = p.axes, p.dims(x.results[0])
    sizes = [p.dims(id_)[dim] for id_ in x.operands]
    parts = tuple(
        axes.packed(v, p.dims(id_), [dim]) for v, id_ in zip(parts, x.operands, strict=True)
    )
    if not variables_in(sizes[:-1]):
        return axes.unpacked(hlo.concatenate(parts, dim), result, [dim])
    # Each part overwrites the padding of the one before.
    spare = max([0, *(axes.extent(size) for size in variables_in(sizes[1:]))])
    longest = max(part.shape[dim] for part in parts)
    joined = resized(parts[0], dim, max(axes.extent(result[dim]), longest) + spare)
    start = axes.size(sizes[0])
    for part, size in zip(parts[1:], sizes[1:], strict=True):
        joined, start = (
            hlo.update_at(joined, part, _along(part, dim, start)),
            start + axes.size(size),
        )
    return axes.unpacked(joined, result, [dim])


@pads("stablehlo.pad")
def pad(p: Padder, x: Instruction, value: Value, fill: Value, low: Dims, between: Dims) -> Value:
    axes, (before, after) = p.axes, _sides(p, x)
    if value.numel == 0:
        return p.b.broadcast(fill, p.type_of(x.results[0]).shape)
    for axis, (shift, gap) in enumerate(zip(low, between, strict=True)):
        if (before[axis], 0, 0) == (after[axis], shift, gap):
            continue
        if isinstance(shift, int) and isinstance(gap, int):
            value = axes.packed(value, before, [axis])
            if isinstance(before[axis], Variable):
                inside = p.b.iota(value.shape, axis) < axes.size(before[axis])
                value = hlo.where(inside, value, fill)
            reach = shift + (value.shape[axis] - 1) * (gap + 1) + 1
            value = hlo.pad_dim(value, axis, shift, axes.extent(after[axis]) - reach, gap, fill)
            value = axes.unpacked(value, after, [axis])
        else:
            offset, pitch = axes.positions(after[axis]) - axes.size(shift), axes.size(gap) + 1
            index = offset / pitch
            inside = (offset >= 0) & (offset % pitch == 0) & (index < axes.size(before[axis]))
            value = hlo.take(value, axes.slots(index, before[axis]), axis)
            value = hlo.where(p.b.broadcast(inside, value.shape, [axis]), value, fill)
    return value


@pads("stablehlo.reverse")
def reverse(p: Padder, x: Instruction, value: Value, dims: Sequence[int]) -> Value:
    axes, shape = p.axes, p.dims(x.results[0])
    for axis in dims:
        if isinstance(shape[axis], Variable):
            index = axes.size(shape[axis]) - 1 - axes.positions(shape[axis])
            value = hlo.take(value, axes.slots(index, shape[axis]), axis)
    return hlo.reverse(value, [axis for axis in dims if isinstance(shape[axis], int)])


def _columns(p: Padder, x: Instruction, coordinates: Value) -> list[Value]:
    """One index for each indexed dimension."""
    p.require_fixed(x, p.dims(x.operands[1])[-1:])
    last = coordinates.rank - 1
    return [hlo.narrow(coordinates, last, i, i + 1) for i in range(coordinates.shape[last])]


@pads("stablehlo.gather")
def gather(p: Padder, x: Instruction, value: Value, coordinates: Value, **attributes: Any) -> Any:
    indexed = [p.dims(x.operands[0])[axis] for axis in attributes["dims"]]
    columns = _columns(p, x, coordinates)
    if variables_in(indexed):
        pairs = zip(columns, indexed, strict=True)
        slots = [p.axes.slots(_clamped(p, column, dim, 1), dim) for column, dim in pairs]
        coordinates = hlo.concatenate(slots, coordinates.rank - 1)
    return unchanged(p, x, value, coordinates, **attributes)


@pads("stablehlo.scatter")
def scatter(
    p: Padder, x: Instruction, value: Value, coordinates: Value, updates: Value, **attributes: Any
) -> Any:
    """XLA drops an update whose index is negative, so that is what each padded one gets."""
    axes, last = p.axes, coordinates.rank - 1
    indexed = [p.dims(x.operands[0])[axis] for axis in attributes["dims"]]
    columns = _columns(p, x, coordinates)
    if variables_in(indexed):
        for i, dim in enumerate(indexed):
            inside = (columns[i] >= 0) & (columns[i].to(torch.int32) < axes.size(dim))
            columns[i] = hlo.where(inside, axes.slots(columns[i], dim), -1)
        coordinates = hlo.concatenate(columns, last)
    coordinates = axes.masked(coordinates, p.dims(x.operands[1]), range(last), -1)
    return unchanged(p, x, value, coordinates, updates, **attributes)
