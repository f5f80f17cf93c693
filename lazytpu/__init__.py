"""PyTorch on TPUs. Importing this registers the torch device `"lazytpu"`."""

import importlib as _importlib
import random as _random
import sys as _sys
import typing as _typing

from lazytpu import requirements as _requirements
from lazytpu import settings as _settings

_requirements.check()

from lazytpu.counters import metrics  # noqa: E402
from lazytpu.device import registration as _registration  # noqa: E402
from lazytpu.diagnostics.journal import reset_metrics  # noqa: E402
from lazytpu.distributed import backend as _backend  # noqa: E402, F401  it declares a patch
from lazytpu.execute import exiting as _exiting  # noqa: E402, F401  it registers exit handlers
from lazytpu.execute.barrier import mark_step  # noqa: E402
from lazytpu.integrations import async_save as _async_save  # noqa: E402, F401  it declares patches
from lazytpu.integrations import profiler as _profiler  # noqa: E402, F401  it declares a patch
from lazytpu.integrations import serving as _serving  # noqa: E402, F401  it declares patches
from lazytpu.record.tensor import LazyTPUTensor  # noqa: E402

if _typing.TYPE_CHECKING:
    from lazytpu.inspection.explanation import explain
    from lazytpu.inspection.graphs import Graph, graph, last_graph
    from lazytpu.integrations.exporting import export
    from lazytpu.integrations.loader import DeviceLoader
    from lazytpu.parallel import Mesh, preflight, shard
    from lazytpu.record.composites.jax_calls import call_jax
    from lazytpu.record.control_flow.scanning import scan_layers
    from lazytpu.replay.function import jit

__version__ = "0.1.0"
__all__ = [
    "DeviceLoader",
    "Graph",
    "LazyTPUTensor",
    "Mesh",
    "call_jax",
    "explain",
    "export",
    "graph",
    "jit",
    "last_graph",
    "mark_step",
    "metrics",
    "preflight",
    "reset_metrics",
    "scan_layers",
    "shard",
]

#: Imported on first use, to keep `import lazytpu` quick.
_HOMES = {
    "inspection.explanation": ("explain",),
    "inspection.graphs": ("Graph", "graph", "last_graph"),
    "integrations.exporting": ("export",),
    "integrations.loader": ("DeviceLoader",),
    "parallel": ("Mesh", "preflight", "shard"),
    "replay.function": ("jit",),
    "record.composites.jax_calls": ("call_jax",),
    "record.control_flow.scanning": ("scan_layers",),
}


def _imported(name: str) -> _typing.Any:
    """Importing rich draws a random number, and a first call must not move the user's stream."""
    if name in _sys.modules:
        return _importlib.import_module(name)
    stream = _random.getstate()
    try:
        return _importlib.import_module(name)
    finally:
        _random.setstate(stream)


def __getattr__(name: str) -> _typing.Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(_imported(f"lazytpu.{home}"), name)
    raise AttributeError(f"module 'lazytpu' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_registration.register()
if _settings.debug():
    _importlib.import_module("lazytpu.record.debugging").enable_from_environment()
