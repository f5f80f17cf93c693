"""Sharded checkpoints, in the format of `torch.distributed.checkpoint`."""

import contextlib
import os
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.parallel.checkpoints import folders, writing
from lazytpu.parallel.checkpoints.reading import Reader
from lazytpu.parallel.checkpoints.restoring import Restoration


def save_checkpoint(state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Writes modules, optimizers, tensors and plain values, such as `{"model": m, "step": 7}`.

    Every host or rank calls it, and writes its own parts to the folder `path`, which all must see.
    The checkpoint that was there stays whole until the new one is.
    """
    _check(state)
    with _plain_errors(f"cannot save a checkpoint in {path}"):
        writing.save(state, Path(path))


def load_checkpoint(state: MutableMapping[str, Any], path: str | os.PathLike[str]) -> Any:
    """Loads each entry of `state` in place, adds the saved values that it lacks, and returns it.

    Tensors keep the device and sharding that they have now, whatever they had when they were
    saved. A checkpoint holds pickles, so load only those that you trust.
    """
    _check(state)
    if not (Path(path) / folders.METADATA).is_file():
        raise FileNotFoundError(f"there is no complete checkpoint in {path}")
    try:
        with folders.locked(Path(path), to_write=False):
            restoration = Restoration(state, Reader(Path(path)))
    except Exception as error:
        raise LazyTPUError(f"cannot load the checkpoint in {path}: {error}") from error
    restoration.apply()
    return state


def _check(state: Mapping[str, Any]) -> None:
    if where := barrier.executor.why_no_values():
        raise LazyTPUError(f"checkpoints cannot be used {where}")
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise TypeError('a checkpoint takes a dict with string keys, as in {"model": model}')


@contextlib.contextmanager
def _plain_errors(what: str) -> Iterator[None]:
    """PyTorch wraps every failure in a `BaseException`, which `except Exception` misses."""
    try:
        yield
    except dcp.CheckpointException as failure:
        cause = next(iter(failure.failures.values()))[0]
        if not isinstance(cause, Exception):
            raise cause from None
        raise LazyTPUError(f"{what}: {cause}") from cause
