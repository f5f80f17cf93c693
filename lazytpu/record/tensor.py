"""The tensor subclass. Its `__torch_dispatch__` is in `dispatch`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch

from lazytpu.ir import Layout
from lazytpu.tape.storage import Ref, Storage

DEVICE_TYPE = "lazytpu"
torch.utils.rename_privateuse1_backend(DEVICE_TYPE)
DEVICE = torch.device(DEVICE_TYPE, 0)

REF_ATTRIBUTE = "_ref"
#: A device tensor's storage, layout and offset, for code outside this package.
ref_of: Callable[[Any], Ref] = operator.attrgetter(REF_ATTRIBUTE)

_make_wrapper = torch.Tensor._make_wrapper_subclass
_STRIDED = torch.strided


class LazyTPUTensor(torch.Tensor):
    """A tensor on the `lazytpu` device. `LazyTPUTensor(t)` is the same as `t.to("lazytpu")`."""

    _ref: Ref
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, tensor: torch.Tensor) -> LazyTPUTensor:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"LazyTPUTensor takes a tensor, not {type(tensor).__name__}")
        return tensor.to(DEVICE)  # type: ignore[return-value]

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        if tensor_contents is None and self.numel():
            indent = len(type(self).__name__) + 1
            tensor_contents = torch._tensor_str._tensor_str(self.detach().cpu(), indent)
        return torch._tensor_str._str(self, tensor_contents=tensor_contents)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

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


LazyTPUTensor.__module__ = "lazytpu"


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
    tensor._ref = ref


def hand_over_ref(giver: torch.Tensor, taker: torch.Tensor) -> None:
    """For two objects that are about to exchange their `TensorImpl`s."""
    vars(taker)[REF_ATTRIBUTE] = vars(giver).pop(REF_ATTRIBUTE)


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
    tensor._ref = ref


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
