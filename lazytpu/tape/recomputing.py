"""Makes ops that are recorded a second time run a second time, and no sooner than in eager.

XLA would merge them with the first ones, or run them early, and either keeps the activations that
a checkpoint is meant to drop. So all that they read passes one fence, together with what the
backward pass has computed since the last fence.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lazytpu.ir import Function, primitives, source
from lazytpu.tape.tape import Tape, state


@contextlib.contextmanager
def fenced() -> Iterator[None]:
    """For the ops of the block. A launch inside it keeps them apart anyway."""
    with state.lock:
        tape = state.tape
        start, touched = len(tape.entries), len(tape.touched)
    try:
        yield
    finally:  # PyTorch ends a recomputation with an exception
        with state.lock:
            if state.tape is tape:
                _lend_inputs(tape, _move_behind_fence(tape, start, touched))


def _move_behind_fence(tape: Tape, start: int, touched: int) -> dict[int, int]:
    """Appends the fence and a copy of the ops from `start` on, and leaves the first ones unused.

    What they read is known only now. Copy and original are equal, so it is safe to interrupt.
    """
    nodes = [node for node in tape.nodes(start) if node.value not in tape.inputs]
    function = Function.of(nodes, (), effects=[node.value for node in nodes])
    if not function.inputs:
        return {}
    outside = list(dict.fromkeys([*function.inputs, *_latest_gradients(tape, start)]))
    state.source = nodes[0].source
    fence = tape.append(primitives.fence_op(tuple(map(tape.type_of, outside))), outside)
    moved = tape.inline(function, {value: new for new, value in enumerate(outside, fence)})
    own = moved.keys() - outside
    tape.checks[:] = [value for value in tape.checks if value not in own]
    for ref in tape.touched[touched:]:
        storage = ref()
        if storage is not None and storage.epoch is tape.epoch and storage.value in own:
            storage.value = moved[storage.value]
    return moved


def _latest_gradients(tape: Tape, end: int) -> list[int]:
    """What the backward pass has made since the last fence, and not used yet.

    A weight's gradient that was put off would keep its activations. XLA drops what nobody wants.
    """
    found: list[int] = []
    used: set[int] = set()
    for value in reversed(range(end)):
        if (entry := tape.entries[value]) is None or value in tape.inputs:
            continue
        place = tape.sources.get(value)
        if entry[0].target == primitives.FENCE or (place and place[-1] is not source.BACKWARD):
            break
        found += [x for x in range(value, value + len(entry[0].results)) if x not in used]
        used.update(entry[1:])
    return found


def _lend_inputs(tape: Tape, moved: Mapping[int, int]) -> None:
    """Until it ends, the backward pass too reads the weights from behind the fence.

    A weight that is gathered from its shards would otherwise be kept whole since the forward pass.
    """
    if torch._C._current_graph_task_id() != -1:
        pairs = [(value, new) for value, new in moved.items() if value in tape.owners]
        engine: Any = torch.autograd.Variable._execution_engine
        engine.queue_callback(functools.partial(_repoint, tape, [(x, y, x) for x, y in pairs]))
        _repoint(tape, [(x, x, y) for x, y in pairs])


def _repoint(tape: Tape, changes: list[tuple[int, int, int]]) -> None:
    with state.lock:
        for input_, old, new in changes:
            storage = tape.owners[input_]()
            if storage is not None and storage.epoch is tape.epoch and storage.value == old:
                storage.value = new
