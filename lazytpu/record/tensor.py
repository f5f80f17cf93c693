"""The tensor subclass. Its `__torch_dispatch__` is in `dispatch`."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch

from lazytpu import settings
from lazytpu.ir import Layout, source
from lazytpu.tape.storage import Ref, Storage
from lazytpu.tape.tape import state
from lazytpu.untraced import untraced

DEVICE_TYPE = "lazytpu"
torch.utils.rename_privateuse1_backend(DEVICE_TYPE)
DEVICE = torch.device(DEVICE_TYPE, 0)

REF_ATTRIBUTE = "_ref"
#: A device tensor's storage, layout and offset, for code outside this package.
ref_of: Callable[[Any], Ref] = operator.attrgetter(REF_ATTRIBUTE)

_make_wrapper = torch.Tensor._make_wrapper_subclass
_STRIDED = torch.strided
#: A tensor's own dict as it is, with or without the ref. It is cheaper than `vars`.
instance_dict: Callable[[Any], dict[str, Any]] = vars(torch.Tensor)["__dict__"].__get__


def as_reported(device: torch.device) -> torch.device:
    """For a `device` property. Under `run`, the script's own files see ours as CUDA or XLA."""
    script = settings.gpu_script
    if script.is_running and device == DEVICE and source.is_users(sys._getframe(2).f_code):
        return torch.device(script.device_type, script.cuda_index)
    return device


#: The `device` of generators, storages and streams.
reported_device: Any = property(lambda _: as_reported(DEVICE))


def _placeholder(tensor: torch.Tensor) -> Any:
    """The storage that C++ sees. It has no memory, and all tensors that share it have one ref."""
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.untyped_storage(tensor)


class _Attributes:
    """`__dict__`, which libraries copy, share and replace, and which so must not show the ref.

    Recording needs the ref in the instance's dict, for speed: a class with a slot could not be
    assigned to a CPU tensor's `__class__`. So the ref is parked on the placeholder storage while
    other code holds the dict.
    """

    # Dynamo reads a `__dict__` only through a descriptor of this type.
    __class__ = types.GetSetDescriptorType  # type: ignore[assignment]

    @untraced
    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if tensor is None:
            return self
        with state.lock:
            attributes = instance_dict(tensor)
            if REF_ATTRIBUTE in attributes:
                _placeholder(tensor).parked_ref = attributes[REF_ATTRIBUTE]
                del attributes[REF_ATTRIBUTE]
            return attributes

    @untraced
    def __set__(self, tensor: Any, attributes: dict[str, Any]) -> None:
        with state.lock:
            _held = self.__get__(tensor)
            vars(torch.Tensor)["__dict__"].__set__(tensor, attributes)

    def __delete__(self, tensor: Any) -> None:
        self.__set__(tensor, {})


class _ParkedRef:
    """Serves `_ref` where the dict lacks it, and puts it back if only the tensor holds that."""

    @untraced
    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if tensor is None:
            return self
        with state.lock:
            ref, attributes, unshared = _placeholder(tensor).parked_ref, instance_dict(tensor), {}  # type: ignore[var-annotated]
            if sys.getrefcount(attributes) == sys.getrefcount(unshared) + 1:
                attributes[REF_ATTRIBUTE] = ref
            return ref


class LazyTPUTensor(torch.Tensor):
    """A tensor on the `lazytpu` device. `LazyTPUTensor(t)` is the same as `t.to("lazytpu")`."""

    _ref: Ref = _ParkedRef()  # type: ignore[assignment]
    __dict__ = _Attributes()  # type: ignore[assignment]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, tensor: torch.Tensor) -> LazyTPUTensor:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"LazyTPUTensor takes a tensor, not {type(tensor).__name__}")
        return tensor.to(DEVICE)  # type: ignore[return-value]

    @untraced
    def __getstate__(self) -> object:
        _held = vars(self)  # `object` reads the dict without asking `__dict__`
        return super().__getstate__()

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        with torch._C.DisableTorchFunctionSubclass():  # or each element would be a subclass's
            if tensor_contents is None and self.numel():
                indent = len(type(self).__name__) + 1
                tensor_contents = torch._tensor_str._tensor_str(self.detach().cpu(), indent)
            return torch._tensor_str._str(self, tensor_contents=tensor_contents)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    # The modules of `objects` are built on this class, so these methods import them late.

    def untyped_storage(self) -> torch.UntypedStorage:
        from lazytpu.record.objects import storages

        return storages.untyped_storage(self)

    def data_ptr(self) -> int:
        from lazytpu.record.objects import storages

        return storages.data_ptr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        from lazytpu.record.objects import pickling

        return pickling.reduce(self, protocol)

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        from lazytpu.record.objects import pickling

        return pickling.deepcopy(self, memo)

    def __coerce_same_metadata_as_tangent__(self, *expected: Any) -> LazyTPUTensor:
        """AOTAutograd traces device tensors as plain ones, and asks a gradient to become one."""
        return self

    def record_stream(self, s: Any) -> None:
        """All streams are one."""

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(
                f"can't convert {DEVICE} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
        return self.detach().cpu().numpy(force=True)


def equal_to(original: type) -> Any:
    """A metaclass whose classes equal `original`, and so find its entries in tables by exact type.

    PyTorch keeps many, such as those of `default_collate`, Dynamo and the foreach optimizers.
    """

    class Equal(type(original)):  # type: ignore[misc]
        __hash__ = staticmethod(functools.partial(hash, original))  # type: ignore[assignment]

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is original

    return Equal


class DeviceParameter(LazyTPUTensor, metaclass=equal_to(LazyTPUTensor)):  # type: ignore[metaclass]
    """An `nn.Parameter` on the device. It has a class so that `type(p)(values)` makes another."""

    _is_param = True  # what `isinstance(p, nn.Parameter)` asks

    def __new__(cls, data: torch.Tensor | None = None, requires_grad: bool = True) -> Any:
        return torch.nn.Parameter(data, requires_grad)  # type: ignore[arg-type]


LazyTPUTensor.__module__ = DeviceParameter.__module__ = "lazytpu"
# It prints as the public class, and pickle finds it there.
DeviceParameter.__name__, DeviceParameter.__qualname__ = "LazyTPUTensor", "LazyTPUTensor._Parameter"
LazyTPUTensor._Parameter = DeviceParameter  # type: ignore[attr-defined]
#: The classes of device tensors that have no subclass of the user's.
PLAIN_CLASSES = (LazyTPUTensor, DeviceParameter)


def wrap(ref: Ref) -> LazyTPUTensor:
    """A new tensor object for this window on a storage."""
    _, layout, offset = ref
    # Leaving out what is the default takes a third off this call.
    strides = None if layout.row_major and not offset else layout.strides
    tensor: Any = _make_wrapper(
        LazyTPUTensor, layout.shape, strides, offset or None, None, layout.dtype, _STRIDED, DEVICE
    )
    tensor._ref = ref
    if layout.conj or layout.neg:
        _set_flags(tensor, layout)
    return tensor


def set_ref(tensor: Any, ref: Ref) -> None:
    """For a tensor to which PyTorch has already given this layout and offset. See `repoint`."""
    with state.lock:
        if REF_ATTRIBUTE in (attributes := instance_dict(tensor)):
            attributes[REF_ATTRIBUTE] = ref
        else:
            _placeholder(tensor).parked_ref = ref


def has_attributes(tensor: torch.Tensor) -> bool:
    """`bool(vars(tensor))`, which leaves the ref where it is."""
    return bool(instance_dict(tensor).keys() - {REF_ATTRIBUTE})


def swap_impls(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchanges the values and autograd state of two objects. Their classes and attributes stay."""
    with state.lock:
        _held = vars(first), vars(second)  # parked refs go with the `TensorImpl`s
        torch._C._swap_tensor_impl(first, second)


def whole(storage: Storage) -> LazyTPUTensor:
    return wrap((storage, storage.layout, 0))


def _set_flags(tensor: torch.Tensor, layout: Layout) -> None:
    torch._C._set_conj(tensor, layout.conj)
    torch._C._set_neg(tensor, layout.neg)


def repoint(tensor: LazyTPUTensor, ref: Ref) -> None:
    """Gives an existing tensor object another window, of the same dtype."""
    _, layout, offset = ref
    # Only the Meta kernel of `set_` changes sizes without touching memory.
    placeholder = torch.Tensor.untyped_storage(wrap(ref))
    with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        torch.ops.aten.set_.source_Storage_storage_offset(
            tensor, placeholder, offset, layout.shape, layout.strides
        )
    set_ref(tensor, ref)


def stand_in(layout: Layout, offset: int = 0) -> torch.Tensor:
    """A meta tensor with this layout."""
    memory = torch.empty(offset + layout.extent, dtype=layout.dtype, device="meta")
    return lay_out(memory, layout, offset)


def lay_out(memory: torch.Tensor, layout: Layout, offset: int) -> torch.Tensor:
    """A view of the storage of an ordinary tensor."""
    tensor = torch.empty(0, dtype=layout.dtype, device=memory.device)
    tensor.set_(memory.untyped_storage(), offset, layout.shape, layout.strides)
    _set_flags(tensor, layout)
    return tensor
