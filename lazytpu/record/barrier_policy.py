"""Where the barriers go that a program does not place itself.

- A loop over a framework's loader, or ours, has one between batches, or else after its optimizer.
- A GPU script has one after each optimizer step, and where a loop comes round with none.
- Any other loop is cut, at a point that repeats, once its tape is too long or holds too many
  uploads that the program has let go of.
"""

import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from lazytpu.diagnostics import journal
from lazytpu.errors import PerformanceWarning
from lazytpu.execute import barrier, in_flight
from lazytpu.ir import locations
from lazytpu.ir.source import FORWARD, RawSource
from lazytpu.record.arguments import tensors_in
from lazytpu.record.dispatch_table import Args, DispatchEntry
from lazytpu.settings import gpu_script
from lazytpu.tape import tape as tapes
from lazytpu.tape.tape import Tape, state

T = TypeVar("T")

#: An optimizer that has stepped twice with this many values pending has no barrier after it.
OPTIMIZER_VALUES = 1024
#: Past `tape.FIRST_REVIEW` values, an op that one line has recorded this often is in a loop.
LOOP_REPEATS, LOOP_REPEATS_IN_GPU_SCRIPT = 100, 8
MOST_VALUES = 200_000
#: Inputs that only the tape holds are cut at this size, if one line has taken this many of them.
#: Fewer may be the micro-batches of one step, which are left alone up to `MOST_BYTES`.
LOOP_BYTES, LOOP_UPLOADS = 256 * 2**20, 16
MOST_BYTES = 2**30
#: These repeat while a deep model is built, and a cut would place it whole before it is sharded.
_INITIALIZERS = re.compile(r"unset|shard|aten\.(uniform|normal|fill|zero|ones)")


class _TapeState:
    """What the policy has seen since the last barrier."""

    def __init__(self) -> None:
        self.epoch = state.tape.epoch
        #: The optimizers, loaders and lines that the program has passed.
        self.passed: set[Hashable] = set()
        #: The places of the ops that repeat, and the length at which to count them again.
        self.loop: set[Hashable] = set()
        self.recount_at = 0
        #: The lines that have taken too many uploads.
        self.uploaders: set[Hashable] = set()


class _PolicyState:
    def __init__(self) -> None:
        self.warned = False
        #: The optimizer after which we cut, and the user's count of barriers when we began to.
        self.adopted: tuple[weakref.ref[Any], int] | None = None
        #: The count of barriers just after the last step of each of a framework's optimizers.
        self.stepped: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.last_cut: Hashable = None
        self._known = _TapeState()

    @property
    def known(self) -> _TapeState:
        if self._known.epoch is not state.tape.epoch:
            self._known = _TapeState()
        return self._known


_policy = _PolicyState()


def between(batches: Iterable[T]) -> Iterator[T]:
    """The same batches, with a barrier before the first and after each.

    A `break` gets none: Python would drop the late error that a barrier may raise there.
    """
    barrier.mark_step()
    for batch in batches:
        yield batch
        barrier.mark_step()


def after_framework_step(optimizer: Any) -> None:
    """A barrier, unless the loop has its own, which is better placed: after `zero_grad`."""
    if _policy.stepped.get(optimizer, barrier.barriers()) == barrier.barriers():
        barrier.mark_step()
    _policy.stepped[optimizer] = barrier.barriers()


def at_loop_point(point: Hashable) -> None:
    """In a GPU script, a loop that has come round to `point` with no barrier gets one."""
    if _is_in_gpu_script():
        if point in _policy.known.passed:
            barrier.mark_step()
        _policy.known.passed.add(point)


def after_optimizer_step(optimizer: torch.optim.Optimizer, is_on_device: bool) -> None:
    if _is_in_gpu_script():
        barrier.mark_step()
    elif is_on_device:
        with state.lock:
            point, passed = weakref.ref(optimizer), _policy.known.passed
            adoption = point, barrier.barriers()
            if _policy.adopted == adoption or (point in passed and _is_several_steps(state.tape)):
                _policy.adopted = adoption
                _cut("after each optimizer step")
            passed.add(point)


def _is_in_gpu_script() -> bool:
    """Whether the script itself is running, and not a trace, a backward pass or another thread."""
    return (
        gpu_script.is_running
        and not torch.compiler.is_compiling()
        and threading.current_thread() is threading.main_thread()
        and torch._C._current_autograd_node() is None  # type: ignore[attr-defined]
        and not state.tape.tracing
    )


def _is_several_steps(tape: Tape) -> bool:
    """The limit on bytes is half of `review`'s, so that the cut comes after an optimizer."""
    dropped = (nbytes for _, nbytes in _dropped_inputs(tape))
    return _length(tape) >= OPTIMIZER_VALUES or sum(dropped) >= LOOP_BYTES // 2


def review(entry: DispatchEntry, args: Args) -> None:
    """Called before an op is recorded, once the tape has reached its `review_at`."""
    review_op(
        (entry.name, getattr(entry, "functional", entry).name),
        lambda: torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args)),
    )


def review_op(names: tuple[str, ...], needs_grad: Callable[[], bool]) -> None:
    """`review`, for an op or a compiled region that the tape knows by one of these names."""
    tape = state.tape
    if tape.uploaded >= tapes.BYTES_BETWEEN_REVIEWS:
        _find_uploaders(tape)
    uploaders = _policy.known.uploaders
    if (line := _line(state.source)) in uploaders:
        _policy.last_cut = line
        in_flight.finish_all()  # or each step in flight would hold as many uploads
        _cut("here")
        return
    _review_length(tape, names, needs_grad)
    if uploaders:
        tape.review_at = 0


def _review_length(tape: Tape, names: tuple[str, ...], needs_grad: Callable[[], bool]) -> None:
    length, known = _length(tape), _policy.known
    usual = max(min(2 * barrier.longest_recent_step(), MOST_VALUES), tapes.FIRST_REVIEW)
    if length < usual:  # the user's own steps are this long
        tape.review_at = usual - tape.folded
        return
    if length >= known.recount_at:
        _find_loop(tape)
    tape.review_at = 0 if known.loop else known.recount_at - tape.folded
    candidates = (_place(name, state.source) for name in names)
    place = next((place for place in candidates if place in known.loop), None)
    # A loop that autograd follows, such as an RNN's, is inside one step and not around several.
    if (place is not None and not needs_grad()) or length >= MOST_VALUES:
        _policy.last_cut = place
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
            _policy.known.uploaders = _cut_points(repeating, is_first=not _policy.known.uploaders)


def _cut_points(found: set[Hashable], is_first: bool) -> set[Hashable]:
    """Cutting where the last cut was makes each piece the same graph, so that is tried first."""
    return {_policy.last_cut} if is_first and _policy.last_cut in found else found


def _line(source: RawSource | None) -> Hashable:
    return locations.key_of(source), source and source[-1]


def _place(name: str, source: RawSource | None) -> Hashable:
    """The module is keyed by id, because a weak reference to a dead one cannot be hashed."""
    return source and (name, *source[:4], id(source[4] and source[4]()), source[5])


def _find_loop(tape: Tape) -> None:
    counts = Counter(
        _place(node.op.name, node.source)
        for node in tape.nodes()
        if node.source and node.source[-1] is FORWARD and not _INITIALIZERS.match(node.op.name)
    )
    least = LOOP_REPEATS_IN_GPU_SCRIPT if gpu_script.is_running else LOOP_REPEATS
    repeating: set[Hashable] = {place for place, n in counts.items() if n >= least}
    known = _policy.known
    known.loop = _cut_points(repeating, is_first=not known.recount_at)
    # Counting at lengths that grow by a factor keeps its cost linear.
    known.recount_at = min(_length(tape) * 3 // 2, MOST_VALUES)


def _cut(where: str) -> None:
    if not (_policy.warned or gpu_script.is_running):
        _policy.warned = True
        pending = f"{_length(state.tape):,} values"
        if dropped := sum(nbytes for _, nbytes in _dropped_inputs(state.tape)) // 2**20:
            pending += f" and {dropped:,} MiB of inputs"
        journal.warn(
            f"{pending} are pending with no barrier, so lazytpu cuts the graph {where}. "
            "Call lazytpu.mark_step() at the end of each step.",
            PerformanceWarning,
        )
    source = state.source
    barrier.flush(journal.NO_BARRIER)
    state.source = source
