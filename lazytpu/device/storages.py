"""Teaches PyTorch's storage functions about device storages.

PyTorch has no allocator for a device written in Python, and crashes wherever it would call one.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lazytpu.ir import Layout
from lazytpu.ir.types import contiguous_strides
from lazytpu.lowering.registry import aten
from lazytpu.patching import When, changes, patch
from lazytpu.record import copying, geometry
from lazytpu.record.dispatch_table import handler
from lazytpu.record.objects.storages import DeviceStorage, _from_array, from_host
from lazytpu.record.tensor import DEVICE, LazyTPUTensor

__all__ = ["_from_array", "from_host"]  # stored pickles look for them here


@handler(aten.set_.source_Storage, aten.set_.source_Storage_storage_offset)
def _set_to_storage(
    x: LazyTPUTensor,
    source: Any,
    offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] = (),
) -> LazyTPUTensor:
    source = getattr(source, "_untyped_storage", source)
    if not isinstance(source, DeviceStorage):
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{DEVICE}" to a storage on '
            f'different device "{source.device}".'
        )
    size = (source.nbytes() // x.element_size(),) if size is None else size
    if min(offset, *size, *stride, 0) < 0 or len(stride) not in (0, len(size)):
        raise RuntimeError(f"set_: invalid offset {offset}, size {size} or stride {stride}")
    layout = Layout.get(size, stride or contiguous_strides(size), x.dtype)
    geometry.point_at(x, source.window(layout, offset))
    return x


def _new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is not None and copying.is_ours(torch.device(device)):
        return from_host(torch.UntypedStorage(*args))
    host_class = torch.UntypedStorage if issubclass(cls, DeviceStorage) else cls
    return torch._C.StorageBase.__new__(host_class, *args, **kwargs)  # type: ignore[arg-type]


def _copy_from_host(copy: Any, target: Any, src: Any, *args: Any, **kwargs: Any) -> Any:
    return copy(target, src.cpu() if isinstance(src, DeviceStorage) else src, *args, **kwargs)


def _is_storage(is_storage: Any, obj: Any) -> bool:
    return isinstance(obj, DeviceStorage) or is_storage(obj)


def _wrapped_like(wrapped_like: Any, typed: Any, untyped: Any) -> Any:
    if not isinstance(untyped, DeviceStorage):
        return wrapped_like(typed, untyped)
    return torch.TypedStorage(wrap_storage=untyped, dtype=typed.dtype, _internal=True)


def _elements(elements: Any, typed: Any) -> Iterator[Any]:
    """PyTorch would read from the device for each."""
    return elements(typed.cpu() if isinstance(typed._untyped_storage, DeviceStorage) else typed)


patch(
    When.IMPORT,
    changes.replace("torch:UntypedStorage.__new__", staticmethod(_new_storage)),
    why='With `device="lazytpu"` it would call an allocator that does not exist, and crash',
    test="device/test_storages.py::test_storage_methods_match_cpu",
)
patch(
    When.FIRST_USE,
    changes.wrap("torch:is_storage", _is_storage),
    changes.wrap("torch:UntypedStorage.copy_", _copy_from_host),
    changes.wrap("torch:TypedStorage._new_wrapped_storage", _wrapped_like),
    changes.wrap("torch:TypedStorage.__iter__", _elements),
    why="They must know device storages",
    test="device/test_storages.py::test_storage_methods_match_cpu",
)
