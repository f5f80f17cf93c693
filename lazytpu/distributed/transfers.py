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
from lazytpu.tape.tape import state


class _Transfer(NamedTuple):
    call: Call
    tag: int
    values: torch.Tensor
    target: torch.Tensor | None
    source: RawSource | None


pending: list[_Transfer] = []


def hold(call: Call, tag: int, values: torch.Tensor, target: torch.Tensor | None) -> None:
    """A receiver gives a `target`, and `values` of the same type."""
    pending.append(_Transfer(call, tag, values, target, here()))


def record_pending() -> None:
    with state.lock:
        due = sorted(pending, key=lambda x: (x.call.members, x.call.ranks, x.call.group, x.tag))
        pending.clear()
        for call, _, values, target, source in due:
            received = collective.record(collectives.PERMUTE, values, call, source=source)
            if target is not None:
                collective.write(target, received)
