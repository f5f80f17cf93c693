"""Libraries that check a device's name against a list of their own, and would refuse ours.

Each is amended when it is imported, before lazytpu or after. None is imported from here.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lazytpu.record.tensor import DEVICE_TYPE


def _accept_in_kernels(module: Any) -> None:
    """transformers asks `kernels` for faster layers. It has none for us, and keeps PyTorch's."""
    validate = getattr(module, "_validate_device_type", None)

    def validate_others(device_type: str) -> None:
        if validate is not None and device_type != DEVICE_TYPE:
            validate(device_type)

    module._validate_device_type = validate_others


def _accept_in_safetensors(module: Any) -> None:
    """`load_file` and `load_model` open their file through this name."""
    safe_open = module.safe_open

    @functools.wraps(safe_open, updated=())
    def open_for(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if str(device).partition(":")[0] != DEVICE_TYPE:
            return safe_open(filename, framework, device, **options)
        return _UploadingFile(safe_open(filename, framework, "cpu", **options), device)

    module.safe_open = open_for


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


_amendments: dict[str, Callable[[Any], None]] = {}


class _AmendingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _amendments[module.__name__](module)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _amendments:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                spec.loader = spec.loader and _AmendingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def register() -> None:
    sys.meta_path.insert(0, _Finder())
    amend("kernels._internals.layer.kernelize", _accept_in_kernels)
    amend("kernels.layer.kernelize", _accept_in_kernels)  # its home in older releases
    amend("safetensors.torch", _accept_in_safetensors)


def amend(name: str, amendment: Callable[[Any], None]) -> None:
    """Calls `amendment` with the module of this name, now or once it has been imported."""
    _amendments[name] = amendment
    if sys.modules.get(name) is not None:
        amendment(sys.modules[name])
