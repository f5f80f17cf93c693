"""Copies device state to the host for a background save, while training waits.

Faulting new memory in takes several times as long as filling it. So the copies are made in
parallel, and into the memory that the last save used.
"""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from lazytpu import counters
from lazytpu.ir import Layout
from lazytpu.record import transfers
from lazytpu.record.tensor import LazyTPUTensor, lay_out, ref_of
from lazytpu.tape import sharded
from lazytpu.tape.tape import state

#: A smaller copy is not worth a mapping or a thread.
_LARGE_BYTES = 2**18
_THREADS = min(os.cpu_count() or 1, 8)
#: Conda's Python is built with headers too old to have Linux's number.
_MADV_FREE = getattr(mmap, "MADV_FREE", 8)

#: The memory of saves that have ended, by size. The system takes it back if it runs short.
_spare: dict[int, list[mmap.mmap]] = {}


class Staging:
    """The tensors that it gives have their values only once `staged` has ended."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads = threads
        self.copies: list[Future[None]] = []

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """A CPU tensor that shares no memory with this one."""
        if isinstance(tensor, LazyTPUTensor) and not (tensor.is_conj() or tensor.is_neg()):
            storage, layout, offset = ref_of(tensor)
            is_large = _LARGE_BYTES <= storage.nbytes <= 2 * layout.type.nbytes
            has_failed = isinstance(storage.buffer, Exception)
            if is_large and not (has_failed or state.tape.is_pending(storage)):
                return lay_out(self.download(storage.buffer, storage.layout), layout, offset)
        return tensor.detach().to("cpu", copy=True).resolve_conj().resolve_neg()

    def download(self, buffer: Any, layout: Layout) -> torch.Tensor:
        nbytes = layout.extent * layout.dtype.itemsize
        flat = _allocate(nbytes) if nbytes >= _LARGE_BYTES else np.empty(nbytes, np.uint8)
        memory = torch.from_numpy(flat).view(layout.dtype).as_strided(layout.shape, layout.strides)
        into = transfers.to_numpy(memory)
        try:
            self.copies.append(self._threads.submit(sharded.download, buffer, into))
        except RuntimeError:  # Python is shutting down
            sharded.download(buffer, into)
        return memory


@contextlib.contextmanager
def staged() -> Iterator[Staging]:
    """Call it after a barrier. The lock keeps other threads from donating what is being read."""
    threads = ThreadPoolExecutor(_THREADS, "lazytpu-staging", counters.time_this_thread_apart)
    with state.lock, threads:
        yield (staging := Staging(threads))
        for copy in staging.copies:
            copy.result()
    _spare.clear()  # what this state had no use for


def _allocate(nbytes: int) -> np.ndarray:
    try:
        pages = _spare[nbytes].pop()
    except LookupError:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    flat = np.frombuffer(pages, np.uint8)
    weakref.finalize(flat, _release, pages).atexit = False
    return flat


def _release(pages: mmap.mmap) -> None:
    with contextlib.suppress(OSError):  # a kernel without MADV_FREE has it unmapped
        pages.madvise(_MADV_FREE)
        _spare.setdefault(len(pages), []).append(pages)
