"""`copy_`, `to` and `item`: the ops that may cross between host and device."""

from typing import Any, cast

import torch

from lazytpu.execute import barrier
from lazytpu.hlo.builder import broadcast_shapes
from lazytpu.ir import Layout, primitives
from lazytpu.lowering.registry import aten
from lazytpu.record import deferred_scalars, mutation, reducers, transfers
from lazytpu.record.dispatch_table import handler
from lazytpu.record.host import cpu_dispatch, unobserved
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE, LazyTPUTensor, whole
from lazytpu.runtime import chips
from lazytpu.tape.tape import covers, state


def is_ours(device: torch.device) -> bool:
    """Where each process has a chip, any index means that one."""
    if device.type == DEVICE_TYPE and device.index and not chips.is_one_of_several():
        raise RuntimeError(f"invalid device {device}: the only device is {DEVICE}")
    return device.type == DEVICE_TYPE


@handler(aten.copy_.default)
def copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    if torch._C._is_tracing():
        with unobserved():
            return copy(target, source)
    if not isinstance(target, LazyTPUTensor):
        with cpu_dispatch():
            if target.is_meta:
                return target
            return target.copy_(transfers.download(cast(LazyTPUTensor, source)))
    ref = target._ref
    storage, layout, _ = ref
    if source.shape != layout.shape:
        _check_broadcasts(tuple(source.shape), layout.shape)
    if isinstance(source, LazyTPUTensor):
        if source._ref == ref:
            return target
        if source._ref[0] is storage:
            mutation.check_no_partial_overlap(ref, source._ref)
    mutation.check_not_expanded(layout)
    if not isinstance(source, LazyTPUTensor):
        mark = getattr(storage, "mark", None)
        replaces = covers(ref) and source.shape == layout.shape and not state.tape.tracing
        replaces &= storage not in reducers.buckets  # `jit` can replay a write, and no replacement
        if replaces and (mark is None or mark[0] is layout):
            uploaded = transfers.upload(source, layout, mark[1] if mark else None)._ref[0]
            barrier.executor.before_write(storage)
            storage.layout = layout
            storage.assign(uploaded.buffer)
            return target
        source = transfers.upload(source, Layout.contiguous(source.shape, layout.dtype))
    mutation.store(ref, state.tape.read(source._ref), source._ref[1].type)
    return target


def _check_broadcasts(source: tuple[int, ...], target: tuple[int, ...]) -> None:
    try:
        shape = broadcast_shapes(source, target)
    except TypeError:
        raise RuntimeError(
            f"The size of tensor a {list(target)} must match the size of tensor b {list(source)}"
        ) from None
    if shape != target:
        raise mutation.shape_mismatch(target, shape)


@handler(aten._copy_from.default)
def _copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> Any:
    return copy(target, source)


@handler(aten._to_copy.default, aten.clone.default)
def to_copy(
    x: torch.Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> torch.Tensor:
    transfers.refuse_layout(layout)
    if not isinstance(x, LazyTPUTensor):
        transfers.refuse_unsupported(x)
        is_ours(device or DEVICE)
        return transfers.upload(x, _copied_layout(Layout.of(x), dtype, memory_format))
    source = x._ref[1]
    result = _copied_layout(source, dtype, memory_format)
    if device is not None and not is_ours(device):
        return _to_host(x, result, device)
    tape = state.tape
    value = tape.read(x._ref)
    if result.dtype != source.dtype:
        value = tape.append(primitives.cast_op(source.type, result), (value,))
    return whole(tape.new_storage(result, value))


def _to_host(x: LazyTPUTensor, result: Layout, device: torch.device) -> torch.Tensor:
    if device.type != "meta":
        host = transfers.download(x)
        exact = host.untyped_storage().nbytes() == result.type.nbytes
        if device.type == "cpu" and exact and Layout.of(host) is result:
            return host
    target = torch.empty_strided(result.shape, result.strides, dtype=result.dtype, device=device)
    return target if target.is_meta else target.copy_(host)


def _copied_layout(source: Layout, dtype: torch.dtype | None, memory_format: Any) -> Layout:
    dtype = dtype or source.dtype
    if memory_format == torch.contiguous_format:
        return Layout.contiguous(source.shape, dtype)
    if source.dense and memory_format in (None, torch.preserve_format):
        return source.packed(dtype)
    like = torch.empty_strided(source.shape, source.strides, dtype=dtype, device="meta")
    return Layout.of(torch.empty_like(like, memory_format=memory_format or torch.preserve_format))


@handler(aten._local_scalar_dense.default)
def _item(x: LazyTPUTensor) -> Any:
    if (deferred := deferred_scalars.defer(x)) is not None:
        return deferred
    with cpu_dispatch():
        return aten._local_scalar_dense(transfers.download(x))
