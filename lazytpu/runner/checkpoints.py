"""`torch.load` puts tensors where a GPU script expects them.

A saved file names only the CPU, so that it opens anywhere. One more record in it says which of its
storages came from the device.
"""

import threading
from typing import Any

import torch

from lazytpu.patching import When, changes, patch
from lazytpu.record.objects import storages
from lazytpu.runner import devices

_RECORD = ".lazytpu_on_device"
#: During a save, `on_device` says of each storage with any bytes whether it is on the device.
_saving = threading.local()


def _tag(original: Any, storage: Any) -> str:
    if hasattr(_saving, "on_device") and storage.nbytes():
        _saving.on_device[storage._cdata] = isinstance(storage, storages.DeviceStorage)
    return original(storage)


def _save(original: Any, obj: Any, archive: Any, *args: Any, **kwargs: Any) -> None:
    on_device: dict[int, bool] = {}
    with changes.assigned(_saving, "on_device", on_device):
        original(obj, archive, *args, **kwargs)
    if any(flags := bytes(on_device.values())) and not hasattr(_saving, "is_for_cpu"):
        archive.write_record(_RECORD, flags, len(flags))


def save_for_cpu(obj: Any, file: Any) -> None:
    """`torch.save`, of a file whose tensors load on the CPU."""
    with changes.assigned(_saving, "is_for_cpu", True):
        torch.save(obj, file)


def _load(original: Any, archive: Any, map_location: Any, *args: Any, **kwargs: Any) -> Any:
    names_one_device = isinstance(map_location, str | bytes | torch.device)
    if names_one_device or not archive.has_record(_RECORD):
        return original(archive, map_location, *args, **kwargs)
    flags = iter(archive.get_record(_RECORD))
    restore = torch.serialization._get_restore_location(map_location)

    def as_saved(storage: Any, location: str) -> Any:
        return restore(storage, "cuda:0" if storage.nbytes() and next(flags, 0) else location)

    return original(archive, as_saved, *args, **kwargs)


def _restore(original: Any, storage: Any, location: str) -> Any:
    return storages.from_host(storage) if devices.is_gpu(location) else original(storage, location)


def _check_location(original: Any, map_location: Any = None) -> Any:
    return original(devices.translated(map_location))


patch(
    When.RUN,
    changes.wrap("torch.serialization:location_tag", _tag),
    changes.wrap("torch.serialization:_save", _save),
    changes.wrap("torch.serialization:_load", _load),
    changes.wrap("torch.serialization:default_restore_location", _restore),
    changes.wrap("torch.jit._serialization:validate_map_location", _check_location),
    why="What was saved from a GPU or from this device, or is mapped to CUDA, loads onto this "
    "device",
    test="runner/test_scripts.py::test_cuda_means_this_device",
)
