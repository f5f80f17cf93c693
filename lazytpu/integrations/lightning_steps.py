"""Gives Lightning's strategies their barriers, and keeps those for several processes off CUDA."""

from collections.abc import Iterator
from typing import Any

import torch

from lazytpu.execute import preemption
from lazytpu.execute.barrier import mark_step
from lazytpu.patching import AnyFunc, changes
from lazytpu.record import barrier_policy
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE


def _is_ours(strategy: Any) -> bool:
    return strategy.root_device.type == DEVICE_TYPE


def _barrier_before(original: AnyFunc, strategy: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_ours(strategy):
        mark_step()
    return original(strategy, *args, **kwargs)


def _barrier_after(original: AnyFunc, strategy: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(strategy, *args, **kwargs)
    if _is_ours(strategy):
        mark_step()
    return result


def _fabric_step(original: AnyFunc, strategy: Any, optimizer: Any, **kwargs: Any) -> Any:
    result = original(strategy, optimizer, **kwargs)
    if _is_ours(strategy):
        barrier_policy.after_framework_step(optimizer)
    return result


def _with_barriers(original: AnyFunc, loader: Any) -> Iterator[Any]:
    return barrier_policy.between(original(loader)) if loader.device == DEVICE else original(loader)


def _no_device_ids(original: AnyFunc, strategy: Any) -> Any:
    """Given device ids, Lightning would make a CUDA stream."""
    return None if _is_ours(strategy) else original(strategy)


def _autocast_here(original: AnyFunc, precision: Any) -> Any:
    if not (vars(precision).get("is_for_lazytpu") and "mixed" in precision.precision):
        return original(precision)
    dtype = torch.bfloat16 if precision.precision == "bf16-mixed" else torch.float16
    return torch.autocast(DEVICE_TYPE, dtype)


def _stop_if_terminated(original: AnyFunc, loop: Any) -> None:
    """Every rank's handler for SIGTERM runs at one step, so each knows without asking."""
    if not (_is_ours(loop.trainer.strategy) and preemption.peers):
        original(loop)
    elif loop.trainer.received_sigterm:
        raise original.__globals__["SIGTERMException"]


def _note_sigterm(original: AnyFunc, connector: Any, number: int, frame: Any) -> None:
    if not _is_ours(strategy := connector.trainer.strategy):
        return original(connector, number, frame)
    if strategy.launcher is not None and not connector.received_sigterm:
        strategy.launcher.kill(number)
    connector.received_sigterm = True


def without_broadcasts(package: str) -> Iterator[changes.Change]:
    loop = f"{package}.loops.training_epoch_loop:_TrainingEpochLoop"
    connector = f"{package}.trainer.connectors.signal_connector:_SignalConnector"
    yield changes.wrap(f"{loop}._broadcast_sigterm_tensor", _stop_if_terminated).since("2.5.2")
    yield changes.wrap(f"{connector}._sigterm_notifier_fn", _note_sigterm)


def barriers(package: str) -> Iterator[changes.Change]:
    strategy = f"{package}.strategies:Strategy"
    if "fabric" in package:
        yield changes.wrap(f"{strategy}.optimizer_step", _fabric_step)
        yield changes.wrap(f"{package}.wrappers:_FabricDataLoader.__iter__", _with_barriers)
        return
    yield changes.wrap(f"{package}.strategies:ParallelStrategy.batch_to_device", _barrier_before)
    for stage in ("optimizer", "validation", "test", "predict"):
        yield changes.wrap(f"{strategy}.{stage}_step", _barrier_after)


def without_cuda(package: str) -> Iterator[changes.Change]:
    device_ids = "_determine_ddp_device_ids" if "fabric" in package else "determine_ddp_device_ids"
    yield changes.wrap(f"{package}.strategies:DDPStrategy.{device_ids}", _no_device_ids)
    yield changes.wrap(f"{package}.plugins.precision:FSDPPrecision.forward_context", _autocast_here)
