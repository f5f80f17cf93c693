"""Importing this makes the device the one that `accelerate.Accelerator` picks."""

import os
import warnings
from collections.abc import Iterator
from typing import Any

from lazytpu.device.api import torch_module
from lazytpu.errors import LazyTPUWarning
from lazytpu.integrations import batches, torch_xla
from lazytpu.patching import AnyFunc, When, changes, patch, table, versions
from lazytpu.record import barrier_policy
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE

versions.require("accelerate")
torch_xla.SWITCH_OFF.apply()

from accelerate import DistributedType, PartialState  # noqa: E402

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


def _is_launched(cpu: bool) -> bool:
    return not cpu and int(os.environ.get("LOCAL_RANK", -1)) != -1


def _start(original: AnyFunc, state: Any, cpu: bool = False, **kwargs: Any) -> None:
    """Under a launcher, the `lazytpu` back end replaces the one asked for, such as NCCL."""
    original(state, cpu, **kwargs | ({"backend": DEVICE_TYPE} if _is_launched(cpu) else {}))


def _choose_backend(original: AnyFunc, state: Any, cpu: bool = False, *rest: Any) -> Any:
    """`MULTI_GPU` is accelerate's kind of job with one process for each device."""
    if not _is_launched(cpu):
        return original(state, cpu, *rest)
    state.device = DEVICE
    return DEVICE_TYPE, DistributedType.MULTI_GPU


def _send_batch(original: AnyFunc, batch: Any, device: Any, **options: Any) -> Any:
    mesh = batches.all_chips() if device == DEVICE and PartialState().num_processes == 1 else None
    return batches.to_device(batch, mesh) if mesh else original(batch, device, **options)


def _with_barriers(original: AnyFunc, loader: Any) -> Iterator[Any]:
    return (
        barrier_policy.between(original(loader)) if _is_ours(PartialState()) else original(loader)
    )


def _pad(original: AnyFunc, accelerator: Any, tensor: Any, *args: Any, **kw: Any) -> Any:
    """One process has nothing to pad to, and accelerate would read from the device to find out."""
    is_alone = _is_ours(accelerator) and accelerator.num_processes == 1
    return tensor if is_alone else original(accelerator, tensor, *args, **kw)


def _step(original: AnyFunc, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(optimizer, *args, **kwargs)
    if _is_ours(optimizer.accelerator_state):
        barrier_policy.after_framework_step(optimizer)
    return result


# Setting ACCELERATE_TORCH_DEVICE would overrule `cpu=True`, and reach child processes.
patch(
    When.ACCELERATE,
    changes.replace("accelerate:PartialState.default_device", property(lambda _: DEVICE)),
    why="It selects the device",
    test="integrations/test_transformers.py::test_accelerator_matches_cpu",
)
patch(
    When.ACCELERATE,
    changes.wrap("accelerate:PartialState.__init__", _start),
    changes.wrap("accelerate:PartialState._prepare_backend", _choose_backend),
    why="Under `torchrun` each process would train alone",
    test="runner/test_scripts.py::test_frameworks_on_two_hosts",
)
patch(
    When.ACCELERATE,
    changes.wrap("accelerate.data_loader:send_to_device", _send_batch),
    why="One process splits each batch among all its chips",
    test="integrations/test_several_chips.py::test_accelerate_splits_batches",
)
patch(
    When.ACCELERATE,
    changes.wrap("accelerate.data_loader:DataLoaderShard.__iter__", _with_barriers),
    changes.wrap("accelerate.data_loader:DataLoaderDispatcher.__iter__", _with_barriers),
    why="Barriers",
    test="integrations/test_transformers.py::test_accelerator_matches_cpu",
)
patch(
    When.ACCELERATE,
    changes.wrap("accelerate.optimizer:AcceleratedOptimizer.step", _step),
    why="A barrier, for a loop with no prepared loader",
    test="integrations/test_transformers.py::test_a_prepared_optimizer_ends_the_step",
)
patch(
    When.ACCELERATE,
    changes.wrap("accelerate:Accelerator.pad_across_processes", _pad),
    why="With one process it would read from the device for nothing",
    test="integrations/test_transformers.py::test_trainer_matches_cpu",
)
table.apply(When.ACCELERATE)
