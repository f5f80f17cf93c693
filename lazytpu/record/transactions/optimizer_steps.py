"""Makes an optimizer's step a transaction, which is undone as a whole if its step fails."""

import weakref
from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

import torch

from lazytpu.execute import in_flight
from lazytpu.record.tensor import LazyTPUTensor, wrap
from lazytpu.record.transactions import gradients
from lazytpu.tape.listener import Event, tell
from lazytpu.tape.step import Transaction
from lazytpu.tape.storage import Ref, Storage
from lazytpu.tape.tape import state

_ABSENT = object()


class HostState:
    """An optimizer's state as it is now. Of the tensors, it copies only the counts on the CPU."""

    ends_step = True

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.owner = weakref.ref(optimizer)
        self._refs, self._state = _refs(optimizer), dict(optimizer.state)
        #: Those that earlier steps have summed, which `zero_grad` may be about to let go of.
        self.gradients = gradients.summed(_parameters(optimizer))
        self._groups = list(map(dict.copy, optimizer.param_groups))
        #: The settings that the step itself has changed: each one's group, key and old value.
        self._settings: list[tuple[dict[str, Any], str, Any]] = []
        # Lists side by side: a pair for each parameter would keep the garbage collector busy.
        self._entries = _entries(optimizer)
        self._copies = list(map(dict.copy, self._entries))
        values = chain.from_iterable(map(dict.values, self._entries))
        self.counts = [x for x in values if type(x) is torch.Tensor and not x.ndim]
        self._numbers = list(map(torch.Tensor.item, self.counts))

    def note_settings(self, optimizer: torch.optim.Optimizer) -> None:
        """Some optimizers count in their groups. What a scheduler sets later is not theirs."""
        for group, before in zip(optimizer.param_groups, self._groups, strict=False):
            for key, value in group.items():
                if (old := before.get(key, _ABSENT)) is not value:
                    self._settings.append((group, key, old))

    def has_changed(self) -> bool:
        if (optimizer := self.owner()) is None:
            return False
        counts = zip(self.counts, self._numbers, strict=True)
        if self._settings or any(count.item() != number for count, number in counts):
            return True
        now, before = (
            [*map(id, chain(*map(dict.values, entries)))]
            for entries in (_entries(optimizer), self._copies)
        )
        return now != before

    def storages(self) -> Iterator[Storage]:
        if (optimizer := self.owner()) is not None:
            held = [group["params"] for group in optimizer.param_groups]
            held += [list(entry.values()) for entry in _entries(optimizer)]
            yield from (x._ref[0] for part in held for x in part if isinstance(x, LazyTPUTensor))

    def restore(self) -> None:
        if (optimizer := self.owner()) is None:
            return
        for parameter, ref in zip(_parameters(optimizer), self._refs, strict=False):
            if ref is not None and getattr(parameter, "_ref", ref) is not ref:
                parameter.data = wrap(ref)
        for group, key, old in self._settings:
            group[key] = old
            if old is _ABSENT:
                del group[key]
        optimizer.state.clear()
        optimizer.state.update(self._state)
        for entry, items in zip(self._entries, self._copies, strict=True):
            entry.clear()
            entry.update(items)
        for count, value in zip(self.counts, self._numbers, strict=True):
            count.detach().fill_(value)


def _parameters(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return chain.from_iterable([group["params"] for group in optimizer.param_groups])


def _refs(optimizer: torch.optim.Optimizer) -> list[Ref | None]:
    """A step may assign to a parameter's `.data`."""
    return list(map(getattr, _parameters(optimizer), repeat("_ref"), repeat(None)))


def _entries(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [entry for entry in optimizer.state.values() if type(entry) is dict]


#: For each optimizer that is stepping: the tape's epoch and length at the start, and its state.
_begun: weakref.WeakKeyDictionary[Any, tuple[object, int, HostState]] = weakref.WeakKeyDictionary()


def begin(optimizer: torch.optim.Optimizer) -> None:
    tell(Event.OPTIMIZER_BEGINS, optimizer)
    with state.lock:
        in_flight.look()  # takes back the count of a step that has failed
    _begun[optimizer] = state.tape.epoch, len(state.tape.entries), HostState(optimizer)


def end(optimizer: torch.optim.Optimizer) -> None:
    tell(Event.OPTIMIZER_ENDS, optimizer)
    with state.lock:
        tape = state.tape
        if (begun := _begun.pop(optimizer, None)) is not None:
            epoch, start, before = begun
            # A closure may have read its loss, and so launched all that came before.
            values = range(start if epoch is tape.epoch else 0, len(tape.entries))
            before.note_settings(optimizer)
            tape.transactions.append(Transaction(values, before))
