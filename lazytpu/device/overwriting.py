"""Raises a pending error before a checkpoint's file is opened, which would destroy the last one."""

import contextlib
import copy
import io
import operator
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lazytpu.diagnostics import journal
from lazytpu.execute import barrier, in_flight
from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import LazyTPUTensor, ref_of, whole
from lazytpu.runtime import client
from lazytpu.tape.sharded import ShardedBuffer
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

_SAVE = torch.serialization.save.__code__
_SCRIPTED = ("ScriptModule", "RecursiveScriptModule")


def _storages_in(obj: Any, pickle_module: Any = pickle) -> list[Storage]:
    """The device storages that `obj` holds, found by pickling all but its bulk data."""
    found: dict[Storage, None] = {}

    class Finder(pickle_module.Pickler):
        def persistent_id(self, item: Any) -> str | None:
            if isinstance(item, LazyTPUTensor):
                found[ref_of(item)[0]] = None
                return "tensor"
            is_bulk = type(item) is bytes or (type(item) is np.ndarray and not item.dtype.hasobject)
            return "data" if is_bulk or torch.is_storage(item) else None

    with contextlib.suppress(Exception):  # the real save raises it again
        Finder(io.BytesIO(), protocol=pickle.HIGHEST_PROTOCOL).dump(obj)
    return list(found)


def _raise_pending(storages: list[Storage]) -> None:
    """Raises what a read of these storages would, and what eager would have raised by now."""
    can_run = not (barrier.executor.why_no_values() or client.in_bad_fork())
    # A thread that saves a copy from the CPU must not take the training loop's error.
    if not (storages or (can_run and threading.current_thread() is threading.main_thread())):
        return
    with state.lock:
        tape = state.tape
        if can_run and not tape.tracing:
            pending = list(filter(tape.is_pending, storages))
            if pending or (tape.checks and client.host_count() == 1):
                barrier.flush(journal.HOST_READ, pending)
            in_flight.finish_all()
        for storage in storages:
            held = storage.buffer
            is_spread = type(held) is ShardedBuffer and client.host_count() > 1
            if not can_run or is_spread or isinstance(held, Exception):
                whole(storage).cpu()


def _open_for_save(original: Any, target: Any, *mode: str) -> Any:
    """`torch.save` looks this function up at each call, also if it was imported by name."""
    frame = sys._getframe(2)
    if frame.f_code is not _SAVE or isinstance(target, io.BytesIO):
        return original(target, *mode)
    storages = _storages_in(frame.f_locals["obj"], frame.f_locals["pickle_module"])
    try:
        _raise_pending(storages)
    except Exception as error:
        if isinstance(target, str | os.PathLike):
            raise
        return _raising_after(original(target, *mode), error)
    return original(target, *mode)


@contextlib.contextmanager
def _raising_after(opener: Any, error: Exception) -> Iterator[Any]:
    """For a file that the caller has already emptied: saves the last good state, then raises."""
    with opener as opened:
        yield opened
    raise error


def _save_script(original: Any, module: Any, f: Any, **kwargs: Any) -> None:
    storages = _storages_in(_tensors(module))
    _raise_pending(storages)
    if storages:
        Path(f).write_bytes(module.save_to_buffer(**kwargs))
    else:
        original(module, f, **kwargs)


def _script_to_buffer(original: Any, module: Any, *args: Any, **kwargs: Any) -> bytes:
    """C++ cannot read a device tensor's memory, so it gets a copy of the module on the CPU."""
    if any(isinstance(tensor, LazyTPUTensor) for tensor in _tensors(module)):
        with torch.no_grad():
            trained, module = module.named_parameters(), copy.deepcopy(module).cpu()
        for name, parameter in trained:
            operator.attrgetter(name)(module).requires_grad_(parameter.requires_grad)
    return original(module, *args, **kwargs)


def _checked_first(target: str, contents: Callable[[Any], Any] = lambda _: None) -> changes.Change:
    """Wraps a saving function. `contents` finds the tensors in its first argument."""

    def save(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        _raise_pending(_storages_in(contents(args[0])) if args else [])
        return original(*args, **kwargs)

    return changes.wrap(target, save)


def _tensors(*modules: torch.nn.Module) -> list[torch.Tensor]:
    return [x for module in modules for x in (*module.parameters(), *module.buffers())]


def _variables(model: Any) -> list[Any]:
    holders = model, getattr(model, "optimizer", None)
    return [x._value for holder in holders for x in getattr(holder, "variables", ())]


patch(
    When.FIRST_USE,
    changes.wrap("torch.serialization:_open_zipfile_writer", _open_for_save),
    changes.wrap("torch.serialization:_open_file_like", _open_for_save),
    *(changes.wrap(f"torch.jit:{name}.save", _save_script) for name in _SCRIPTED),
    *(changes.wrap(f"torch.jit:{name}.save_to_buffer", _script_to_buffer) for name in _SCRIPTED),
    why="A pending error is raised before the last checkpoint is overwritten",
    test="device/test_overwriting.py::test_a_late_error_leaves_the_last_checkpoint",
)
patch(
    When.FIRST_USE,
    _checked_first("torch.distributed.checkpoint.state_dict_saver:_save_state_dict"),
    _checked_first("transformers.modeling_utils:PreTrainedModel.save_pretrained", _tensors),
    _checked_first("transformers.trainer:Trainer._save_checkpoint"),
    _checked_first("accelerate.accelerator:Accelerator.save_model"),
    _checked_first("accelerate.accelerator:Accelerator.save_state", lambda x: _tensors(*x._models)),
    _checked_first("keras.src.saving.saving_lib:save_model", _variables),
    _checked_first("keras.src.saving.saving_lib:save_weights_only", _variables),
    _checked_first("keras.src.legacy.saving.legacy_h5_format:save_model_to_hdf5", _variables),
    why="They delete or open files before they read a tensor, which may raise a pending error",
    test="device/test_overwriting.py::test_a_late_error_leaves_the_last_checkpoint",
    waits_for_import=True,
    dispensable=True,
)
