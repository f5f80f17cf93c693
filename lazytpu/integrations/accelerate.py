"""Importing this makes the device the one that `accelerate.Accelerator` picks."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from lazytpu.device import torch_module
from lazytpu.errors import LazyTPUWarning
from lazytpu.integrations import barriers, torch_xla, versions
from lazytpu.integrations.patching import around
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE

versions.require("accelerate")
torch_xla.switch_off()

from accelerate import Accelerator, PartialState, data_loader  # noqa: E402
from accelerate.optimizer import AcceleratedOptimizer  # noqa: E402

__all__: list[str] = []

torch_module.init()
# Not by ACCELERATE_TORCH_DEVICE, which overrules `cpu=True` and reaches child processes.
PartialState.default_device = property(lambda _: DEVICE)
if PartialState._shared_state.get("device", DEVICE) not in (DEVICE, None):
    warnings.warn(
        f"accelerate has already chosen the device {PartialState._shared_state['device']}, and "
        "keeps it. Import lazytpu's integration before making an Accelerator or TrainingArguments.",
        LazyTPUWarning,
        stacklevel=1,
    )


def _is_ours(state: Any) -> bool:
    return state.device.type == DEVICE_TYPE


def _with_barriers(original: Callable[..., Any], loader: Any) -> Iterator[Any]:
    return barriers.between(original(loader)) if _is_ours(PartialState()) else original(loader)


for _loader in (data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher):
    around(_loader, "__iter__")(_with_barriers)


@around(Accelerator, "pad_across_processes")
def _pad(original: Callable[..., Any], accelerator: Any, tensor: Any, *args: Any, **kw: Any) -> Any:
    """One process has nothing to pad to, and accelerate would read from the device to find out."""
    is_alone = _is_ours(accelerator) and accelerator.num_processes == 1
    return tensor if is_alone else original(accelerator, tensor, *args, **kw)


@around(AcceleratedOptimizer, "step")
def _step(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(optimizer, *args, **kwargs)
    if _is_ours(optimizer.accelerator_state):
        barriers.after_step_of(optimizer)
    return result
