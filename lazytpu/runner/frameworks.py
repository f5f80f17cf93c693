"""Each framework gets its integration when the script imports it."""

import os
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from lazytpu.integrations.lightning_connector import CONNECTORS
from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.runtime import chips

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
    """One framework may import another, so integrations wait until none is half loaded."""
    present = [package for package in _INTEGRATIONS if sys.modules.get(package) is not None]
    if any(_is_loading(package) for package in present if package != imported):
        return
    for package in present:
        if package != "keras" or os.environ.get("KERAS_BACKEND") == "torch":
            import_module(f"lazytpu.integrations.{_INTEGRATIONS[package]}")


def _connect(init: Any, connector: Any, **options: Any) -> None:
    if options.get("strategy") == "xla":
        options |= {"strategy": "auto", "accelerator": "tpu"}
    is_tpu = options.get("accelerator") in ("tpu", "xla")
    if is_tpu and options.get("devices", "auto") in ("auto", -1, "-1"):
        options["devices"] = chips.most_processes()  # the batch size is that of each
    if is_tpu or options.get("accelerator") in ("gpu", "cuda"):
        options["accelerator"] = DEVICE_TYPE
        gpus = options.get("devices")
        gpus = gpus.strip(",").split(",") if isinstance(gpus, str) and "," in gpus else gpus
        if isinstance(gpus, list | tuple):
            options["devices"] = len(gpus)
    init(connector, **options)


def _through_the_runner(original: Any) -> list[str]:
    python, *rest = original()
    return [python, "-m", "lazytpu", "run", *rest]


def _lightning_changes() -> Iterator[changes.Change]:
    for package, connector in CONNECTORS.items():
        launcher = f"{package}.strategies.launchers.subprocess_script"
        yield changes.wrap(f"{package}.{connector}.__init__", _connect)
        yield changes.wrap(f"{launcher}:_basic_subprocess_cmd", _through_the_runner)
    for package in ("lightning.fabric", "lightning_fabric"):
        requirement = f"{package}.accelerators.xla:_XLA_AVAILABLE"
        yield changes.add(f"{requirement}.available", False)
        yield changes.add(f"{requirement}.message", 'Under lazytpu, give accelerator="tpu".')


patch(
    When.RUN,
    "Lightning's `accelerator` and `devices`, the command of the processes that it starts, and its "
    "test for `torch_xla`",
    *_lightning_changes(),
    why="A GPU or a TPU is a chip, with a process of its own that runs as this one does",
    test="runner/test_scripts.py::test_frameworks_on_two_hosts",
    waits_for_import=True,
)
patch(
    When.RUN,
    changes.replace("transformers.training_args:is_torch_tf32_available", lambda: True),
    why="`tf32=True` would be refused without a GPU",
    test="runner/test_scripts.py::test_frameworks_on_two_hosts",
    waits_for_import=True,
)
patch(
    When.RUN,
    "The import of Lightning, Keras, accelerate or transformers",
    changes.put("os:environ", "KERAS_BACKEND", "torch"),
    changes.put("os:environ", "KERAS_TORCH_DEVICE", DEVICE_TYPE),
    *(changes.call(f"{package}:__name__", _integrate) for package in _INTEGRATIONS),
    why="It also imports the integration",
    test="runner/test_scripts.py::test_frameworks_on_two_hosts",
    waits_for_import=True,
)
