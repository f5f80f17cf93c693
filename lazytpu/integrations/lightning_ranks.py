"""Lightning's own strategies for several processes, with one chip for each."""

from collections.abc import Iterator
from typing import Any

import torch

from lazytpu import settings
from lazytpu.execute.barrier import mark_step
from lazytpu.patching import Function, changes
from lazytpu.record import barrier_policy
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.runtime import chips

#: The strategies that have a process for each device, and work here.
STRATEGIES = ("DDPStrategy", "FSDPStrategy", "ModelParallelStrategy")


def wants_ranks(connector: Any) -> bool:
    """Whether the settings, or the launcher, call for several processes."""
    strategy = connector._strategy_flag
    is_named = not isinstance(strategy, str) or strategy.startswith("ddp")
    is_launched = settings.count("WORLD_SIZE", 1) > 1 or settings.count("SLURM_NTASKS", 1) > 1
    # On GPUs, `devices=2` is two processes, and the batch size is that of each.
    count = str(connector._devices_flag)
    has_gpus = settings.gpu_script.is_running and count.isdecimal() and int(count) > 1
    return is_named or is_launched or has_gpus or connector._num_nodes_flag > 1


def default_count() -> int:
    """It must not start the platform, which would take every chip."""
    launched = chips.processes_on_host()
    return launched if launched > 1 else chips.on_host()


def _is_ours(strategy: Any) -> bool:
    return strategy.root_device.type == DEVICE_TYPE


def _barrier_before(original: Function, strategy: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_ours(strategy):
        mark_step()
    return original(strategy, *args, **kwargs)


def _barrier_after(original: Function, strategy: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(strategy, *args, **kwargs)
    if _is_ours(strategy):
        mark_step()
    return result


def _fabric_step(original: Function, strategy: Any, optimizer: Any, **kwargs: Any) -> Any:
    result = original(strategy, optimizer, **kwargs)
    if _is_ours(strategy):
        barrier_policy.after_framework_step(optimizer)
    return result


def _no_device_ids(original: Function, strategy: Any) -> Any:
    """With any, Lightning would make a CUDA stream."""
    return None if _is_ours(strategy) else original(strategy)


def _autocast_here(original: Function, precision: Any) -> Any:
    if not (vars(precision).get("is_for_lazytpu") and "mixed" in precision.precision):
        return original(precision)
    dtype = torch.bfloat16 if precision.precision == "bf16-mixed" else torch.float16
    return torch.autocast(DEVICE_TYPE, dtype)


def adapt_precision(precision: Any) -> Any:
    """FSDP's own plugin names CUDA in its autocast and in its scaler."""
    if type(precision).__name__ == "FSDPPrecision":
        precision.is_for_lazytpu = True
        if precision.scaler is not None:
            precision.scaler = type(precision.scaler)(DEVICE_TYPE)
    return precision


def strategy_changes(package: str, is_fabric: bool) -> Iterator[changes.Change]:
    parallel, ddp = f"{package}.strategies:ParallelStrategy", f"{package}.strategies:DDPStrategy"
    yield changes.wrap(f"{package}.plugins.precision:FSDPPrecision.forward_context", _autocast_here)
    if is_fabric:
        yield changes.wrap(f"{ddp}._determine_ddp_device_ids", _no_device_ids)
        yield changes.wrap(f"{parallel}.optimizer_step", _fabric_step)
        return
    yield changes.wrap(f"{ddp}.determine_ddp_device_ids", _no_device_ids)
    yield changes.wrap(f"{parallel}.batch_to_device", _barrier_before)
    for stage in ("optimizer", "validation", "test", "predict"):
        yield changes.wrap(f"{parallel}.{stage}_step", _barrier_after)
