"""Tells from the pending ops, with no read, that a tensor only counts up."""

from typing import Any

import torch

from lazytpu.lowering.private_ops import ramp
from lazytpu.lowering.registry import aten
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.tape.tape import state
from lazytpu.untraced import untraced


@untraced
def start_of(x: torch.Tensor) -> int | None:
    """The first element, if each line of `x` is known to be the same `arange` of integers."""
    if not isinstance(x, LazyTPUTensor) or x.dtype != torch.int64 or not x.dim():
        return None
    with state.lock:
        (storage, layout, offset), tape = x._ref, state.tape
        steps = [
            stride for size, stride in zip(layout.shape, layout.strides, strict=True) if size > 1
        ]
        is_whole = not offset and storage.layout.type == ((layout.shape[-1],), torch.int64)
        if (
            storage.epoch is not tape.epoch
            or not is_whole
            or layout.strides[-1] != 1
            or any(steps[:-1])
        ):
            return None
        entries: list[Any] = tape.entries
        value, added = storage.value, 0
        while entries[value] is not None:
            op, *operands = entries[value]
            numbers: tuple[Any, ...] = tuple(tape.numbers.get(value, ()))
            if any(type(number) is not int for number in numbers):
                return None
            if op.target == ramp:
                return numbers[0] + added if numbers[1] == 1 else None
            if op.target != aten.add.Tensor or len(operands) != 1 or len(numbers) != 1:
                return None
            value, added = operands[0], added + numbers[0]
    return None
