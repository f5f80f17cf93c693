"""Makes an optimizer's step a transaction, which a step that cannot be run undoes as a whole."""

import weakref
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import Transaction, state


class HostState:
    """An optimizer's state as it is now. Of the tensors, it copies only the counts on the CPU."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        # Lists side by side: a pair for each parameter would keep the garbage collector busy.
        self._entries = _entries(optimizer)
        self._copies = list(map(dict.copy, self._entries))
        values = chain.from_iterable(map(dict.values, self._entries))
        self._counts = [x for x in values if type(x) is torch.Tensor and not x.ndim]
        self._numbers = list(map(torch.Tensor.item, self._counts))

    def storages(self) -> Iterator[Storage]:
        """Those that a step may write."""
        if (optimizer := self._optimizer()) is not None:
            held = [group["params"] for group in optimizer.param_groups]
            held += [list(entry.values()) for entry in _entries(optimizer)]
            yield from (x._ref[0] for part in held for x in part if isinstance(x, LazyTPUTensor))

    def restore(self) -> None:
        if (optimizer := self._optimizer()) is None:
            return
        known = set(map(id, self._entries))
        for key in [
            k for k, v in optimizer.state.items() if type(v) is dict and id(v) not in known
        ]:
            del optimizer.state[key]
        for entry, items in zip(self._entries, self._copies, strict=True):
            entry.clear()
            entry.update(items)
        for count, value in zip(self._counts, self._numbers, strict=True):
            count.detach().fill_(value)


def _entries(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [entry for entry in optimizer.state.values() if type(entry) is dict]


#: For each optimizer that is stepping: the tape's epoch and length at the start, and its state.
_begun: weakref.WeakKeyDictionary[Any, tuple[object, int, HostState]] = weakref.WeakKeyDictionary()


def begin(optimizer: torch.optim.Optimizer) -> None:
    _begun[optimizer] = state.tape.epoch, len(state.tape.entries), HostState(optimizer)


def end(optimizer: torch.optim.Optimizer) -> None:
    with state.lock:
        tape = state.tape
        if (begun := _begun.pop(optimizer, None)) is not None:
            epoch, start, before = begun
            # A closure may have read its loss, and so launched all that came before.
            values = range(start if epoch is tape.epoch else 0, len(tape.entries))
            tape.transactions.append(Transaction(values, before.storages, before.restore))
