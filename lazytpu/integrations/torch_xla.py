"""Keeps accelerate and transformers from PyTorch/XLA, which they prefer if it is installed."""

import os
import sys
from importlib.util import find_spec

#: Each reads USE_TORCH_XLA once, and keeps it in a type of its own.
_SWITCHES = {"accelerate.utils.imports": False, "transformers.utils.import_utils": "0"}


def switch_off() -> None:
    """Call it before they load if that can be done, so that they do not even import it."""
    if "torch_xla" not in sys.modules and find_spec("torch_xla") is None:
        return
    os.environ["USE_TORCH_XLA"] = "0"
    for name, off in _SWITCHES.items():
        if (module := sys.modules.get(name)) is not None:
            vars(module).update(USE_TORCH_XLA=off, _torch_xla_available=False)
            module.is_torch_xla_available.cache_clear()
