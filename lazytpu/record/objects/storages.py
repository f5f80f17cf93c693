"""`torch.UntypedStorage` on the device, for saving, loading and finding shared memory."""

from __future__ import annotations

import functools
import operator
import weakref
from typing import Any

import numpy as np
import torch

from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.ir import Layout, primitives
from lazytpu.record import copying, custom_ops, transfers
from lazytpu.record.tensor import (
    DEVICE,
    LazyTPUTensor,
    lay_out,
    ref_of,
    reported_device,
    whole,
    wrap,
)
from lazytpu.tape import listener
from lazytpu.tape.storage import Ref, Storage
from lazytpu.tape.tape import state

_NOT_RESIZABLE = "Trying to resize storage that is not resizable"
#: Addresses are made up. They start above any real one, and a storage may grow to this size.
_ADDRESS_STEP = 2**40
_next_address = 2**56
_identities: weakref.WeakKeyDictionary[Storage, _Identity] = weakref.WeakKeyDictionary()
_handles: weakref.WeakValueDictionary[int, DeviceStorage] = weakref.WeakValueDictionary()


class FreedError(LazyTPUError):
    """Takes the place of the buffer of a storage that has been resized to 0 bytes."""

    def __init__(self, layout: Layout) -> None:
        super().__init__("its storage was resized to 0 bytes")
        #: The layout that the storage had before, and gets back when it is resized again.
        self.layout = layout


def freed_layout(storage: Storage) -> Layout | None:
    is_freed = type(storage.buffer) is FreedError and not storage.nbytes
    return storage.buffer.layout if is_freed else None


def free(storage: Storage, layout: Layout) -> None:
    listener.tell(listener.Event.FREE, storage)
    storage.layout, storage.buffer = _flat(0), FreedError(layout)
    storage.epoch = storage.input = storage.history = None


class _Identity:
    """A storage's address. It lives as long as the storage, which may outlive its handles."""

    def __init__(self) -> None:
        global _next_address
        with state.lock:
            self.address = _next_address = _next_address + _ADDRESS_STEP

    @functools.cached_property
    def token(self) -> torch.UntypedStorage:
        """A CPU storage, for code that compares or weakly refers to the C++ object."""
        return torch.UntypedStorage(0)


def _identity(storage: Storage) -> _Identity:
    return _identities.get(storage) or _identities.setdefault(storage, _Identity())


def _new_handle(cls: type, nbytes: int) -> Any:
    layout = _flat(nbytes)
    handle = torch.Tensor.untyped_storage(wrap((Storage(layout), layout, 0)))
    handle.__class__ = cls
    return handle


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
    _identity: _Identity
    device = reported_device

    @staticmethod
    def _holding(contents: Storage | torch.UntypedStorage, identity: _Identity) -> DeviceStorage:
        nbytes = contents.nbytes if isinstance(contents, Storage) else contents.nbytes()
        handle = _handles[identity.address] = _new_handle(DeviceStorage, nbytes)
        handle._contents, handle._identity = contents, identity
        return handle

    def on_device(self, like: Layout) -> Storage:
        """The storage. If it is still on the host, it is uploaded to suit a window like this."""
        host = self._contents
        if isinstance(host, Storage):
            return host
        fills = like.plain and like.type.nbytes == host.nbytes()
        layout = like if fills else _flat(host.nbytes(), like.dtype)
        self._contents = storage = ref_of(transfers.upload(_host_view(host, layout), layout))[0]
        _identities[storage] = self._identity
        return storage

    def window(self, layout: Layout, offset: int = 0) -> Ref:
        """The ref of a tensor that is set on this storage."""
        return self.on_device(layout), layout, offset

    def _bytes(self) -> LazyTPUTensor:
        return wrap(self.window(_flat(self.nbytes())))

    def data_ptr(self) -> int:
        custom_ops.refuse_address()
        return self._identity.address if self.nbytes() else 0

    @property
    def _cdata(self) -> int:  # type: ignore[override]
        return self._identity.token._cdata

    def _weak_ref(self, *args: Any, **kwargs: Any) -> Any:
        return self._identity.token._weak_ref()

    def nbytes(self) -> int:
        contents = self._contents
        return contents.nbytes if isinstance(contents, Storage) else contents.nbytes()

    def __len__(self) -> int:
        return self.nbytes()

    def resizable(self) -> bool:
        return True

    def cpu(self) -> torch.UntypedStorage:
        if not self.nbytes():  # a freed one has no value to read
            return torch.UntypedStorage(0)
        if not isinstance(self._contents, Storage):
            return self._contents.clone()
        return transfers.download(whole(self._contents)).untyped_storage()

    def to(self, *, device: Any, non_blocking: bool = False) -> Any:
        return self if copying.is_ours(torch.device(device)) else self.cpu().to(device=device)

    def clone(self) -> DeviceStorage:
        if not (isinstance(self._contents, Storage) and self.nbytes()):
            return from_host(self.cpu())
        return untyped_storage(whole(self._contents).clone())  # type: ignore[arg-type]

    def new(self) -> DeviceStorage:
        return from_host(torch.UntypedStorage(0))

    def copy_(self, source: Any, non_blocking: bool | None = None) -> Any:
        source = getattr(source, "_untyped_storage", source)
        if not isinstance(source, torch.UntypedStorage):
            raise TypeError(f"copy_() takes a storage, not {type(source).__name__}")
        if source.nbytes() != self.nbytes():
            raise RuntimeError(
                f"size does not match, self was {self.nbytes()} bytes but src was "
                f"{source.nbytes()} bytes"
            )
        if self.nbytes():
            self._overwrite(source)
        return self

    def _overwrite(self, source: Any) -> None:
        if not isinstance(self._contents, Storage):
            self._contents = source.clone() if source.device.type == "cpu" else source.cpu()
        elif isinstance(source, _Slice):
            self._bytes().copy_(source._bytes())
        else:
            whole(self._contents).copy_(_tensor_on(source, self._contents.layout))

    def fill_(self, value: int) -> DeviceStorage:
        self._bytes().fill_(_byte(value))
        return self

    def resize_(self, size: int) -> DeviceStorage:
        """FSDP frees a weight's memory by the size 0, and later asks for it again."""
        if operator.index(size) < 0:
            raise RuntimeError(f"a storage cannot be resized to {size} bytes")
        with state.lock:
            storage, tape = self.on_device(_flat(self.nbytes())), state.tape
            if size == 0 < storage.nbytes:
                barrier.executor.before_write(storage)
                free(storage, storage.layout)
            elif size and (layout := freed_layout(storage)):
                layout = layout if layout.type.nbytes == size else _flat(size, layout.dtype)
                tape.rebind(storage, layout, tape.append(primitives.unset_op(layout), ()))
            elif size != storage.nbytes:
                if size > storage.nbytes:
                    self._bytes().resize_(size)  # to a whole number of its elements
                kept = _flat(size, storage.layout.dtype)
                tape.rebind(storage, kept, tape.read((storage, kept, 0)))
        return self

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self._bytes()[operator.index(index)].item()
        start, stop, step = index.indices(self.nbytes())
        if step != 1:
            raise RuntimeError(
                f"Trying to slice with a step of {step}, but only a step of 1 is supported"
            )
        return _Slice.of(self, start, max(stop - start, 0))

    def __setitem__(self, index: Any, value: int) -> None:
        if isinstance(index, slice):
            self[index].fill_(value)
        else:
            self._bytes()[operator.index(index)] = _byte(value)

    def __delitem__(self, index: Any) -> None:
        raise TypeError("a storage does not support item deletion")

    def __repr__(self) -> str:
        return repr(self.cpu()).replace("(device=cpu)", f"(device={DEVICE})")

    def type(self, dtype: Any = None, non_blocking: bool = False) -> Any:
        name = torch.UntypedStorage(0).type()
        return name if dtype is None else self if dtype == name else self.cpu().type(dtype)

    def is_pinned(self, device: Any = None) -> bool:
        return False

    def __iter__(self) -> Any:
        return iter(self.cpu())

    def is_shared(self) -> bool:
        return True  # as on CUDA, where `share_memory_` has nothing to do

    def _byteswap(self, element_size: int) -> None:
        host = self.cpu()
        host._byteswap(element_size)
        self.copy_(host)

    def _write_file(self, *args: Any) -> None:
        self.cpu()._write_file(*args)

    def _set_from_file(self, *args: Any) -> DeviceStorage:
        return self.copy_(torch.UntypedStorage(self.nbytes())._set_from_file(*args))

    def __reduce__(self) -> Any:
        # Not a tensor, which `multiprocessing` would share through a file that closes with it.
        return _from_array, (_host_view(self.cpu(), _flat(self.nbytes())).numpy(),)


class _Slice(DeviceStorage):
    """Some bytes of another storage, which it shares."""

    _base: DeviceStorage
    _start: int

    @staticmethod
    def of(base: DeviceStorage, start: int, nbytes: int) -> _Slice:
        if isinstance(base, _Slice):
            return _Slice.of(base._base, base._start + start, nbytes)
        part = _new_handle(_Slice, nbytes)
        part._base, part._start, part._identity = base, start, _Identity()
        return part

    def window(self, layout: Layout, offset: int = 0) -> Ref:
        size = layout.dtype.itemsize
        if layout.extent and (offset + layout.extent) * size > self.nbytes():
            raise RuntimeError(_NOT_RESIZABLE)
        if self._start % size:
            raise NotImplementedError(
                f"a slice that starts at byte {self._start} of its storage is not aligned for "
                f"{layout.dtype}. Set the tensor on its clone()"
            )
        return self._base.window(layout, offset + self._start // size)

    def data_ptr(self) -> int:
        return self._base.data_ptr() + self._start

    def nbytes(self) -> int:
        return torch.UntypedStorage.nbytes(self)

    def resizable(self) -> bool:
        return False

    def resize_(self, size: int) -> DeviceStorage:
        raise RuntimeError(_NOT_RESIZABLE)

    def cpu(self) -> torch.UntypedStorage:
        return self._bytes().cpu().untyped_storage()

    def clone(self) -> DeviceStorage:
        return untyped_storage(self._bytes().clone())  # type: ignore[arg-type]

    def _to(self, dtype: torch.dtype) -> Any:
        return self.clone()._to(dtype)

    def _overwrite(self, source: Any) -> None:
        self._bytes().copy_(_tensor_on(source, _flat(self.nbytes())).clone())  # it may overlap


# `torch.save` writes a storage's class as the attribute of `torch` that has its name.
DeviceStorage.__name__ = _Slice.__name__ = "UntypedStorage"


def _tensor_on(storage: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    if isinstance(storage, DeviceStorage):
        return wrap(storage.window(layout))
    return _host_view(storage.cpu(), layout)


def _byte(value: int) -> int:
    return operator.index(value) % 256


def from_host(memory: torch.UntypedStorage | torch.Tensor) -> DeviceStorage:
    """Takes over CPU memory, which the caller must not write to again."""
    torch.get_device_module(DEVICE).init()
    host = memory.untyped_storage() if isinstance(memory, torch.Tensor) else memory
    return DeviceStorage._holding(host, _Identity())


def _from_array(array: np.ndarray) -> DeviceStorage:
    return from_host(torch.tensor(array, device="cpu"))


def untyped_storage(tensor: LazyTPUTensor) -> DeviceStorage:
    storage = ref_of(tensor)[0]
    identity = _identity(storage)
    handle = _handles.get(identity.address)
    if handle is None or torch.UntypedStorage.nbytes(handle) != storage.nbytes:
        handle = DeviceStorage._holding(storage, identity)
    return handle


def data_ptr(tensor: LazyTPUTensor) -> int:
    custom_ops.refuse_address()
    storage, layout, offset = ref_of(tensor)
    return _identity(storage).address + offset * layout.dtype.itemsize if layout.extent else 0


from_host.__module__ = _from_array.__module__ = "lazytpu.device.storages"  # as pickles name them
