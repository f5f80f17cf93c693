"""`jit`, and the choice that it makes on each call: to replay, to observe, or just to run."""

import contextlib
import functools
import gc
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch

from lazytpu import counters, interrupts
from lazytpu.diagnostics import replays
from lazytpu.execute import in_flight
from lazytpu.execute.barrier import mark_step
from lazytpu.record.control_flow.operators import without_dynamo
from lazytpu.replay import modes
from lazytpu.replay.memory import Candidate, Known, Memory
from lazytpu.replay.observing.run import observe
from lazytpu.replay.plans.plan import Replayed, Undoings, undo
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.replay.tracing import frames
from lazytpu.tape.tape import state
from lazytpu.untraced import untraced

F = TypeVar("F", bound=Callable[..., Any])

#: A replay that is given up has launched a program for nothing, so a call tries only this many.
_MOST_ATTEMPTS = 2
_LONGEST_SUMMARY = 16
_UNKNOWN_PYTHON = "this build of Python is not one whose frames lazytpu can read"


class _Thread(threading.local):
    #: Whether a function that is being replayed, or could be, is running.
    is_inside = False


class _Collector(threading.local):
    """A replay's objects die at its barrier, so an earlier collection would scan them in vain."""

    is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        try:
            if gc.isenabled():
                self.is_paused = True
                gc.disable()
            yield
        finally:
            self.resume()

    def resume(self) -> None:
        if self.is_paused:
            gc.enable()
            self.is_paused = False


_thread, _collector = _Thread(), _Collector()


def jit(fn: F) -> F:
    """Gives the results of `fn` followed by `mark_step()`. It is also a decorator.

    Once a call repeats an earlier one, its recorded step is launched with the new tensors, and its
    writes and output are made again, without running `fn`. Any other call runs `fn`.
    """
    if not callable(fn):
        raise TypeError(f"jit() takes a function, not {type(fn).__name__}")
    replayer = Replayer(fn, ends_step=True)

    @functools.wraps(fn, updated=() if isinstance(fn, torch.nn.Module) else ("__dict__",))
    @untraced
    def step(*args: Any, **kwargs: Any) -> Any:
        if _thread.is_inside or replayer.is_idle():
            result = fn(*args, **kwargs)
            del args, kwargs
            mark_step()
            return result
        with _collector.paused():
            with interrupts.deferred():
                done = replayer.call(args, kwargs)
            del args, kwargs  # what only they hold is no output of the step
            if done.before_barrier:
                done.before_barrier()
            mark_step()
        return done.result

    return step  # type: ignore[return-value]


class Replayer:
    """Puts a function's work on the tape, and leaves the barrier to its caller."""

    def __init__(self, fn: Callable[..., Any], ends_step: bool = False) -> None:
        """With `ends_step` a barrier follows each call, so a replay may launch its work."""
        self._fn, self._memory, self._ends_step = fn, Memory(), ends_step
        self._has_run = False
        self._key: Any = None
        self._tally: replays.Runs | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.is_inside or self.is_idle():
            return self._fn(*args, **kwargs)
        with interrupts.deferred():
            return self.call(args, kwargs).result

    def is_idle(self) -> bool:
        """Whether it has been found not to replay. Such a call must cost next to nothing."""
        if not self._memory.is_idle:
            return False
        if self._tally is None or not self._tally.is_kept:
            self._tally = _tell(self._memory.last_obstacle, None)
        else:
            self._tally.count += 1
        return True

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replayed:
        try:
            _thread.is_inside, self._tally = True, None
            obstacle = modes.obstacle() or (None if frames.ARE_READABLE else _UNKNOWN_PYTHON)
            # A first call fills caches and makes an optimizer's state, so it never repeats.
            if obstacle or not self._has_run:
                self._has_run |= obstacle is None
                return self._run(args, kwargs, NotReplayableError(obstacle or replays.WARM_UP))
            return self._choose([list(args), kwargs, self._fn])
        finally:
            _thread.is_inside = False

    def _choose(self, given: list[Any]) -> Replayed:
        memory, candidates = self._memory, list[Candidate]()
        with state.lock:
            in_flight.look()  # it may take back an optimizer's step, which the guards must see
        is_checked = bool(state.tape.checks) or state.tape.reads_checked
        key = modes.current(), is_checked, *map(_summary, (*given[0], *given[1].values()))
        if isinstance(why := self._try_plans(given, key, candidates), Replayed):
            return why
        if not memory.may_observe():
            return self._run(given[0], given[1], why)
        _collector.resume()
        start = time.perf_counter() - _compile_seconds()
        with _eagerly():
            result, seen = observe(given, memory.opened)
        _tell(memory.learn(key, seen, candidates) or why, start)
        memory.pay(time.perf_counter() - _compile_seconds() - start)
        self._key = key
        return Replayed(result)

    def _try_plans(
        self, given: list[Any], key: Hashable, candidates: list[Candidate]
    ) -> Replayed | NotReplayableError:
        """It adds to `candidates` the plans whose guards hold, and that it does not replay."""
        memory, start = self._memory, time.perf_counter() - counters.clock.accounted
        failed: list[Known] = []
        why, attempts = None, 0 if memory.has_seen_all_hooks() else _MOST_ATTEMPTS
        for known in memory.plans_for(key):
            if (registers := known.plan.find(given)) is None:
                failed.append(known)
                continue
            try:
                undoings = known.plan.prepare(registers)
                if known.is_confirmed and not known.is_due and attempts < _MOST_ATTEMPTS:
                    attempts += 1
                    return self._replay(known, registers, undoings, start)
                undo(undoings)
                candidates.append(Candidate.of(known, registers, is_prepared=True))
            except NotReplayableError as refusal:
                why = why or refusal.bare()
                candidates.append(Candidate.of(known, registers, is_prepared=False))
        if why is None and failed and not candidates and memory.may_observe():
            guards = [known.plan.trace.guards for known in failed[:_MOST_ATTEMPTS]]
            pairs = [(each, each.first_failure(given)) for each in guards]
            nearest, failure = max(pairs, key=lambda pair: pair[1].guard)
            return memory.note_change(nearest.explain(failure))
        return why or (
            memory.last_obstacle if failed and not candidates else self._why_not(key, candidates)
        )

    def _why_not(self, key: Any, candidates: list[Candidate]) -> NotReplayableError:
        """Why this call runs, as far as that shows beforehand."""
        if any(candidate.known.is_due for candidate in candidates):
            return NotReplayableError(replays.AUDIT)
        if not candidates and self._key is not None and key != self._key:
            is_mode = key[0] != self._key[0]
            what = (
                "one of PyTorch's modes, such as autocast,"
                if is_mode
                else "an argument's shape or type"
            )
            return self._memory.note_change(f"{what} changed")
        return NotReplayableError(replays.WARM_UP)

    def _replay(
        self, known: Known, registers: list[Any], undoings: Undoings, start: float
    ) -> Replayed:
        with state.lock:
            try:
                replayed = known.plan.replay(registers, undoings, self._ends_step)
            except NotReplayableError:
                self._memory.note_failure(known)
                raise
            self._memory.note_replay(known)
            counters.count_replay(start)
        return replayed

    def _run(self, args: Any, kwargs: dict[str, Any], why: NotReplayableError) -> Replayed:
        _collector.resume()
        start = time.perf_counter() - _compile_seconds()
        with _eagerly():
            result = self._fn(*args, **kwargs)
        _tell(why, start)
        return Replayed(result)


def _summary(value: Any, depth: int = 2) -> Hashable:
    """It only sorts the plans. Their guards decide."""
    kind: Any = type(value)
    if issubclass(kind, torch.Tensor):
        return value.dtype if value.is_nested else value.shape
    items = getattr(value, "data", None) if kind.__name__ == "BatchEncoding" else value
    if depth and isinstance(items, tuple | list | dict) and len(items) <= _LONGEST_SUMMARY:
        parts = dict.values(items) if isinstance(items, dict) else items
        return tuple([_summary(part, depth - 1) for part in parts])
    return kind


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """Dynamo would run other code than the function's own, which the guards are made from."""
    has_dynamo = "torch._dynamo.decorators" in sys.modules and not torch.compiler.is_compiling()
    with contextlib.ExitStack() as stack:
        if has_dynamo:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(without_dynamo.reset, without_dynamo.set(True))
        yield


def _compile_seconds() -> float:
    """`explain()` lists those apart."""
    return counters.totals.seconds["lowering"] + counters.totals.seconds["compiling"]


def _tell(why: NotReplayableError, start: float | None) -> replays.Runs:
    with state.lock:
        seconds = max(0.0, time.perf_counter() - _compile_seconds() - start) if start else 0.0
        return replays.note_run(why.reason, why.advice, why.site, seconds)
