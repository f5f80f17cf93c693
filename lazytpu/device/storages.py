"""`torch.UntypedStorage` on the device: what saving, loading and finding shared memory go through.

PyTorch has no allocator for a device written in Python, and crashes wherever it would call one.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from lazytpu.device import torch_module
from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.ir import Layout, primitives
from lazytpu.ir.types import contiguous_strides
from lazytpu.lowering.registry import aten
from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
from lazytpu.record import copying, geometry, transfers
from lazytpu.record.routes import handler
from lazytpu.record.tensor import DEVICE, LazyTPUTensor, lay_out, ref_of, whole, wrap
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

#: Addresses are made up. They start above any real one, and a storage may grow to this size.
_ADDRESS_STEP = 2**40
_next_address = 2**56
_addresses: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()
#: The layout that each storage of 0 bytes had before.
_freed: weakref.WeakKeyDictionary[Storage, Layout] = weakref.WeakKeyDictionary()
_handles: weakref.WeakValueDictionary[int, DeviceStorage] = weakref.WeakValueDictionary()


def _new_address() -> int:
    global _next_address
    with state.lock:
        _next_address += _ADDRESS_STEP
        return _next_address


def _address(storage: Storage) -> int:
    return _addresses.get(storage) or _addresses.setdefault(storage, _new_address())


def _flat(nbytes: int, dtype: torch.dtype = torch.uint8) -> Layout:
    dtype = torch.uint8 if nbytes % dtype.itemsize else dtype
    return Layout.contiguous((nbytes // dtype.itemsize,), dtype)


def _host_view(memory: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    return lay_out(torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory), layout, 0)


class DeviceStorage(torch.UntypedStorage):
    """A handle on a `Storage`.

    Bytes that come from the host wait there until a tensor is set on them. Only then are their
    dtype and shape known, and as plain bytes each step would have to convert them.
    """

    _contents: Storage | torch.UntypedStorage
    _address: int

    @staticmethod
    def _holding(contents: Storage | torch.UntypedStorage, address: int) -> DeviceStorage:
        nbytes = contents.nbytes if isinstance(contents, Storage) else contents.nbytes()
        layout = _flat(nbytes)
        handle: Any = torch.Tensor.untyped_storage(wrap((Storage(layout), layout, 0)))
        handle.__class__ = DeviceStorage
        handle._contents, handle._address = contents, address
        _handles[address] = handle
        return handle

    def on_device(self, like: Layout) -> Storage:
        """The storage. If it is still on the host, it is uploaded to suit a window like this."""
        host = self._contents
        if isinstance(host, Storage):
            return host
        fills = like.plain and like.type.nbytes == host.nbytes()
        layout = like if fills else _flat(host.nbytes(), like.dtype)
        self._contents = storage = ref_of(transfers.upload(_host_view(host, layout), layout))[0]
        _addresses[storage] = self._address
        return storage

    def _bytes(self) -> LazyTPUTensor:
        layout = _flat(self.nbytes())
        return wrap((self.on_device(layout), layout, 0))

    def data_ptr(self) -> int:
        return self._address if self.nbytes() else 0

    def nbytes(self) -> int:
        contents = self._contents
        return contents.nbytes if isinstance(contents, Storage) else contents.nbytes()

    size = __len__ = nbytes

    def cpu(self) -> torch.UntypedStorage:
        if not isinstance(self._contents, Storage):
            return self._contents.clone()
        return transfers.download(whole(self._contents)).untyped_storage()

    def to(self, *, device: Any, non_blocking: bool = False) -> Any:
        return self if copying.is_ours(torch.device(device)) else self.cpu().to(device=device)

    def clone(self) -> DeviceStorage:
        if not isinstance(self._contents, Storage):
            return from_host(self.cpu())
        return untyped_storage(whole(self._contents).clone())  # type: ignore[arg-type]

    def new(self) -> DeviceStorage:
        return from_host(torch.UntypedStorage(0))

    def copy_(self, source: Any, non_blocking: bool | None = None) -> Any:
        source = getattr(source, "_untyped_storage", source)
        if source.nbytes() != self.nbytes():
            raise RuntimeError(
                f"size does not match, self was {self.nbytes()} bytes but src was "
                f"{source.nbytes()} bytes"
            )
        if not isinstance(self._contents, Storage):
            self._contents = source.clone() if source.device.type == "cpu" else source.cpu()
            return self
        layout = self._contents.layout
        if isinstance(source, DeviceStorage):
            whole(self._contents).copy_(wrap((source.on_device(layout), layout, 0)))
        else:
            whole(self._contents).copy_(_host_view(source.cpu(), layout))
        return self

    def fill_(self, value: int) -> DeviceStorage:
        self._bytes().fill_(value)
        return self

    def resize_(self, size: int) -> DeviceStorage:
        """FSDP frees a weight's memory by the size 0, and later asks for it again."""
        if 0 < size < self.nbytes():
            raise NotImplementedError("lazytpu can shrink a storage only to 0 bytes")
        with state.lock:
            storage, tape = self.on_device(_flat(self.nbytes())), state.tape
            if size == 0 < storage.nbytes:
                barrier.executor.before_write(storage)
                _freed[storage], storage.layout = storage.layout, _flat(0)
                storage.assign(LazyTPUError("its storage was resized to 0 bytes"))
            elif size and (layout := _freed.pop(storage, None)):
                layout = layout if layout.type.nbytes == size else _flat(size, layout.dtype)
                tape.rebind(storage, layout, tape.append(primitives.unset_op(layout), ()))
            elif size > storage.nbytes:
                self._bytes().resize_(size)
        return self

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            raise NotImplementedError("lazytpu cannot slice a storage; slice a tensor instead")
        return self._bytes()[index].item()

    def __setitem__(self, index: Any, value: int) -> None:
        self._bytes()[index] = value

    def __iter__(self) -> Any:
        return iter(self.cpu())

    def is_shared(self) -> bool:
        return True  # as on CUDA, where `share_memory_` has nothing to do

    def byteswap(self, dtype: torch.dtype) -> None:
        host = self.cpu()
        host.byteswap(dtype)
        self.copy_(host)

    def _write_file(self, *args: Any) -> None:
        self.cpu()._write_file(*args)

    def _set_from_file(self, *args: Any) -> DeviceStorage:
        return self.copy_(torch.UntypedStorage(self.nbytes())._set_from_file(*args))

    def __reduce__(self) -> Any:
        return from_host, (_host_view(self.cpu(), _flat(self.nbytes())),)


# `torch.save` writes a storage's class as the attribute of `torch` that has its name.
DeviceStorage.__name__ = "UntypedStorage"


def from_host(memory: torch.UntypedStorage | torch.Tensor) -> DeviceStorage:
    """Takes over CPU memory, which the caller must not write to again."""
    torch_module.init()
    host = memory.untyped_storage() if isinstance(memory, torch.Tensor) else memory
    return DeviceStorage._holding(host, _new_address())


def untyped_storage(tensor: LazyTPUTensor) -> DeviceStorage:
    storage = ref_of(tensor)[0]
    address = _address(storage)
    handle = _handles.get(address)
    if handle is None or torch.UntypedStorage.nbytes(handle) != storage.nbytes:
        handle = DeviceStorage._holding(storage, address)
    return handle


def data_ptr(tensor: LazyTPUTensor) -> int:
    storage, layout, offset = ref_of(tensor)
    return _address(storage) + offset * layout.dtype.itemsize if layout.extent else 0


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
    geometry.point_at(x, (source.on_device(layout), layout, offset))
    return x


def _new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or isinstance(device, int) or not copying.is_ours(torch.device(device)):
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)  # type: ignore[arg-type]
    return from_host(torch.UntypedStorage(*args))


def _copy_from_host(copy: Any, target: Any, src: Any, *args: Any, **kwargs: Any) -> Any:
    return copy(target, src.cpu() if isinstance(src, DeviceStorage) else src, *args, **kwargs)


def _is_storage(is_storage: Any, obj: Any) -> bool:
    return isinstance(obj, DeviceStorage) or is_storage(obj)


patch(
    When.IMPORT,
    "`untyped_storage` and `data_ptr`, for device tensors",
    changes.replace("lazytpu.record.tensor:LazyTPUTensor.untyped_storage", untyped_storage),
    changes.replace("lazytpu.record.tensor:LazyTPUTensor.data_ptr", data_ptr),
    why="Libraries find shared memory by them, and a wrapper subclass has none",
    test="device/test_saving.py::test_addresses_tell_what_is_shared",
)
patch(
    When.IMPORT,
    "`torch.UntypedStorage.__new__`",
    changes.replace("torch:UntypedStorage.__new__", staticmethod(_new_storage)),
    why='With `device="lazytpu"` it would call an allocator that does not exist, and crash',
    test="device/test_saving.py::test_storage_methods_match_cpu",
)
patch(
    When.FIRST_USE,
    "`torch.is_storage`, `UntypedStorage.copy_`",
    changes.wrap("torch:is_storage", _is_storage),
    changes.wrap("torch:UntypedStorage.copy_", _copy_from_host),
    why="They must know device storages",
    test="device/test_saving.py::test_storage_methods_match_cpu",
)
