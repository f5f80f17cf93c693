"""Has optimizers and gradient clipping take their foreach paths, and watches for their steps."""

from importlib import import_module

from lazytpu.frontend import missing_barrier
from lazytpu.frontend.tensor import LazyTPUTensor


def patch() -> None:
    optimizer = import_module("torch.optim.optimizer")
    for module in (optimizer, import_module("torch.utils._foreach_utils")):
        module._foreach_supported_types.append(LazyTPUTensor)
    optimizer.register_optimizer_step_post_hook(missing_barrier.after_optimizer_step)
