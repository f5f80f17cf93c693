"""Libraries that know only some devices, and would refuse ours or take a slow way on it.

Each is patched when it is imported, before lazytpu or after. None is imported from here.
"""

import contextlib
from typing import Any

import torch

from lazytpu.patching import When, changes, patch
from lazytpu.patching.stand_ins import stand_in
from lazytpu.record.tensor import DEVICE_TYPE


def _validate_other_devices(validate: Any, device_type: str) -> None:
    if device_type != DEVICE_TYPE:
        validate(device_type)


def _accepting_the_device(module: str) -> changes.Change:
    return changes.wrap(f"{module}:_validate_device_type", _validate_other_devices)


def _stand_in_for(safe_open: Any) -> Any:
    def new(_: type, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if str(device).partition(":")[0] != DEVICE_TYPE:
            return safe_open(filename, framework, device, **options)
        return _UploadingFile(safe_open(filename, framework, "cpu", **options), device)

    return stand_in(safe_open, new)


class _UploadingSlice:
    def __init__(self, part: Any, device: Any) -> None:
        self._part, self._device = part, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)

    def __getitem__(self, index: Any) -> Any:
        return self._part[index].to(self._device)


class _UploadingFile(contextlib.AbstractContextManager):
    def __init__(self, file: Any, device: Any) -> None:
        self._file, self._device = file, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __exit__(self, *error: Any) -> None:
        self._file.__exit__(*error)

    def get_tensor(self, name: str) -> Any:
        return self._file.get_tensor(name).to(self._device)

    def get_slice(self, name: str) -> _UploadingSlice:
        return _UploadingSlice(self._file.get_slice(name), self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}


def _int8_product(safe_int_mm: Any, input: torch.Tensor, mat2: torch.Tensor) -> torch.Tensor:
    if input.device.type == DEVICE_TYPE and input.dtype == mat2.dtype == torch.int8:
        return torch._int_mm(input, mat2)
    return safe_int_mm(input, mat2)


#: The modules that name `safe_open`. One that was imported before lazytpu holds the original.
_OPEN_SAFETENSORS = (
    "safetensors",
    "safetensors.torch",
    "accelerate.utils.modeling",
    "accelerate.utils.offload",
)

patch(
    When.IMPORT,
    "The list of devices in `kernels`",
    _accepting_the_device("kernels.layer").since("0.9").before("0.11.3"),
    _accepting_the_device("kernels.layer.kernelize").since("0.11.3").before("0.19"),
    _accepting_the_device("kernels._internals.layer.kernelize").since("0.19"),
    why="It refuses other names, and transformers calls it on `train()` and `eval()`. It "
    "finds no kernel for this device and keeps PyTorch's layers",
    test="device/kernels/test_overrides.py::test_kernels_keeps_pytorchs_layers",
    waits_for_import=True,
    dispensable=True,
)
patch(
    When.IMPORT,
    *(changes.derive(f"{module}:safe_open", _stand_in_for) for module in _OPEN_SAFETENSORS),
    why='It refuses `device="lazytpu"`',
    test="device/test_saving.py::test_safetensors_sees_ties",
    waits_for_import=True,
    dispensable=True,
)
patch(
    When.IMPORT,
    changes.wrap("torchao.kernel.intmm:safe_int_mm", _int8_product).since("0.18"),
    why="It reads its operand on the host to look at its `repr`, and multiplies in int32 or on the "
    "CPU unless the device is CUDA",
    test="libraries/test_torchao.py::test_quantized_weights",
    waits_for_import=True,
    dispensable=True,
)
