"""Importing this makes the device the one that `accelerate.Accelerator` picks."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from lazytpu.device import torch_module
from lazytpu.errors import LazyTPUWarning
from lazytpu.integrations import barriers, torch_xla, versions
from lazytpu.patching import changes, table
from lazytpu.patching.table import When, patch
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE

versions.require("accelerate")
torch_xla.SWITCH_OFF.apply()

from accelerate import PartialState  # noqa: E402

__all__: list[str] = []

torch_module.init()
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


def _pad(original: Callable[..., Any], accelerator: Any, tensor: Any, *args: Any, **kw: Any) -> Any:
    """One process has nothing to pad to, and accelerate would read from the device to find out."""
    is_alone = _is_ours(accelerator) and accelerator.num_processes == 1
    return tensor if is_alone else original(accelerator, tensor, *args, **kw)


def _step(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(optimizer, *args, **kwargs)
    if _is_ours(optimizer.accelerator_state):
        barriers.after_step_of(optimizer)
    return result


# Not by ACCELERATE_TORCH_DEVICE, which overrules `cpu=True` and reaches child processes.
patch(
    When.ACCELERATE,
    "`PartialState.default_device`",
    changes.replace("accelerate:PartialState.default_device", property(lambda _: DEVICE)),
    why="It selects the device",
    test="integrations/test_transformers.py::test_accelerator_matches_cpu",
)
patch(
    When.ACCELERATE,
    "Iteration of prepared loaders",
    changes.wrap("accelerate.data_loader:DataLoaderShard.__iter__", _with_barriers),
    changes.wrap("accelerate.data_loader:DataLoaderDispatcher.__iter__", _with_barriers),
    why="Barriers",
    test="integrations/test_transformers.py::test_accelerator_matches_cpu",
)
patch(
    When.ACCELERATE,
    "`AcceleratedOptimizer.step`",
    changes.wrap("accelerate.optimizer:AcceleratedOptimizer.step", _step),
    why="A barrier, for a loop with no prepared loader",
    test="integrations/test_transformers.py::test_a_prepared_optimizer_ends_the_step",
)
patch(
    When.ACCELERATE,
    "`pad_across_processes`",
    changes.wrap("accelerate:Accelerator.pad_across_processes", _pad),
    why="With one process it would read from the device for nothing",
    test="integrations/test_transformers.py::test_trainer_matches_cpu",
)
table.apply(When.ACCELERATE)
