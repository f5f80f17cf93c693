"""Ops that change only where a tensor looks: views, in-place views, `resize_` and `set_`."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from lazytpu.ir import Layout, primitives
from lazytpu.ir.types import contiguous_strides
from lazytpu.lowering.registry import aten
from lazytpu.record.dispatch_table import Args, DispatchEntry, Kwargs, handler
from lazytpu.record.host import is_observed, unobserved
from lazytpu.record.tensor import LazyTPUTensor, repoint, stand_in, wrap
from lazytpu.tape.storage import Ref, Storage
from lazytpu.tape.tape import state

#: They return an alias, though their schemas do not say so.
UNDECLARED_VIEWS = {aten._unsafe_view.default, aten.unsafe_split.Tensor}
UNDECLARED_VIEWS |= {aten.unsafe_split_with_sizes.default}
#: Their result's offset is not their input's plus a constant.
ABSOLUTE_VIEWS = {aten.as_strided.default, aten.as_strided_.default, aten.view.dtype}
ABSOLUTE_VIEWS |= {aten.view_as_real.default, aten.view_as_complex.default}
ALIASES = {aten.detach.default, aten.alias.default, aten.lift_fresh.default}

_META = torch.device("meta")
_inference_mode = torch.is_inference_mode_enabled


def alias(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
    base = args[0]
    if _inference_mode() and not base.is_inference():
        return _outside_inference_mode(entry, args, kwargs)
    return wrap(base._ref)


def view(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
    base = args[0]
    if _inference_mode() and not base.is_inference():
        return _outside_inference_mode(entry, args, kwargs)
    storage, layout, offset = base._ref
    key = [layout]
    for arg in args[1:]:
        key.append(tuple(arg) if type(arg) is list else arg)
    found = entry.cache.get((*key, *kwargs.items()) if kwargs else tuple(key))
    if found is None:
        full = (*key, *kwargs.items())
        found = entry.find(full) or entry.remember(full, _on_meta(entry, args, kwargs, 0))
    if type(found) is list:
        return [wrap((storage, part, offset + shift)) for part, shift in found]
    return wrap((storage, found[0], offset + found[1]))


def absolute_view(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
    base = args[0]
    if _inference_mode() and not base.is_inference():
        return _outside_inference_mode(entry, args, kwargs)
    return wrap(_moved(entry, args, kwargs))


def view_in_place(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
    repoint(args[0], _moved(entry, args, kwargs))
    return args[0]


def _outside_inference_mode(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Any:
    """A view of a normal tensor shares its version counter, and so must be normal too."""
    with torch.inference_mode(False):
        return entry.run(entry, args, kwargs)


def _on_meta(entry: DispatchEntry, args: Args, kwargs: Kwargs, offset: int) -> Any:
    """The layout and offset of the result, or a list of them."""
    layout = args[0]._ref[1]
    with unobserved() if is_observed() else contextlib.nullcontext():
        if offset or layout.conj or layout.neg:
            base = stand_in(layout, offset)
        else:  # the usual case, which each new length brings for every view
            base = torch.empty_strided(
                layout.shape, layout.strides, dtype=layout.dtype, device=_META
            )
        result = entry.func(base, *args[1:], **kwargs)
    if isinstance(result, torch.Tensor):
        return Layout.of(result), result.storage_offset()
    return [(Layout.of(part), part.storage_offset()) for part in result]


def _moved(entry: DispatchEntry, args: Args, kwargs: Kwargs) -> Ref:
    storage, _, offset = args[0]._ref
    layout, offset = _on_meta(entry, args, kwargs, offset)
    needed = _bytes_needed(layout, offset)
    if needed > storage.nbytes:
        raise RuntimeError(
            f"setStorage: sizes {list(layout.shape)}, strides {list(layout.strides)} and storage "
            f"offset {offset} requiring a storage size of {needed} are out of bounds for storage "
            f"of size {storage.nbytes}"
        )
    return storage, layout, offset


def _bytes_needed(layout: Layout, offset: int) -> int:
    return (offset + layout.extent) * layout.dtype.itemsize if layout.extent else 0


def unset_storage(layout: Layout) -> Storage:
    """New memory with room for `layout`. It reads as zeros."""
    if not layout.plain:
        layout = Layout.contiguous((layout.extent,), layout.dtype)
    tape = state.tape
    return tape.new_storage(layout, tape.append(primitives.unset_op(layout), ()))


def marks_new_memory() -> bool:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return deterministic and torch._C._get_deterministic_fill_uninitialized_memory()


def mark_new_memory(tensor: LazyTPUTensor, old_bytes: int) -> None:
    """Under deterministic algorithms, fills the storage's new end with NaN or the largest value."""
    storage, dtype = tensor._ref[0], tensor.dtype
    start, stop = old_bytes // dtype.itemsize, storage.nbytes // dtype.itemsize
    if start < stop and marks_new_memory():
        inexact = dtype.is_floating_point or dtype.is_complex
        mark = math.nan if inexact else True if dtype == torch.bool else torch.iinfo(dtype).max
        layout = Layout.contiguous((stop - start,), dtype) if start else storage.layout
        wrap((storage, layout, start)).fill_(mark)


def point_at(tensor: LazyTPUTensor, ref: Ref) -> None:
    """Repoints the tensor, and grows the storage if the window does not fit in it."""
    storage, layout, offset = ref
    needed = _bytes_needed(layout, offset)
    if needed > storage.nbytes:
        tape = state.tape
        op = primitives.grow_op(storage.layout, -(-needed // storage.layout.dtype.itemsize))
        tape.rebind(storage, op.results[0], tape.append(op, (tape.contents(storage),)))
    repoint(tensor, ref)


def resize(tensor: LazyTPUTensor, layout: Layout) -> None:
    storage, _, offset = tensor._ref
    point_at(tensor, (storage, layout, offset))


@handler(aten.resize_.default)
@unobserved()
def _resize(x: LazyTPUTensor, size: Sequence[int], *, memory_format: Any = None) -> Any:
    if tuple(size) != x.shape or memory_format is not None:
        like = torch.empty(size, dtype=x.dtype, device="meta", memory_format=memory_format)
        old_bytes = x._ref[0].nbytes
        resize(x, Layout.of(like))
        mark_new_memory(x, old_bytes)
    return x


@handler(aten.resize_as_.default)
@unobserved()
def _resize_as(x: LazyTPUTensor, like: torch.Tensor, *, memory_format: Any = None) -> Any:
    if memory_format == torch.preserve_format:
        memory_format = torch._prims_common.suggest_memory_format(like)
    if not isinstance(x, LazyTPUTensor):
        return x.resize_(like.shape, memory_format=memory_format)
    return _resize(x, like.shape, memory_format=memory_format)


@handler(aten.set_.default)
def _set_empty(x: LazyTPUTensor) -> Any:
    layout = Layout.contiguous((0,), x.dtype)
    repoint(x, (unset_storage(layout), layout, 0))
    return x


@handler(aten.set_.source_Tensor, aten.set_.source_Tensor_storage_offset)
def _set_to_tensor(
    x: torch.Tensor,
    source: torch.Tensor,
    offset: int | None = None,
    size: Sequence[int] = (),
    stride: Sequence[int] = (),
) -> Any:
    if not (isinstance(x, LazyTPUTensor) and isinstance(source, LazyTPUTensor)):
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{x.device}" to a storage on '
            f'different device "{source.device}".'
        )
    if x.dtype != source.dtype:
        raise RuntimeError(f"Could not set tensor of type {source.dtype} to one of type {x.dtype}")
    storage, layout, start = source._ref
    if offset is not None:
        layout = Layout.get(size, stride or contiguous_strides(size), x.dtype)
    point_at(x, (storage, layout, start + (offset or 0)))
    return x


@handler(aten.is_set_to.default)
def _is_set_to(x: torch.Tensor, other: torch.Tensor) -> bool:
    return getattr(x, "_ref", None) == getattr(other, "_ref", ())


@handler(aten.is_same_size.default)
def _is_same_size(x: torch.Tensor, other: torch.Tensor) -> bool:
    return x.shape == other.shape
