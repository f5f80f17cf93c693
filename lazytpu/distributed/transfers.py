"""Sends and receives. Each is recorded as a collective of its two ranks.

Those two must record theirs in one order. So the calls are held back until one is waited for, and
then sorted, which lets every rank of a ring start with its send.
"""

from typing import NamedTuple

import torch

from lazytpu.ir import collectives
from lazytpu.ir.collectives import Call
from lazytpu.ir.source import RawSource, here
from lazytpu.record import collective
from lazytpu.runtime.meetings import Meetings
from lazytpu.tape.tape import state


class _Transfer(NamedTuple):
    call: Call
    tag: int
    values: torch.Tensor
    target: torch.Tensor | None
    source: RawSource | None


_pending: list[_Transfer] = []


def hold(call: Call, tag: int, values: torch.Tensor, target: torch.Tensor | None) -> None:
    """A receiver gives a `target`, and `values` of the same type."""
    with state.lock:
        _pending.append(_Transfer(call, tag, values, target, here()))


def pending_count() -> int:
    return len(_pending)


def record_pending(only_if_awaited_by: Meetings | None = None) -> None:
    with state.lock:
        pairs = {(min(x.call.ranks), max(x.call.ranks)) for x in _pending}
        if only_if_awaited_by and not any(map(only_if_awaited_by.is_awaited, pairs)):
            return
        due = sorted(
            _pending, key=lambda x: (sorted(x.call.ranks), x.call.ranks, x.call.group, x.tag)
        )
        _pending.clear()
        for call, _, values, target, source in due:
            received = collective.record(collectives.PERMUTE, values, call, source=source)
            if target is not None:
                collective.write(target, received)
