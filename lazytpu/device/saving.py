"""Lets `torch.save` and `torch.load` take device storages, and save them as the CPU's."""

from typing import Any

import torch

from lazytpu.ir import Layout
from lazytpu.patching import When, changes, patch
from lazytpu.record import copying
from lazytpu.record.objects import storages
from lazytpu.record.objects.pickling import _typed
from lazytpu.record.sparse import entries
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor, ref_of, set_ref

__all__ = ["_typed"]  # stored pickles look for it here

#: Ahead of PyTorch's own entry for devices of this kind, which is 23.
_PRIORITY = 19


def _tag(storage: Any) -> str | None:
    return "cpu" if storage.device.type == DEVICE_TYPE else None


def _restore(storage: Any, location: str) -> Any:
    if location.partition(":")[0] == DEVICE_TYPE and copying.is_ours(torch.device(location)):
        return storages.from_host(storage)
    return None


def _set_tensor_metadata(original: Any, tensor: torch.Tensor, metadata: dict[str, bool]) -> None:
    original(tensor, metadata)
    if isinstance(tensor, LazyTPUTensor):
        storage, _, offset = ref_of(tensor)
        set_ref(tensor, (storage, Layout.of(tensor), offset))


def _reduce(original: Any, tensor: torch.Tensor, protocol: int) -> Any:
    if not entries.is_ours(tensor):
        return original(tensor, protocol)
    parts = (
        *entries.members(tensor.detach()),
        tensor.shape,
        *([tensor.is_coalesced()] if tensor.is_sparse else ()),
    )
    return torch._utils._rebuild_sparse_tensor, (tensor.layout, parts)


patch(
    When.FIRST_USE,
    changes.wrap("torch:Tensor._reduce_ex_internal", _reduce),
    why="A sparse tensor's file would name the device, and so need lazytpu to open",
    test="record/sparse/test_tensors.py::test_files_open_on_the_cpu",
)
patch(
    When.IMPORT,
    changes.call(
        "torch.serialization:register_package", lambda register: register(_PRIORITY, _tag, _restore)
    ),
    why="It saves device storages as CPU ones, and serves `map_location`",
    test="device/test_saving.py::test_views_keep_layout_and_sharing",
)
patch(
    When.FIRST_USE,
    changes.wrap("torch._utils:set_tensor_metadata", _set_tensor_metadata),
    why="Loading sets a tensor's conjugate and negative bits without the dispatcher",
    test="device/test_saving.py::test_views_keep_layout_and_sharing",
)
