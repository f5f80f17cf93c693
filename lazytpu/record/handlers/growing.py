"""Keeps a decoding loop on one program, though its tokens and masks grow by a column each step.

Appending a column to integers or bools gives a tensor whose storage has room to spare, as a Python
list's has. Appending again, slicing, converting and padding it all take its length as a number.
Any other op sees an ordinary tensor of a new shape.
"""

from collections.abc import Sequence
from typing import Any

import torch

from lazytpu.ir import Layout, TensorType, dtypes, growing, primitives
from lazytpu.lowering.registry import aten
from lazytpu.record import copying
from lazytpu.record.routes import handler
from lazytpu.record.tensor import LazyTPUTensor, whole, wrap
from lazytpu.tape.tape import RoomyStorage, state

_CAPACITIES = (2**10, 2**13, 2**16, 2**19)


def _fills_roomy_storage(x: torch.Tensor) -> bool:
    """Whether `x` is packed at the start of a storage with room to spare."""
    if not isinstance(x, LazyTPUTensor):
        return False
    storage, layout, offset = x._ref
    packed = offset == 0 and layout is Layout.contiguous(layout.shape, storage.layout.dtype)
    return type(storage) is RoomyStorage and len(storage.layout.shape) == 1 and packed


def _extended(x: LazyTPUTensor, tails: Any, length: int, result: TensorType) -> int:
    tape, ref = state.tape, x._ref
    if _fills_roomy_storage(x):
        rows, type_ = tape.contents(ref[0]), ref[0].layout.type
    else:
        rows, type_ = tape.read(ref), ref[1].type
    op = growing.extend_op(type_, tails._ref[1].type, result)
    return tape.append(op, (rows, tape.read(tails._ref)), (x.shape[1], length))


def _roomy(value: int, flat: TensorType, shape: Sequence[int]) -> LazyTPUTensor:
    storage = state.tape.new_storage(Layout.contiguous(*flat), value, RoomyStorage)
    return wrap((storage, Layout.contiguous(shape, flat.dtype), 0))


@handler(aten.cat.default)
def append_column(parts: Sequence[Any], dim: int = 0) -> Any:
    if len(parts) != 2 or dim not in (1, -1) or dtypes.is_inexact(parts[0].dtype):
        return NotImplemented
    x, column = parts
    if not (isinstance(x, LazyTPUTensor) and isinstance(column, LazyTPUTensor)):
        return NotImplemented
    if x.dim() != 2 or column._ref[1].type != ((len(x), 1), x.dtype) or state.tape.tracing:
        return NotImplemented
    shape = (len(x), x.shape[1] + 1)
    capacity = next((size for size in _CAPACITIES if size >= shape[0] * shape[1]), None)
    if capacity is None or not x.numel():
        return NotImplemented
    flat = TensorType((capacity,), x.dtype)
    return _roomy(_extended(x, column, shape[1], flat), flat, shape)


@handler(aten._to_copy.default)
def convert(x: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    plain = all(options.get(name) in (None, getattr(x, name)) for name in ("device", "layout"))
    if not (plain and dtype and x.dim() == 2 and _fills_roomy_storage(x)):
        return copying.to_copy(x, dtype=dtype, **options)
    storage, tape = x._ref[0], state.tape
    flat = storage.layout.packed(dtype)
    value = tape.append(primitives.cast_op(storage.layout.type, flat), (tape.contents(storage),))
    return _roomy(value, flat.type, x.shape)


@handler(aten.constant_pad_nd.default)
def pad_rows(x: Any, widths: Sequence[int], fill: Any = 0) -> Any:
    if len(widths) != 2 or widths[0] or widths[1] < 0:
        return NotImplemented
    if not (x.dim() == 2 and x.numel() and _fills_roomy_storage(x)):
        return NotImplemented
    tails = torch.full((len(x), 1), fill, dtype=x.dtype, device=x.device)
    result = Layout.contiguous((len(x), x.shape[1] + widths[1]), x.dtype)
    value = _extended(x, tails, result.shape[1], result.type)
    return whole(state.tape.new_storage(result, value))
