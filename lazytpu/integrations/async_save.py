"""Makes `torch.distributed.checkpoint.async_save` work on device state.

The state is copied to the host at the call. The thread that writes it never touches the device,
where it would cut the step that the script is recording.
"""

import contextlib
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from lazytpu.execute import barrier
from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor

_DCP = "torch.distributed.checkpoint"


def _copy_to_host(original: AnyFunc, stager: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    from lazytpu.parallel import chunks
    from lazytpu.parallel.staging import staged

    if not isinstance(tensor, LazyTPUTensor):
        return original(stager, tensor, *args, **kwargs)
    if staging := getattr(stager, "_lazytpu_staging", None):
        return chunks.host_copy(tensor, staging)
    with staged() as staging:
        return chunks.host_copy(tensor, staging)


def _stage_at_once(original: AnyFunc, stager: Any, state_dict: Any, **kwargs: Any) -> Any:
    """In place of both of PyTorch's stagers. One may work in a thread, and one copies twice."""
    from torch.distributed.checkpoint._state_dict_stager import StateDictStager

    from lazytpu.parallel.staging import staged

    tensors = [x for x in tree_leaves(state_dict) if isinstance(x, torch.Tensor)]
    if not any(x.device.type == DEVICE_TYPE for x in tensors):
        return original(stager, state_dict, **kwargs)
    barrier.mark_step(wait=True)
    copier: Any = StateDictStager()
    with contextlib.closing(copier), staged() as copier._lazytpu_staging:
        copied = copier.stage(state_dict)
    if not getattr(stager, "_staging_executor", None):
        return copied
    done = stager._staging_future = Future[Any]()
    done.set_result(copied)
    return done


def _load_serially(original: AnyFunc, resolve: AnyFunc, *args: Any, **kwargs: Any) -> Any:
    return changes.find(f"{_DCP}.filesystem:_SerialCpuLoader")(resolve)


def _execute_save(original: AnyFunc, *args: Any, **kwargs: Any) -> Future[Any]:
    from torch.distributed.checkpoint._storage_utils import _storage_setup

    from lazytpu.parallel.checkpoints import background, overwriting

    writer: Any = _storage_setup(kwargs.get("storage_writer"), kwargs.get("checkpoint_id"))
    folder = None
    if overwriting.is_known(writer):
        background.wait(folder := Path(writer.path))
        writer = overwriting.Writer(writer)
    upload = original(*args, **kwargs | {"storage_writer": writer})
    save = background.Save(is_own=False, folder=folder)
    if folder:
        upload.add_done_callback(lambda _: writer.remove_uncommitted_parts())
    upload.add_done_callback(lambda done: save.settle(done.result))
    return save


patch(
    When.FIRST_USE,
    "The stagers of `torch.distributed.checkpoint`",
    changes.wrap(f"{_DCP}._state_dict_stager:StateDictStager._offload_tensor", _copy_to_host),
    changes.wrap(f"{_DCP}.staging:DefaultStager.stage", _stage_at_once),
    changes.wrap(f"{_DCP}.staging:BlockingAsyncStager.stage", _stage_at_once),
    why="They would copy a storage by its address, and read parts that other hosts hold",
    test="parallel/test_background_saves.py::test_it_saves_the_state_at_the_call",
    waits_for_import=True,
)
patch(
    When.FIRST_USE,
    changes.wrap(f"{_DCP}.filesystem:_OverlappingCpuLoader", _load_serially),
    why="It would wait for the device in the writing thread, which is a barrier",
    test="parallel/test_background_saves.py::test_the_writer_leaves_the_device_alone",
    waits_for_import=True,
)
patch(
    When.FIRST_USE,
    "`execute_save` of `async_save`'s executors",
    *(
        changes.wrap(f"{_DCP}.{executor}AsyncCheckpointExecutor.execute_save", _execute_save)
        for executor in (
            "_async_thread_executor:_ThreadBased",
            "_async_process_executor:_ProcessBased",
        )
    ),
    why="A failed write would spoil the checkpoint that was there, and the process would still "
    "exit with status 0",
    test="parallel/test_background_saves.py::test_a_failed_write_is_raised_and_the_last_one_stays",
    waits_for_import=True,
)
