"""Gives a script the modules of this folder when it imports those of `flash_attn`."""

import importlib
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from lazytpu.patching import When, changes, patch
from lazytpu.runner.xla.importing import is_needed

_ROOT = "flash_attn"
#: For each of the package's modules, ours.
_MODULES = {
    _ROOT: "interface",
    f"{_ROOT}.flash_attn_interface": "interface",
    f"{_ROOT}.bert_padding": "padding",
    f"{_ROOT}.layers": None,
    f"{_ROOT}.layers.rotary": "rotary",
}


class _Importer:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != _ROOT:
            return None
        if name not in _MODULES:
            raise ModuleNotFoundError(
                f"lazytpu has no {name}, which needs a GPU. It has {', '.join(_MODULES)}. For the "
                "rest use PyTorch's own ops, which XLA fuses."
            )
        # A library that only looks for the package would expect all of it.
        if name == _ROOT and not is_needed() and PathFinder.find_spec(name) is None:
            return None
        return ModuleSpec(name, self, origin="lazytpu", is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if home := _MODULES[module.__name__]:
            ours = importlib.import_module(f"{__package__}.{home}")
            vars(module).update({name: getattr(ours, name) for name in ours.__all__})
        vars(module)["__version__"] = "2.8.3"


_importer = _Importer()
IMPORTER = patch(
    When.RUN,
    "An importer of `flash_attn`",
    changes.call(
        "sys:meta_path",
        lambda finders: finders.insert(0, _importer),
        lambda finders: finders.remove(_importer),
    ),
    why="Its kernels need a GPU. A script gets the same functions on this device",
    test="runner/test_flash_attn_package.py::test_a_script_imports_it_under_run",
)
