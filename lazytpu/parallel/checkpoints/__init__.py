"""Sharded checkpoints, in the format of `torch.distributed.checkpoint`."""

import os
from collections.abc import Mapping, MutableMapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.parallel.checkpoints import background, folders, writing
from lazytpu.parallel.checkpoints.reading import Reader
from lazytpu.parallel.checkpoints.restoring import Restoration


def save_checkpoint(
    state: Mapping[str, Any], path: str | os.PathLike[str], *, wait: bool = True
) -> Future[None] | None:
    """Writes modules, optimizers, tensors and plain values, such as `{"model": m, "step": 7}`.

    Every host or rank calls it, and writes its own parts to the folder `path`, which all must see.
    The checkpoint that was there stays whole until the new one is.

    With `wait=False` it copies the state to the host, and returns a future while a thread writes
    that. The next save or load waits for it, and raises its error if the future has not.
    """
    _check(state)
    background.wait(Path(path))
    write, future = writing.prepare(state, Path(path), in_background=not wait), None
    if wait:
        write()
        background.raise_unseen_failure()  # only now, since this may be the last chance to save
    else:
        try:
            background.raise_unseen_failure()
        finally:
            future = background.start(write)
    return future


def load_checkpoint(state: MutableMapping[str, Any], path: str | os.PathLike[str]) -> Any:
    """Loads each entry of `state` in place, adds the saved values that it lacks, and returns it.

    Tensors keep the device and sharding that they have now, whatever they had when they were
    saved. A checkpoint holds pickles, so load only those that you trust.
    """
    _check(state)
    background.wait(Path(path))
    background.raise_unseen_failure()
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
