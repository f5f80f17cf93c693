"""Libraries that check a device's name against a list of their own, and would refuse ours.

Each is patched when it is imported, before lazytpu or after. None is imported from here.
"""

import contextlib
from typing import Any

from lazytpu.patching import changes, import_hook
from lazytpu.patching.table import When, patch
from lazytpu.record.tensor import DEVICE_TYPE


def _validate_other_devices(validate: Any, device_type: str) -> None:
    if device_type != DEVICE_TYPE:
        validate(device_type)


def _open_for(
    safe_open: Any, filename: Any, framework: str, device: Any = "cpu", **options: Any
) -> Any:
    """`load_file` and `load_model` open their file through this name."""
    if str(device).partition(":")[0] != DEVICE_TYPE:
        return safe_open(filename, framework, device, **options)
    return _UploadingFile(safe_open(filename, framework, "cpu", **options), device)


class _UploadingFile(contextlib.AbstractContextManager):
    def __init__(self, file: Any, device: Any) -> None:
        self._file, self._device = file, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __exit__(self, *error: Any) -> None:
        self._file.__exit__(*error)

    def get_tensor(self, name: str) -> Any:
        return self._file.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}


_finder = import_hook.Finder()

patch(
    When.IMPORT,
    "An import hook",
    changes.call(
        "sys:meta_path",
        lambda finders: finders.insert(0, _finder),
        lambda finders: finders.remove(_finder),
    ),
    why="A module is then patched when it is imported, and lazytpu need not import it",
    test="patching/test_table.py::test_a_patch_can_wait_for_its_module",
)
patch(
    When.IMPORT,
    "The list of devices in `kernels`",
    *(
        changes.wrap(f"{module}:_validate_device_type", _validate_other_devices, optional=True)
        for module in ("kernels._internals.layer.kernelize", "kernels.layer.kernelize")
    ),
    why="It refuses other names, and transformers calls it on `train()` and `eval()`. It "
    "finds no kernel for this device and keeps PyTorch's layers",
    test="device/test_patched_torch.py::test_kernels_keeps_pytorchs_layers",
    waits_for_import=True,
)
patch(
    When.IMPORT,
    "`safetensors.torch.safe_open`",
    changes.wrap("safetensors.torch:safe_open", _open_for),
    why='It refuses `device="lazytpu"`',
    test="device/test_saving.py::test_safetensors_sees_ties",
    waits_for_import=True,
)
