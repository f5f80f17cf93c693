"""`jit`, and the choice that it makes on each call: to replay, to observe, or just to run."""

import contextlib
import functools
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
from lazytpu.replay.cache import Candidate, PlanCache
from lazytpu.replay.plans.plan import Replayed, undo
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.replay.tracing.tracer import gc_paused, observe
from lazytpu.tape.tape import state
from lazytpu.untraced import untraced

F = TypeVar("F", bound=Callable[..., Any])

#: An abandoned replay has launched a program for nothing, so a call tries only this many.
_MOST_ATTEMPTS = 2
_LONGEST_SUMMARY = 16


class _Thread(threading.local):
    #: Whether a `jit` function is running. One that it calls is simply part of it.
    is_inside = False


_thread = _Thread()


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
        given = [list(args), kwargs, fn]
        del args, kwargs  # what only the arguments hold is no output of the step
        result, _survivors = replayer.call(given)
        given.clear()
        mark_step()
        return result

    return step  # type: ignore[return-value]


class Replayer:
    """Puts a function's work on the tape, and leaves the barrier to its caller."""

    def __init__(self, fn: Callable[..., Any], ends_step: bool = False) -> None:
        """With `ends_step` a barrier follows each call, so a replay may launch its work."""
        self._fn, self._cache, self._ends_step = fn, PlanCache(), ends_step
        self._has_run = False
        self._idle_runs: replays.Runs | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call([list(args), kwargs, self._fn])[0]

    def call(self, given: list[Any]) -> Replayed:
        """`given` has the arguments, the keywords and the function. A replay may empty it."""
        if _thread.is_inside or self._is_idle():
            return self._fn(*given[0], **given[1]), ()
        with interrupts.deferred():
            try:
                _thread.is_inside, self._idle_runs = True, None
                # A first call fills caches and makes an optimizer's state, so it never repeats.
                if (obstacle := modes.obstacle()) or not self._has_run:
                    self._has_run |= obstacle is None
                    return self._run(given, NotReplayableError(obstacle or replays.WARM_UP))
                return self._choose(given)
            finally:
                _thread.is_inside = False

    def _is_idle(self) -> bool:
        """Whether the function has been found not to replay. Such a call costs next to nothing."""
        if not self._cache.is_idle():
            return False
        if self._idle_runs is None or not self._idle_runs.is_kept:
            self._idle_runs = _report(self._cache.last_obstacle, 0.0)
        else:
            self._idle_runs.count += 1
        return True

    def _choose(self, given: list[Any]) -> Replayed:
        cache, candidates = self._cache, list[Candidate]()
        with state.lock:
            in_flight.look()  # it may undo an optimizer's step, which the guards must see
        key = modes.current(), (*map(_summary, (*given[0], *given[1].values())),)
        with gc_paused():  # a replay's objects die with it, so a collection would scan them in vain
            outcome = self._try_plans(given, key, candidates)
        if not isinstance(outcome, NotReplayableError):
            return outcome
        if not (cache.has_recurred(key[1]) and cache.may_observe()):
            return self._run(given, outcome)
        start = _clock()
        with _eagerly():
            result, seen = observe(given, cache.opened)
        _report(cache.learn(key, seen, candidates) or outcome, _clock() - start)
        cache.pay(_clock() - start)
        return result, ()

    def _try_plans(
        self, given: list[Any], key: Hashable, candidates: list[Candidate]
    ) -> Replayed | NotReplayableError:
        """Replays, or says why not. `candidates` gets the unused plans whose guards hold."""
        cache, start = self._cache, time.perf_counter() - counters.clock.accounted
        why, attempts = None, 0 if cache.has_seen_all_hooks() else _MOST_ATTEMPTS
        for plan in cache.plans_for(key):
            if (registers := plan.find(given)) is None:
                continue
            candidate = Candidate(plan, {i: registers[i] for i in plan.variables}, True)
            try:
                undoings = plan.prepare(registers)
                if plan.is_confirmed and not plan.is_due and attempts < _MOST_ATTEMPTS:
                    attempts += 1
                    with state.lock, cache.replaying(plan):
                        replayed = plan.replay(registers, undoings, self._ends_step and given)
                        counters.count_replay(start)
                    return replayed
                undo(undoings)
                candidates.append(candidate)
            except NotReplayableError as refusal:
                why = why or refusal.bare()
                candidates.append(candidate._replace(is_prepared=False))
        return why or cache.why_not(given, key, candidates)

    def _run(self, given: list[Any], why: NotReplayableError) -> Replayed:
        start = _clock()
        with _eagerly():
            result = self._fn(*given[0], **given[1])
        _report(why, _clock() - start)
        return result, ()


def _summary(value: Any, depth: int = 2) -> Hashable:
    """An argument's shapes and types. They only sort the plans: the guards decide."""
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
    with contextlib.ExitStack() as stack:
        if "torch._dynamo.decorators" in sys.modules and not torch.compiler.is_compiling():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(without_dynamo.reset, without_dynamo.set(True))
        yield


def _clock() -> float:
    """It stands still for lowering and compiling, which `explain()` lists apart."""
    seconds = counters.totals.seconds
    return time.perf_counter() - seconds["lowering"] - seconds["compiling"]


def _report(why: NotReplayableError, seconds: float) -> replays.Runs:
    with state.lock:
        return replays.note_run(why.reason, why.advice, why.site, max(0.0, seconds))
