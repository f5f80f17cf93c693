"""`jit`, and the choice that it makes on each call: to replay, to observe, or just to run."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from lazytpu import collector, counters, interrupts
from lazytpu.diagnostics import replays
from lazytpu.execute import barrier, in_flight, preemption
from lazytpu.record.control_flow.operators import without_dynamo
from lazytpu.replay import NotReplayableError, modes
from lazytpu.replay.cache import Candidate, PlanCache
from lazytpu.replay.plans.plan import Replayed, undo
from lazytpu.replay.tracing.tracer import observe
from lazytpu.tape.tape import state
from lazytpu.untraced import untraced

F = TypeVar("F", bound=Callable[..., Any])
#: An abandoned replay has launched a program for nothing, so a call tries only this many.
_MOST_ATTEMPTS = 2
_LONGEST_SUMMARY = 16
#: The threads that are in a `jit` function. One that such a function calls is simply part of it.
_inside: set[int] = set()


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
        barrier.mark_step()
        return result

    return step  # type: ignore[return-value]


class Replayer:
    """Puts a function's work on the tape. With `ends_step` a barrier follows, so it may launch."""

    def __init__(self, fn: Callable[..., Any], ends_step: bool = False) -> None:
        self._fn, self._cache, self._ends_step, self._has_run = fn, PlanCache(), ends_step, False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call([list(args), kwargs, self._fn])[0]

    def call(self, given: list[Any]) -> Replayed:
        """`given` has the arguments, the keywords and the function. A replay may empty it."""
        if (is_inside := threading.get_ident() in _inside) or self._cache.is_idle():
            if not is_inside:
                replays.note_run(self._cache.last_obstacle, 0.0)
            return self._fn(*given[0], **given[1]), ()
        with interrupts.deferred():
            try:
                _inside.add(threading.get_ident())
                # A first call fills caches and makes an optimizer's state, so it never repeats.
                if (obstacle := modes.obstacle()) or not self._has_run:
                    self._has_run |= obstacle is None
                    return self._run(given, NotReplayableError(obstacle or replays.WARM_UP))
                return self._choose(given)
            finally:
                _inside.discard(threading.get_ident())

    def _choose(self, given: list[Any]) -> Replayed:
        with state.lock:
            in_flight.look()  # it may undo an optimizer's step, which the guards must see
        cache, start = self._cache, time.perf_counter() - counters.clock.accounted
        shapes = tuple(map(_summary, (*given[0], *given[1].values())))
        # After a check, ops keep what they overwrite, and so are recorded in another way.
        key = (modes.current(), bool(state.tape.checks) or state.tape.reads_checked), shapes
        why, candidates, attempts = None, list[Candidate](), _MOST_ATTEMPTS * cache.is_trusted()
        with collector.paused():  # a replay's objects die with it, and need not be scanned
            for plan in cache.plans_for(key):
                if (registers := plan.guards.check(given)) is None:
                    continue
                values = {register: registers[register] for register in plan.given}
                try:
                    undoings = plan.prepare(registers)
                    if attempts and plan.replays < plan.audit_at:
                        attempts -= 1
                        with state.lock, cache.replaying(plan):
                            replayed = plan.replay(registers, undoings, self._ends_step and given)
                            counters.count_replay(start)
                        preemption.note_replay(plan.has_backward, plan.updates)
                        return replayed
                    undo(undoings)
                    candidates.append((plan, values, True))
                except NotReplayableError as refusal:
                    why = why or refusal.with_traceback(None)
                    candidates.append((plan, values, False))
        registers = undoings = None  # type: ignore[assignment]
        why = why or cache.why_not(given, key, candidates)
        is_observed = cache.has_recurred(shapes) and cache.may_observe()
        return self._run(given, why, (key, candidates) if is_observed else None)

    def _run(self, given: list[Any], why: NotReplayableError, observed: Any = None) -> Replayed:
        """`observed` has the call's key and candidates, if the run is to be observed."""
        start, cache = _clock(), self._cache
        with contextlib.ExitStack() as stack:
            # Dynamo would run other code than the function's own, which the guards are made from.
            if "torch._dynamo.decorators" in sys.modules and not torch.compiler.is_compiling():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.callback(without_dynamo.reset, without_dynamo.set(True))
            if observed:
                result, seen = observe(given, cache.opened)
                why = cache.learn(seen, *observed) or why
                cache.pay()
            else:
                result = self._fn(*given[0], **given[1])
        replays.note_run(why, max(0.0, _clock() - start))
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


def _clock() -> float:
    """It stands still for lowering and compiling, which `explain()` lists apart."""
    seconds = counters.totals.seconds
    return time.perf_counter() - seconds["lowering"] - seconds["compiling"]
