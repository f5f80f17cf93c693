"""NCCL and XLA are the `lazytpu` back end, and processes that the script spawns run as it does."""

from importlib import import_module
from typing import Any

import torch.distributed as dist

from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.runner import devices
from lazytpu.runner.cuda_module import if_gpu_expected
from lazytpu.settings import gpu_script


class _InstallsWhenUnpickled:
    def __reduce__(self) -> Any:
        return import_module("lazytpu.runner").install, ()


def _prepare_child(original: Any, name: str) -> dict[str, Any]:
    """A spawned process unpickles this before it imports the script."""
    return original(name) | {"lazytpu": _InstallsWhenUnpickled()}


def _new_group(
    original: Any, size: int, rank: int, ranks: list[int], backend: Any, *args: Any, **kwargs: Any
) -> Any:
    """Replaces NCCL, XLA, and Gloo in the ranks' default group. Others are for CPU tensors."""
    is_for_device = "nccl" in backend or backend == "xla"
    if not is_for_device and (ranks or gpu_script.is_spmd or not backend.endswith("gloo")):
        return original(size, rank, ranks, backend, *args, **kwargs)
    group, store = original(size, rank, ranks, dist.Backend(DEVICE_TYPE), *args, **kwargs)
    if store is not None and is_for_device:
        dist.distributed_c10d._world.pg_map[group] = backend, store  # for `get_backend`
    return group, store


def _without_device_id(original: Any, *args: Any, device_id: Any = None, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def _default_timeout(original: Any, backend: Any) -> Any:
    return original(DEVICE_TYPE if backend == "nccl" else backend)


def _mesh(original: Any, self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    is_spmd = device_type == "xla" and gpu_script.is_spmd  # PyTorch then calls `torch_xla`
    original(self, "xla" if is_spmd else devices.translated_type(device_type), *args, **kwargs)


patch(
    When.RUN,
    'The back ends `"nccl"`, `"xla"` and, for the default group, `"gloo"`; and `DeviceMesh`',
    changes.wrap("torch.distributed.distributed_c10d:_new_process_group_helper", _new_group),
    changes.wrap("torch.distributed.distributed_c10d:_get_default_timeout", _default_timeout),
    changes.wrap("torch.distributed:init_process_group", _without_device_id),
    changes.wrap("torch.distributed:new_group", _without_device_id),
    changes.replace("torch.distributed:is_nccl_available", if_gpu_expected(lambda: True, False)),
    changes.wrap("torch.distributed.device_mesh:DeviceMesh.__init__", _mesh),
    why="They are the `lazytpu` back end, and this device",
    test="runner/test_scripts.py::test_gpt_on_two_processes",
)
patch(
    When.RUN,
    changes.wrap("multiprocessing.spawn:get_preparation_data", _prepare_child),
    why="A spawned process gets these patches too",
    test="runner/test_scripts.py::test_the_script_keeps_its_process",
)
