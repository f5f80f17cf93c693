"""Makes `p.data = p.data - lr * p.grad` a transaction, which a failed step undoes."""

import weakref
from typing import Any

from lazytpu.record.tensor import LazyTPUTensor, wrap
from lazytpu.tape.step import Transaction
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

#: The storages that transactions have assigned, and can take back.
_assigned: weakref.WeakSet[Storage] = weakref.WeakSet()


class _Assignment:
    ends_step = False

    def __init__(self, tensor: LazyTPUTensor) -> None:
        self.owner: weakref.ref[Any] = weakref.ref(tensor)
        self._ref = tensor._ref

    def storages(self) -> list[Storage]:
        return [tensor._ref[0]] if isinstance(tensor := self.owner(), LazyTPUTensor) else []

    def has_changed(self) -> bool:
        return False  # a later step that uses the new data depends on this one already

    def restore(self) -> None:
        if isinstance(tensor := self.owner(), LazyTPUTensor):
            tensor.data = wrap(self._ref)


def _has_gradient(tensor: LazyTPUTensor) -> bool:
    return tensor.is_leaf and tensor.grad is not None


def note(tensor: LazyTPUTensor, source: LazyTPUTensor) -> None:
    """Call it before `tensor.data = source`."""
    with state.lock:
        tape, (old, layout, _), (new, new_layout, _) = state.tape, tensor._ref, source._ref
        # Holding a pending value makes it an output. That is worth it once for a trained weight.
        is_kept = old.buffer is not None or (old not in _assigned and _has_gradient(tensor))
        if tape.is_pending(new) and is_kept and layout is new_layout and not tape.tracing:
            _assigned.add(new)
            place = range(new.value, len(tape.entries))
            tape.transactions.append(Transaction(place, _Assignment(tensor)))
