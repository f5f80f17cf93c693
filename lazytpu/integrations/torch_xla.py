"""Keeps accelerate and transformers from PyTorch/XLA, which they prefer if it is installed."""

import sys
from collections.abc import Iterator
from importlib.util import find_spec

from lazytpu.patching import When, changes, patch
from lazytpu.settings import gpu_script

#: The modules that cache USE_TORCH_XLA at import, and the value that means off in each.
_SWITCHES = {"accelerate.utils.imports": False, "transformers.utils.import_utils": "0"}


def _switched_off() -> Iterator[changes.Change]:
    for module, off in _SWITCHES.items():
        yield changes.add(f"{module}:USE_TORCH_XLA", off)
        yield changes.add(f"{module}:_torch_xla_available", False)
        yield changes.clear_cache(f"{module}:is_torch_xla_available")


def _may_be_found() -> bool:
    return gpu_script.is_running or "torch_xla" in sys.modules or find_spec("torch_xla") is not None


#: Best applied before they load, so that they do not even import `torch_xla`.
SWITCH_OFF = patch(
    When.ACCELERATE,
    "`USE_TORCH_XLA=0`, and accelerate's and transformers's copies of it, if `torch_xla` "
    "is installed, and under `run`",
    changes.put("os:environ", "USE_TORCH_XLA", "0"),
    *_switched_off(),
    why="Both would pick its device",
    test="integrations/test_torch_xla.py::test_trainer_stays_on_the_device",
    only_if=_may_be_found,
    waits_for_import=True,
)
