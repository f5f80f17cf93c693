"""Uploads an optimizer's first zeros, so that its first step is the same program as its second."""

import weakref
from typing import Any

import torch

from lazytpu.execute import barrier
from lazytpu.ir.source import OPTIMIZER
from lazytpu.lowering.registry import aten
from lazytpu.record import transfers
from lazytpu.record.dispatch_table import handler
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.runtime import memory
from lazytpu.tape import sharded
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

#: The epoch in which each parameter got its state. Zeros asked for later are temporaries.
_first_asked: weakref.WeakKeyDictionary[Storage, object] = weakref.WeakKeyDictionary()


@handler(aten.zeros_like.default)
def zeros_like(x: torch.Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    tape, source = state.tape, state.source
    if not (source and source[-1] is OPTIMIZER and isinstance(x, LazyTPUTensor)):
        return NotImplemented
    if tape.tracing or barrier.executor.why_no_values() or not x.requires_grad:
        return NotImplemented
    storage, layout, _ = x._ref
    # On a mesh the state must be made in parts, by the program.
    is_whole = storage.buffer is not None and not isinstance(storage.buffer, sharded.ShardedBuffer)
    on_mesh = barrier.executor.shards and sharded.placement_of(tape.inputs, [storage]) is not None
    if not is_whole or on_mesh or options.get("memory_format") != torch.preserve_format:
        return NotImplemented
    if _first_asked.setdefault(storage, tape.epoch) is not tape.epoch:
        return NotImplemented
    if memory.gauge.shortfall(layout.packed(dtype).type.nbytes):
        return NotImplemented  # an error here would leave the optimizer with half of its state
    return transfers.upload(torch.zeros((), device="cpu"), layout.packed(dtype))
