"""`python -m lazytpu run`: runs a script that was written for GPUs, with CUDA meaning this device.

Importing this declares the patches. `install` applies them.
"""

from lazytpu import settings
from lazytpu.device.api import torch_module
from lazytpu.patching import table
from lazytpu.runner import (  # noqa: F401  each declares its patches
    attention_choice,
    checkpoints,
    cuda_module,
    cuda_only,
    devices,
    frameworks,
    loops,
    precision,
    processes,
    torchscript,
)


def install() -> None:
    torch_module.init()
    settings.gpu_script.is_running = True
    table.apply(table.When.RUN)
