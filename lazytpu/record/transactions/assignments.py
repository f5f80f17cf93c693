"""Makes `p.data = p.data - lr * p.grad` a transaction, which a failed check undoes."""

import weakref
from typing import Any

from lazytpu.record.tensor import LazyTPUTensor, wrap
from lazytpu.tape.step import Transaction
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state


class _Assignment:
    def __init__(self, tensor: LazyTPUTensor) -> None:
        self.owner: weakref.ref[Any] = weakref.ref(tensor)
        self._ref = tensor._ref

    def storages(self) -> list[Storage]:
        return []

    def has_changed(self) -> bool:
        return False  # a later step that uses the new data depends on this one already

    def restore(self) -> None:
        if isinstance(tensor := self.owner(), LazyTPUTensor):
            tensor.data = wrap(self._ref)


def note(tensor: LazyTPUTensor, source: LazyTPUTensor) -> None:
    """Call it before `tensor.data = source`."""
    with state.lock:
        tape, (old, layout, _), (new, new_layout, _) = state.tape, tensor._ref, source._ref
        is_update = tape.is_pending(new) and not tape.is_pending(old) and layout is new_layout
        if is_update and (tape.checks or tape.reads_checked) and not tape.tracing:
            place = range(len(tape.entries) - 1, len(tape.entries))
            tape.transactions.append(Transaction(place, _Assignment(tensor)))
