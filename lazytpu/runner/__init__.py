"""`python -m lazytpu run`: runs a script that was written for GPUs or for PyTorch/XLA.

Importing this declares the patches. `install` applies them.
"""

from lazytpu import settings
from lazytpu.device.api import torch_module
from lazytpu.integrations import torch_xla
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
from lazytpu.runner.flash_attn import importing as _  # noqa: F401  it declares its patch
from lazytpu.runner.xla import importing  # noqa: F401  it declares its patches


def install() -> None:
    torch_module.init()
    settings.gpu_script.is_running = True
    table.apply(table.When.RUN)
    torch_xla.SWITCH_OFF.apply()
