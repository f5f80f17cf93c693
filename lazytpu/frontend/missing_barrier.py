"""Cuts the graph for a loop that never calls `mark_step()`, at a point that repeats.

That is after an optimizer's step, where there is one, and otherwise before an op of the loop.
"""

import re
import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from lazytpu.errors import PerformanceWarning
from lazytpu.frontend import journal, step
from lazytpu.frontend.arguments import tensors_in
from lazytpu.frontend.plans import Args, Plan
from lazytpu.frontend.tape import Tape, state
from lazytpu.frontend.tensor import LazyTPUTensor
from lazytpu.ir.source import FORWARD, RawSource

#: An optimizer that has stepped twice with this many values pending has no barrier after it.
OPTIMIZER_VALUES = 1024
#: Past `tape.FIRST_REVIEW` values, an op that one line has recorded this often is in a loop.
LOOP_REPEATS = 100
MOST_VALUES = 200_000
#: These repeat while a deep model is built, and a cut would place it whole before it is sharded.
_INITIALIZERS = re.compile(r"unset|shard|aten\.(uniform|normal|fill|zero|ones)")


class _Watch:
    def __init__(self) -> None:
        self.warned = False
        #: The epoch of each optimizer's last step.
        self.stepped: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        #: The optimizer after which we cut, and the user's count of barriers when we began to.
        self.adopted: tuple[weakref.ref[Any], int] | None = None
        #: The ops that repeat on the tape of this epoch.
        self.loop: tuple[object, set[Hashable]] = (None, set())
        self.last_cut: Hashable = None


_watch = _Watch()


def after_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    firsts = (parameter for group in optimizer.param_groups for parameter in group["params"][:1])
    if torch.compiler.is_compiling() or not any(isinstance(p, LazyTPUTensor) for p in firsts):
        return
    with state.lock:
        tape, adoption = state.tape, (weakref.ref(optimizer), step.barriers())
        repeated = _watch.stepped.get(optimizer) is tape.epoch
        _watch.stepped[optimizer] = tape.epoch
        if _watch.adopted == adoption or (repeated and len(tape.entries) >= OPTIMIZER_VALUES):
            _watch.adopted = adoption
            _cut("after each optimizer step")


def review(plan: Plan, args: Args) -> None:
    """Called before an op is recorded, once the tape has reached its `review_at`."""
    tape = state.tape
    length = len(tape.entries)
    barriers = (launch for launch in journal.last_launch if launch.cause == journal.BARRIER)
    usual = min(2 * max((len(x.recording.entries) for x in barriers), default=0), MOST_VALUES)
    if length < usual:  # the user's own steps are this long
        tape.review_at = usual
        return
    if _watch.loop[0] is not tape.epoch or length >= min(_further(tape.review_at), MOST_VALUES):
        _find_loop(tape)
    names = (plan.name, getattr(plan, "functional", plan).name)
    places = (_place(name, state.source) for name in names)
    place = next((place for place in places if place in _watch.loop[1]), None)
    # A loop that autograd follows, such as an RNN's, is inside one step and not around several.
    followed = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args))
    if (place is not None and not followed) or length >= MOST_VALUES:
        _watch.last_cut = place
        _cut("here")


def _place(name: str, source: RawSource | None) -> Hashable:
    """The module stands by its id, because a reference to one that is gone cannot be hashed."""
    return source and (name, *source[:4], id(source[4] and source[4]()), source[5])


def _further(length: int) -> int:
    """Counting at lengths that grow by a factor keeps its cost linear."""
    return length + length // 2


def _find_loop(tape: Tape) -> None:
    counts = Counter(
        _place(node.op.name, node.source)
        for node in tape.nodes()
        if node.source and node.source[-1] is FORWARD and not _INITIALIZERS.match(node.op.name)
    )
    repeating: set[Hashable] = {place for place, n in counts.items() if n >= LOOP_REPEATS}
    # Cutting where the last cut was makes each piece the same graph.
    same = _watch.loop[0] is not tape.epoch and _watch.last_cut in repeating
    _watch.loop = (tape.epoch, {_watch.last_cut} if same else repeating)
    length = len(tape.entries)
    tape.review_at = length if repeating else min(_further(length), MOST_VALUES)


def _cut(where: str) -> None:
    if not _watch.warned:
        _watch.warned = True
        journal.warn(
            f"{len(state.tape.entries):,} values are pending with no barrier, so lazytpu cuts the "
            f"graph {where}. Call lazytpu.mark_step() at the end of each step.",
            PerformanceWarning,
        )
    source = state.source
    step.flush(journal.NO_BARRIER)
    state.source = source
