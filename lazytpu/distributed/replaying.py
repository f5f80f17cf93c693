"""Tells `jit` what DDP's functions in C++ read and do. Their ops show on the tape."""

import weakref
from typing import Any

from lazytpu.record import reducers
from lazytpu.replay import kinds
from lazytpu.replay.observing.registers import Part
from lazytpu.replay.tracing.calls import MODELS

_C10D = "torch._C._distributed_c10d"


def _use_reducer(run: Part, reducer: Any, *outputs: Any) -> None:
    """The modes cover the reducer's state. No path of the function's leads to its buckets."""
    guards = run.guards
    guards.hold(reducer)
    for bucket in reducers.buckets:
        if id(reference := weakref.ref(bucket)) not in guards.storages:
            root = guards.root(reference, "a bucket of DDP")
            node = guards.step(root, "dereference({0})", bucket)
            guards.guard_storage(node, node.register)


def _broadcast_buffers(run: Part, group: Any, tensors: Any, *numbers: Any) -> Any:
    if any(map(kinds.is_host_tensor, tensors)):
        return NotImplemented
    run.recorder.frame.mutes = True
    return run.natives.inspect([tensors, numbers])


for _name in ("_rebuild_buckets", "prepare_for_backward", "prepare_for_forward"):
    MODELS[f"{_C10D}.Reducer.{_name}"] = _use_reducer
MODELS[f"{_C10D}.Logger.set_runtime_stats_and_log"] = lambda run, logger: None
MODELS[f"{_C10D}._broadcast_coalesced"] = _broadcast_buffers
