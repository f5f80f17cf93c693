"""After a failed check: undoes on the host what the device has left undone."""

from collections.abc import Sequence

import numpy as np

from lazytpu.execute.flights import Flight
from lazytpu.runtime import buffers
from lazytpu.tape import sharded
from lazytpu.tape.step import Transaction
from lazytpu.tape.tape import Tape


def undo(tape: Tape, failed: Sequence[Flight]) -> None:
    """The pending updates, if they depend on these steps, and then the steps' own transactions."""
    updated = [storage for storage in tape.pending_storages() if storage.input is not None]
    inputs = tape.function(storage.value for storage in updated).inputs
    read = {id(tape.owners[value]) for value in inputs}
    if any(flight.affects(read, tape.transactions) for flight in failed):
        for storage in updated:
            if storage.buffer_layout().type.nbytes == storage.nbytes:
                storage.layout = storage.buffer_layout()
                storage.value, storage.history = storage.input, None  # type: ignore[assignment]
        _undo_from(0, tape.transactions)
        tape.transactions.clear()
    for flight in reversed(failed):
        _undo_from(flight.failed_at or 0, flight.transactions)


def _undo_from(value: int, transactions: Sequence[Transaction]) -> None:
    for transaction in reversed(transactions):
        if value < transaction.values.stop:
            transaction.undo()


def zero_gradients(tape: Tape, failed: Sequence[Flight]) -> None:
    """In eager these gradients were never made, so they must add nothing to the next batch's."""
    for storage in (storage for flight in failed for storage in flight.spoiled_gradients()):
        shape, dtype = storage.buffer_layout().type
        zeros = np.zeros(shape, buffers.numpy_dtype(str(dtype).removeprefix("torch.")))
        if type(held := storage.buffer) is sharded.ShardedBuffer:
            storage.buffer = sharded.scatter(zeros, held.sharding)
        else:
            storage.buffer = buffers.charged(buffers.put(zeros), zeros.nbytes)
        if storage.input is not None:
            tape.inputs[storage.input] = storage.buffer
