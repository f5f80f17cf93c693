"""PyTorch on TPUs. Importing this registers the torch device `"lazytpu"`."""

from lazytpu.counters import metrics, reset_metrics
from lazytpu.device import registration as _registration
from lazytpu.frontend.step import mark_step
from lazytpu.frontend.tensor import LazyTPUTensor

__version__ = "0.1.0"
__all__ = ["LazyTPUTensor", "mark_step", "metrics", "reset_metrics"]

_registration.register()
