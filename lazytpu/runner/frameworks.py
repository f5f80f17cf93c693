"""Each framework gets its integration when the script imports it."""

import os
import sys
from importlib import import_module

from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
from lazytpu.record.tensor import DEVICE_TYPE

_INTEGRATIONS = {
    "accelerate": "accelerate",
    "keras": "keras",
    "lightning": "lightning",
    "lightning_fabric": "lightning",
    "pytorch_lightning": "lightning",
    "transformers": "transformers",
}


def _is_loading(package: str) -> bool:
    return getattr(getattr(sys.modules[package], "__spec__", None), "_initializing", False)


def _integrate(imported: str) -> None:
    """One framework may import another. Their integrations wait until the first is whole."""
    present = [package for package in _INTEGRATIONS if sys.modules.get(package) is not None]
    if any(_is_loading(package) for package in present if package != imported):
        return
    for package in present:
        if package != "keras" or os.environ.get("KERAS_BACKEND") == "torch":
            import_module(f"lazytpu.integrations.{_INTEGRATIONS[package]}")


patch(
    When.RUN,
    "The import of Lightning, Keras, accelerate or transformers",
    changes.put("os:environ", "KERAS_BACKEND", "torch"),
    changes.put("os:environ", "KERAS_TORCH_DEVICE", DEVICE_TYPE),
    *(changes.call(f"{package}:__name__", _integrate) for package in _INTEGRATIONS),
    why="It also imports the integration",
    test="runner/test_scripts.py::test_fine_tuning",
    waits_for_import=True,
)
