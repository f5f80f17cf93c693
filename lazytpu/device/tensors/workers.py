"""Turns what would hang a `DataLoader`, or another forked process, into an error."""

import functools
import os
from multiprocessing import reduction
from typing import Any

import torch
from torch._utils import ExceptionWrapper

from lazytpu.errors import LazyTPUError
from lazytpu.patching import When, changes, patch
from lazytpu.record.objects.storages import DeviceStorage
from lazytpu.runtime import client
from lazytpu.tape.tape import state


def _after_fork() -> None:
    """If another thread held the tape's lock at the fork, the child's tape is half written."""
    was_idle = state.lock.acquire(blocking=False)
    if was_idle:
        state.lock.release()
    else:
        state.lock._at_fork_reinit()  # type: ignore[attr-defined]
        client.mark_bad_fork()


os.register_at_fork(after_in_child=_after_fork)


def _reduce_for_a_process(storage: DeviceStorage) -> Any:
    try:
        return storage.__reduce__()
    except IndexError as error:  # a queue would take it for the end of its buffer, and say nothing
        raise LazyTPUError(f"a tensor could not be sent to another process: {error}") from error


reduction.register(DeviceStorage, _reduce_for_a_process)


def _send_in_place_of_batch(queue: Any, report: Any, error: Exception, item: Any) -> None:
    match item:
        case (int() as index, batch) if not isinstance(batch, ExceptionWrapper):
            worker = torch.utils.data.get_worker_info().id  # type: ignore[union-attr]
            where = f"while DataLoader worker process {worker} sent a batch"
            queue.put((index, ExceptionWrapper(where=where)))
        case _:
            report(error, item)


def _with_errors_sent(report: Any) -> property:
    def handler(queue: Any) -> Any:
        if torch.utils.data.get_worker_info() is None:
            return report
        return functools.partial(_send_in_place_of_batch, queue, report)

    return property(handler)


patch(
    When.FIRST_USE,
    "`multiprocessing.Queue._on_queue_feeder_error`, in a `DataLoader`'s workers",
    changes.derive("multiprocessing.queues:Queue._on_queue_feeder_error", _with_errors_sent),
    why="A device tensor is read when its batch is pickled, on a thread that would drop the batch "
    "if that failed. The loader would then wait for ever",
    test="device/tensors/test_workers.py::test_a_forked_worker_on_the_device_raises",
)
