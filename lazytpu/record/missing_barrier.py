"""Cuts the graph for a loop that never calls `mark_step()`, at a point that repeats.

That is after an optimizer's step, where there is one, and otherwise before an op of the loop.
A tape can grow too long, or hold too many uploads that the program has let go of.
"""

import re
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from lazytpu.diagnostics import journal
from lazytpu.errors import PerformanceWarning
from lazytpu.execute import barrier, in_flight
from lazytpu.ir import locations
from lazytpu.ir.source import FORWARD, RawSource
from lazytpu.record.arguments import tensors_in
from lazytpu.record.routes import Args, Route
from lazytpu.tape import tape as tapes
from lazytpu.tape.tape import Tape, state

#: An optimizer that has stepped twice with this many values pending has no barrier after it.
OPTIMIZER_VALUES = 1024
#: Past `tape.FIRST_REVIEW` values, an op that one line has recorded this often is in a loop.
LOOP_REPEATS = 100
MOST_VALUES = 200_000
#: Inputs that only the tape holds are cut at this size, if one line has taken this many of them.
#: Fewer may be the micro-batches of one step, which are left alone up to `MOST_BYTES`.
LOOP_BYTES, LOOP_UPLOADS = 256 * 2**20, 16
MOST_BYTES = 2**30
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
        self.recount_at = 0
        #: The lines that have taken too many uploads onto the tape of this epoch.
        self.uploaders: tuple[object, set[Hashable]] = (None, set())
        self.last_cut: Hashable = None


_watch = _Watch()


def after_optimizer_step(optimizer: torch.optim.Optimizer) -> None:
    with state.lock:
        tape, adoption = state.tape, (weakref.ref(optimizer), barrier.barriers())
        repeated = _watch.stepped.get(optimizer) is tape.epoch
        _watch.stepped[optimizer] = tape.epoch
        if _watch.adopted == adoption or (repeated and _is_several_steps(tape)):
            _watch.adopted = adoption
            _cut("after each optimizer step")


def _is_several_steps(tape: Tape) -> bool:
    """With half of the bytes that `review` allows, because this is the better place to cut."""
    dropped = (nbytes for _, nbytes in _dropped_inputs(tape))
    return _length(tape) >= OPTIMIZER_VALUES or sum(dropped) >= LOOP_BYTES // 2


def review(route: Route, args: Args) -> None:
    """Called before an op is recorded, once the tape has reached its `review_at`."""
    _review(
        (route.name, getattr(route, "functional", route).name),
        lambda: torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args)),
    )


def review_region(name: str, is_followed: bool) -> None:
    """The same, before a region of `torch.compile`."""
    _review((name,), lambda: is_followed)


def _review(names: tuple[str, ...], is_followed: Callable[[], bool]) -> None:
    tape = state.tape
    if tape.uploaded >= tapes.BYTES_BETWEEN_REVIEWS:
        _find_uploaders(tape)
    uploaders = _watch.uploaders[1] if _watch.uploaders[0] is tape.epoch else set()
    if (line := _line(state.source)) in uploaders:
        _watch.last_cut = line
        in_flight.finish_all()  # or the steps in flight would hold as much again, each
        _cut("here")
        return
    _review_length(tape, names, is_followed)
    if uploaders:
        tape.review_at = 0


def _review_length(tape: Tape, names: tuple[str, ...], is_followed: Callable[[], bool]) -> None:
    length = _length(tape)
    barriers = (launch for launch in journal.last_launch if launch.cause == journal.BARRIER)
    usual = min(2 * max((len(x.recording.entries) for x in barriers), default=0), MOST_VALUES)
    usual = max(usual, tapes.FIRST_REVIEW)
    if length < usual:  # the user's own steps are this long
        tape.review_at = usual - tape.folded
        return
    if _watch.loop[0] is not tape.epoch or length >= _watch.recount_at:
        _find_loop(tape)
    tape.review_at = 0 if _watch.loop[1] else _watch.recount_at - tape.folded
    candidates = (_place(name, state.source) for name in names)
    place = next((place for place in candidates if place in _watch.loop[1]), None)
    # A loop that autograd follows, such as an RNN's, is inside one step and not around several.
    if (place is not None and not is_followed()) or length >= MOST_VALUES:
        _watch.last_cut = place
        _cut("here")


def _length(tape: Tape) -> int:
    return len(tape.entries) + tape.folded


def _dropped_inputs(tape: Tape) -> Iterator[tuple[int, int]]:
    """The value and size of each input that a cut would free. Weights are held by their tensors."""
    for value, buffer in tape.inputs.items():
        owner = tape.owners[value]()
        if owner is None or owner.buffer is not buffer:
            yield value, tape.type_of(value).nbytes


def _find_uploaders(tape: Tape) -> None:
    tape.uploaded = 0
    dropped = dict(_dropped_inputs(tape))
    held = sum(dropped.values())
    if held >= LOOP_BYTES:
        counts = Counter(_line(tape.sources[value]) for value in dropped)
        least = LOOP_UPLOADS if held < MOST_BYTES else 2
        repeating = {line for line, count in counts.items() if count >= least}
        if repeating:
            _watch.uploaders = _cut_points(tape, _watch.uploaders[0], repeating)


def _cut_points(tape: Tape, counted: object, found: set[Hashable]) -> tuple[object, set[Hashable]]:
    """Cutting where the last cut was makes each piece the same graph, so that is tried first."""
    same = counted is not tape.epoch and _watch.last_cut in found
    return tape.epoch, {_watch.last_cut} if same else found


def _line(source: RawSource | None) -> Hashable:
    return locations.key_of(source), source and source[-1]


def _place(name: str, source: RawSource | None) -> Hashable:
    """The module stands by its id, because a reference to one that is gone cannot be hashed."""
    return source and (name, *source[:4], id(source[4] and source[4]()), source[5])


def _find_loop(tape: Tape) -> None:
    counts = Counter(
        _place(node.op.name, node.source)
        for node in tape.nodes()
        if node.source and node.source[-1] is FORWARD and not _INITIALIZERS.match(node.op.name)
    )
    repeating: set[Hashable] = {place for place, n in counts.items() if n >= LOOP_REPEATS}
    _watch.loop = _cut_points(tape, _watch.loop[0], repeating)
    # Counting at lengths that grow by a factor keeps its cost linear.
    _watch.recount_at = min(_length(tape) * 3 // 2, MOST_VALUES)


def _cut(where: str) -> None:
    if not _watch.warned:
        _watch.warned = True
        dropped = sum(nbytes for _, nbytes in _dropped_inputs(state.tape)) // 2**20
        pending = f"{_length(state.tape):,} values" + f" and {dropped:,} MiB of inputs" * (
            dropped > 0
        )
        journal.warn(
            f"{pending} are pending with no barrier, so lazytpu cuts the graph {where}. "
            "Call lazytpu.mark_step() at the end of each step.",
            PerformanceWarning,
        )
    source = state.source
    barrier.flush(journal.NO_BARRIER)
    state.source = source
