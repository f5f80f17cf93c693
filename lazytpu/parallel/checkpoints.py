"""Sharded checkpoints, in the format of `torch.distributed.checkpoint`."""

import contextlib
import dataclasses
import os
import pickle
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint._traverse import set_element
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.parallel.chunks import Incoming, Outgoing
from lazytpu.parallel.marking import sharding_of
from lazytpu.record.tensor import LazyTPUTensor, ref_of

_METADATA = ".metadata"
_PARTS_FOLDER = re.compile(r"parts-[0-9a-f]{32}")
Names = Mapping[torch.Tensor, str]


def save_checkpoint(state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Writes modules, optimizers, tensors and plain values, such as `{"model": m, "step": 7}`.

    Every host calls it, and writes its own parts to the folder `path`, which all must see. The
    checkpoint that was there stays whole until the new one is.
    """
    _check(state)
    names = _parameter_names(state)
    tree = {key: _state_dict(value, names) for key, value in state.items()}
    tree = pytree.tree_map_only(LazyTPUTensor, _unviewed, tree)
    barrier.mark_step(wait=True)
    tree = pytree.tree_map_only(LazyTPUTensor, Outgoing.of, tree)

    parts = Path(path) / _by_first_host(lambda: f"parts-{uuid.uuid4().hex}")
    # Copying ahead is done with CUDA streams.
    writer = dcp.FileSystemWriter(parts, per_thread_copy_ahead=0)
    with _plain_errors(f"cannot save a checkpoint in {path}"):
        dcp.save(tree, storage_writer=writer, no_dist=barrier.executor.host_count == 1)
    _by_first_host(lambda: _commit(parts))


def load_checkpoint(state: MutableMapping[str, Any], path: str | os.PathLike[str]) -> Any:
    """Loads each entry of `state` in place, and returns `state`. Every host calls it.

    Tensors keep the device and sharding that they have now, whatever they had when they were
    saved. A checkpoint holds pickles, so load only those that you trust.
    """
    _check(state)
    if not (Path(path) / _METADATA).is_file():
        raise FileNotFoundError(f"there is no complete checkpoint in {path}")
    reader, names = dcp.FileSystemReader(path), _parameter_names(state)
    metadata = reader.read_metadata()
    targets: dict[int, LazyTPUTensor] = {}

    def receiver(target: LazyTPUTensor) -> torch.Tensor:
        made = _receiver(tuple(target.shape), target.dtype, target)
        targets[id(made)] = target
        return made

    def deliver(loaded: torch.Tensor) -> torch.Tensor:
        target = targets.get(id(loaded))
        if isinstance(loaded, Incoming):
            return loaded.upload(target)
        if target is not None:
            target.detach().copy_(loaded)
        return loaded if target is None else target

    tree = {
        key: _saved_optimizer(key, value, names, metadata)
        if isinstance(value, Optimizer)
        else pytree.tree_map_only(LazyTPUTensor, receiver, _state_dict(value, names))
        for key, value in state.items()
    }
    with _plain_errors(f"cannot load the checkpoint in {path}"):
        dcp.load(tree, storage_reader=reader, no_dist=barrier.executor.host_count == 1)
    for key, loaded in pytree.tree_map_only(torch.Tensor, deliver, tree).items():
        if isinstance(state[key], nn.Module):  # its own state dict carries version numbers
            current = state[key].state_dict()
            current.update(loaded)
            state[key].load_state_dict(current)
        elif hasattr(state[key], "load_state_dict"):
            state[key].load_state_dict(loaded)
        else:
            state[key] = loaded
    return state


def _check(state: Mapping[str, Any]) -> None:
    if where := barrier.executor.why_no_values():
        raise LazyTPUError(f"checkpoints cannot be used {where}")
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise TypeError('a checkpoint takes a dict with string keys, as in {"model": model}')


def _parameter_names(state: Mapping[str, Any]) -> Names:
    modules = {key: value for key, value in state.items() if isinstance(value, nn.Module)}
    return {
        parameter: name
        for key, module in modules.items()
        for name, parameter in module.named_parameters(key if len(modules) > 1 else "")
    }


def _optimizer_parameters(optimizer: Optimizer, names: Names) -> dict[str, torch.Tensor]:
    """By name, as in PyTorch's `get_state_dict`, or by position if no module has them."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {
        names.get(parameter, f"#{index}"): parameter for index, parameter in enumerate(parameters)
    }


def _state_dict(value: Any, names: Names) -> Any:
    if not isinstance(value, Optimizer):
        return value.state_dict() if hasattr(value, "state_dict") else value
    keys, packed = list(_optimizer_parameters(value, names)), value.state_dict()
    return {
        "state": {keys[index]: entry for index, entry in packed["state"].items()},
        "param_groups": [
            group | {"params": [keys[index] for index in group["params"]]}
            for group in packed["param_groups"]
        ],
    }


def _saved_optimizer(key: str, optimizer: Optimizer, names: Names, metadata: Any) -> dict[str, Any]:
    """Room for the saved state. A new optimizer has none of its own to load into."""
    parameters = _optimizer_parameters(optimizer, names)
    tree: dict[str, Any] = {"state": {}}
    for flat, (root, *route) in metadata.planner_data.items():
        if root != key or not route:
            continue
        owner = parameters.get(route[1]) if route[0] == "state" else None
        if route[0] == "state" and owner is None:
            raise LazyTPUError(
                f"the checkpoint's {key!r} has state for {route[1]!r}, which is not among this "
                "optimizer's parameters. Pass the model along with it, as when it was saved."
            )
        saved, room = metadata.state_dict_metadata[flat], None
        if isinstance(saved, dcp.TensorStorageMetadata):
            room = _receiver(tuple(saved.size), saved.properties.dtype, owner)
        set_element(tree, tuple(route), room)
    if "param_groups" not in tree:
        raise LazyTPUError(f"the checkpoint has no optimizer named {key!r}")
    return tree


def _receiver(shape: tuple[int, ...], dtype: torch.dtype, like: Any) -> torch.Tensor:
    sharding = sharding_of(like) if like is not None and shape == like.shape else None
    if sharding is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return Incoming(shape, dtype, sharding)


def _unviewed(tensor: LazyTPUTensor) -> torch.Tensor:
    storage, layout, _ = ref_of(tensor)
    return tensor if layout is storage.layout else tensor.detach().clone()


def _commit(parts: Path) -> None:
    """One rename makes the new parts the checkpoint. Only then are the old ones removed."""
    folder, metadata = parts.parent, dcp.FileSystemReader(parts).read_metadata()
    for index, place in metadata.storage_data.items():
        if not (parts / place.relative_path).is_file():
            raise LazyTPUError(f"{folder} lacks another host's part: it must be on a shared disk")
        moved = f"{parts.name}/{place.relative_path}"
        metadata.storage_data[index] = dataclasses.replace(place, relative_path=moved)
    with open(parts / "commit", "wb") as file:
        pickle.dump(metadata, file)
        file.flush()
        os.fsync(file.fileno())
    _sync_folder(parts)
    os.replace(parts / "commit", folder / _METADATA)
    _sync_folder(folder)
    for old in folder.iterdir():
        if _PARTS_FOLDER.fullmatch(old.name) and old != parts:
            shutil.rmtree(old, ignore_errors=True)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _by_first_host(action: Callable[[], Any]) -> Any:
    """Every host gets its result, or its error."""
    if barrier.executor.host_count == 1:
        return action()
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [action()]
        except (OSError, LazyTPUError) as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


@contextlib.contextmanager
def _plain_errors(what: str) -> Iterator[None]:
    """PyTorch wraps every failure in a `BaseException`, which `except Exception` misses."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as failure:
        cause = next(iter(failure.failures.values()))[0]
        if not isinstance(cause, Exception):
            raise cause from None
        raise LazyTPUError(f"{what}: {cause}") from cause
