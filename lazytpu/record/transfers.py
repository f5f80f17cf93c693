"""Moves tensors between the host and the device."""

import functools
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from lazytpu import counters
from lazytpu.diagnostics import journal
from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier, in_flight, recovery
from lazytpu.ir import Layout, primitives
from lazytpu.ir.dtypes import SIGNED
from lazytpu.ir.sharding import Sharding
from lazytpu.record.tensor import LazyTPUTensor, lay_out, whole
from lazytpu.runtime import buffers, client
from lazytpu.tape import listener, sharded
from lazytpu.tape.storage import Ref, Storage
from lazytpu.tape.tape import Tape, UntraceableError, state

#: A small view of a storage larger than this is cut out on the device before it is read.
_LARGE_STORAGE_BYTES = 2**24


class SparseCallError(NotImplementedError):
    """The code for dense tensors has met a sparse one. `dispatch` then passes the call on."""


def refuse_unsupported(tensor: torch.Tensor) -> None:
    if tensor.is_nested or tensor.is_quantized:
        raise unsupported("nested" if tensor.is_nested else "quantized")
    refuse_layout(tensor.layout)


def refuse_layout(layout: torch.layout | None) -> None:
    if layout in (None, torch.strided):
        return
    if "sparse" in str(layout):
        raise SparseCallError("lazytpu takes only dense tensors here; use .to_dense()")
    raise unsupported(str(layout))


def unsupported(kind: str) -> NotImplementedError:
    advice = "use layout=torch.jagged" if kind == "nested" else "keep them on the CPU"
    kind += " tensors of the strided layout" if kind == "nested" else " tensors"
    return NotImplementedError(f"lazytpu does not support {kind}; {advice}")


@listener.live(listener.Role.UPLOAD)
def upload(
    tensor: torch.Tensor, layout: Layout | None = None, sharding: Sharding | None = None
) -> LazyTPUTensor:
    """A copy on the device. The tensor is converted and broadcast to the plain `layout`.

    The caller need not hold the lock.
    """
    refuse_unsupported(tensor)
    layout = layout or Layout.of(tensor).packed()
    host, tape = tensor.detach(), state.tape
    if tape.tracing and not state.lock._is_owned():  # type: ignore[attr-defined]
        tape = Tape()  # the trace is another thread's
    if tape.tracing:
        constant = primitives.constant_op(_converted(host, layout), layout)
        return whole(tape.new_storage(layout, tape.append(constant, ())))

    def values() -> np.ndarray:
        ready = host.is_cpu and host.is_contiguous() and not (host.is_conj() or host.is_neg())
        tape.count_upload(layout.type.nbytes)
        fits = ready and (host.shape, host.dtype) == layout.type
        return to_numpy(host if fits else _converted(host, layout))

    if sharding:
        barrier.use_meshes()
    send = functools.partial(barrier.executor.upload, values, layout, sharding)
    if barrier.executor.why_no_values():
        return whole(send())
    return whole(recovery.upload_with_room(send, layout.type, sharding))


def _converted(host: torch.Tensor, layout: Layout) -> torch.Tensor:
    return torch.empty(layout.shape, dtype=layout.dtype, device="cpu").copy_(host)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype != torch.bfloat16 and not (tensor.itemsize == 1 and tensor.is_floating_point()):
        return tensor.numpy()
    dtype = buffers.numpy_dtype(str(tensor.dtype).removeprefix("torch."))
    return tensor.view(SIGNED[dtype.itemsize]).numpy().view(dtype)


def download(tensor: LazyTPUTensor) -> torch.Tensor:
    """A CPU tensor with the same values, in memory of its own. Its strides may have gaps."""
    with state.lock:
        storage, layout, _ = ref = tensor._ref
        if storage.nbytes > max(_LARGE_STORAGE_BYTES, 8 * layout.type.nbytes):
            part = state.tape.new_storage(layout.packed(), state.tape.read(ref))
            ref = (part, part.layout, 0)
        return download_together([ref])[0]


@listener.live(listener.Role.READ)
def download_together(refs: list[Ref]) -> list[torch.Tensor]:
    """One host read. The CPU tensors have the strides, offsets and aliasing of the device's."""
    start = time.perf_counter()
    with state.lock:
        storages = dict.fromkeys(ref[0] for ref in refs)
        flushed, peeked = _materialize(storages)
        memory = {each: _download(each, peeked.get(each, each.buffer)) for each in storages}
        counters.totals.host_reads += 1
        journal.host_read(flushed, time.perf_counter() - start)
    return [lay_out(memory[storage], layout, offset) for storage, layout, offset in refs]


def _materialize(storages: Iterable[Storage]) -> tuple[bool, dict[Storage, Any]]:
    """Computes the storages. It says whether that took a launch, and what `barrier.flush` gave."""
    tape = state.tape
    if tape.tracing:
        raise UntraceableError("it needs a tensor's values on the host")
    if where := barrier.executor.why_no_values():
        raise LazyTPUError(
            f"a tensor's values cannot be read {where}. Take out this .item(), .cpu(), print or "
            "branch on a tensor, or an op that runs on the CPU."
        )
    client.get()
    pending = [storage for storage in storages if tape.is_pending(storage)]
    # With several hosts, work that was not asked for must wait for a barrier that all reach.
    flush = bool(pending) or (bool(tape.checks) and client.host_count() == 1)
    peeked = barrier.flush(journal.HOST_READ, pending) if flush else {}
    in_flight.finish_all()
    return flush, peeked


def _download(storage: Storage, buffer: Any) -> torch.Tensor:
    layout = storage.layout
    if isinstance(buffer, Exception):
        state.tape.contents(storage)  # raises
    memory = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="cpu")
    # Through an alias, because NumPy's view of a tensor marks its storage as not resizable.
    sharded.download(buffer, to_numpy(torch.from_dlpack(memory)))
    return memory
