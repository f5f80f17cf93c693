"""What `jit` must know of DDP's reducers, which keep their state in C++.

A replay leaves a reducer out. That is right only if the reducer would end the call as it began it.
"""

import itertools
import sys
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from lazytpu.ir.source import RUN_BACKWARD
from lazytpu.tape import updates
from lazytpu.tape.storage import Storage
from lazytpu.untraced import untraced

#: The storages that reducers have reduced. Only C++ holds them. It is an ordered set.
buckets: weakref.WeakKeyDictionary[Storage, None] = weakref.WeakKeyDictionary()
#: For each DDP module: a stamp of its last forward pass that changed the reducer, and the reducer's
#: timings then if that pass asked for a reduction.
_last_forward: weakref.WeakKeyDictionary[Any, tuple[int, Any]] = weakref.WeakKeyDictionary()
_stamps = itertools.count(1)


def note_collective(tensors: Iterable[Any]) -> None:
    """For a method of a process group, whose caller may be a reducer."""
    if sys._getframe(2).f_code is RUN_BACKWARD:
        storages = [tensor._ref[0] for tensor in tensors]
        buckets.update(dict.fromkeys(storages))
        if _last_forward and not any(ddp.gradient_as_bucket_view for ddp in _last_forward):
            updates.scratch.update(storages)


@untraced  # Dynamo would compile it again for each stamp
def note_forward(ddp: Any, will_reduce: bool) -> None:
    """Without a reduction, a reducer still remembers which parameters were used."""
    if will_reduce or (ddp.find_unused_parameters and not ddp.static_graph):
        _last_forward[ddp] = next(_stamps), will_reduce and ddp.reducer.get_backward_stats()


def states() -> Hashable:
    """They are equal before and after a whole iteration, once the buckets are final."""
    found: list[Hashable] = []
    for ddp, (stamp, timings) in _last_forward.items():
        has_reduced = bool(timings) and timings != ddp.reducer.get_backward_stats()
        is_final = ddp._has_rebuilt_buckets or (ddp.find_unused_parameters and not ddp.static_graph)
        hook = ddp.logger._get_ddp_logging_data().strs_map.get("comm_hook")
        if hook or not (has_reduced and is_final):
            found.append((id(ddp), hook, has_reduced, None if has_reduced and is_final else stamp))
    return tuple(found)
