"""Records exchanges among ranks. Like PyTorch's own, they are hidden from autograd.

A send or a receive is a collective of two ranks, which must record theirs in one order. So these
calls are held back until one is waited for, and then sorted: each rank of a ring may send first.
"""

from typing import Any, NamedTuple

import torch

from lazytpu.ir import collectives
from lazytpu.ir.collectives import Call
from lazytpu.ir.source import RawSource, here
from lazytpu.lowering.registry import aten
from lazytpu.record import dispatch
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor, whole
from lazytpu.tape.tape import UntraceableError, state


class Transfer(NamedTuple):
    call: Call
    tag: int
    values: torch.Tensor
    target: torch.Tensor | None
    """The receiver's. Its `values` only give the type."""
    source: RawSource | None


transfers: list[Transfer] = []


def plain(tensor: Any) -> torch.Tensor:
    """The tensor whose memory a collective reads or writes."""
    tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    if not isinstance(tensor, LazyTPUTensor):
        if tensor.device.type == DEVICE_TYPE:
            kind = "sparse one" if "sparse" in str(tensor.layout) else type(tensor).__name__
            raise TypeError(f"a collective takes plain tensors, not a {kind}")
        return tensor
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1)


def write(target: torch.Tensor, values: torch.Tensor) -> None:
    """`values` is flat. The target's version stays as it is."""
    dispatch.call(aten.copy_.default, target, values.view(target.shape))


def record(kind: str, x: torch.Tensor, call: Call, reduction: str) -> LazyTPUTensor:
    record_transfers()
    return _append(kind, x, call, reduction, here())


def hold_transfer(call: Call, tag: int, x: torch.Tensor, receives: bool) -> None:
    transfers.append(Transfer(call, tag, flat(x).clone(), x if receives else None, here()))


def record_transfers() -> None:
    with state.lock:
        due = sorted(transfers, key=lambda x: (x.call.members, x.call.ranks, x.call.group, x.tag))
        transfers.clear()
        for call, _, values, target, source in due:
            received = _append(collectives.PERMUTE, values, call, "", source)
            if target is not None:
                write(target, received)


def _append(kind: str, x: Any, call: Call, reduction: str, line: RawSource | None) -> LazyTPUTensor:
    tape, state.source = state.tape, line
    if tape.tracing:
        raise UntraceableError("it has a collective")
    op = collectives.collective_op(x._ref[1].type, kind, reduction, call)
    return whole(tape.new_storage(op.results[0], tape.append(op, [tape.read(x._ref)])))
