"""Records an exchange among ranks. Like PyTorch's own, it is hidden from autograd."""

from typing import Any

import torch

from lazytpu.ir import collectives
from lazytpu.ir.source import RawSource, here
from lazytpu.lowering.registry import aten
from lazytpu.record.dispatch import call
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor, whole
from lazytpu.tape.tape import UntraceableError, state


def plain(tensor: Any) -> torch.Tensor:
    """The tensor whose memory a collective reads or writes."""
    tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    if not isinstance(tensor, LazyTPUTensor):
        if tensor.device.type == DEVICE_TYPE:
            raise TypeError(f"a collective takes plain tensors, not a {type(tensor).__name__}")
        return tensor
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1)


def record(
    kind: str,
    x: Any,
    asked: collectives.Call,
    reduction: str = "",
    source: RawSource | None = None,
) -> LazyTPUTensor:
    with state.lock:
        tape, state.source = state.tape, source or here()
        if tape.tracing:
            raise UntraceableError("it has a collective")
        op = collectives.collective_op(x._ref[1].type, kind, reduction, asked)
        return whole(tape.new_storage(op.results[0], tape.append(op, [tape.read(x._ref)])))


def write(target: torch.Tensor, values: torch.Tensor) -> None:
    """`values` is flat. The target's version stays as it is."""
    call(aten.copy_.default, target, values.view(target.shape))
