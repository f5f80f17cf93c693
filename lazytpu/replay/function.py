"""`jit`, and the choice that it makes on each call: to replay, to observe, or just to run."""

import contextlib
import functools
import gc
import sys
import threading
import time
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch

from lazytpu import counters, interrupts
from lazytpu.diagnostics import replays
from lazytpu.execute.barrier import mark_step
from lazytpu.replay import modes
from lazytpu.replay.guards import bytecode
from lazytpu.replay.memory import Candidate, Known, Memory
from lazytpu.replay.observing.run import Observer
from lazytpu.replay.plans.plan import Replayed
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.tape.tape import state
from lazytpu.untraced import untraced

F = TypeVar("F", bound=Callable[..., Any])

#: A replay that is given up has launched a program for nothing, so a call tries only this many.
_MOST_ATTEMPTS = 2
_LONGEST_SUMMARY = 16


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

    Once a call repeats an earlier one, its recorded step is launched with the new tensors, and the
    Python of `fn` does not run. A call runs `fn` again when anything that it read has changed.
    """
    if not callable(fn):
        raise TypeError(f"jit() takes a function, not {type(fn).__name__}")
    replayer = Replayer(fn)

    @functools.wraps(fn, updated=() if isinstance(fn, torch.nn.Module) else ("__dict__",))
    @untraced
    def step(*args: Any, **kwargs: Any) -> Any:
        with _collector.paused():
            with interrupts.deferred():
                done = replayer.call(args, kwargs)
            del args, kwargs  # what only they hold is no output of the step
            mark_step()
        return done.result

    return step  # type: ignore[return-value]


class Replayer:
    """Puts a function's work on the tape, and leaves the barrier to its caller."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn, self._memory = fn, Memory()
        self._unused = unused_arguments(fn)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with interrupts.deferred():
            return self.call(args, kwargs).result

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replayed:
        if _thread.is_inside:
            _collector.resume()
            return Replayed(self._fn(*args, **kwargs), [])
        try:
            _thread.is_inside = True
            if obstacle := modes.obstacle():
                _collector.resume()
                return self._run(args, kwargs, NotReplayableError(obstacle))
            return self._choose([list(args), kwargs, self._fn])
        finally:
            _thread.is_inside = False

    def _choose(self, given: list[Any]) -> Replayed:
        memory, start = self._memory, time.perf_counter() - counters.clock.accounted
        key = self._key(*given[:2])
        candidates: list[Candidate] = []
        why, attempts = None, 0
        for known in memory.plans_for(key):
            if (found := known.plan.guards.read(given)) is None:
                continue
            try:
                registers = known.plan.prepare(found)
                if known.is_confirmed and not known.is_due and attempts < _MOST_ATTEMPTS:
                    attempts += 1
                    return self._replay(known, registers, start)
                candidates.append(Candidate(known, list(map(id, found)), is_prepared=True))
            except NotReplayableError as refusal:
                why = why or refusal.with_traceback(None)
                candidates.append(Candidate(known, list(map(id, found)), is_prepared=False))
        found = registers = None  # type: ignore[assignment]
        _collector.resume()
        if not memory.may_observe():
            return self._run(given[0], given[1], memory.last_obstacle)
        return self._observe(given, key, candidates, why)

    def _replay(self, known: Known, registers: list[Any], start: float) -> Replayed:
        with state.lock:
            try:
                replayed = known.plan.replay(registers)
            except NotReplayableError:
                self._memory.note_failure(known)
                raise
            self._memory.note_replay(known)
            counters.count_replay(start)
        return replayed

    def _observe(
        self, given: list[Any], key: Hashable, candidates: list[Candidate], why: Any
    ) -> Replayed:
        memory, start = self._memory, time.perf_counter() - _compile_seconds()
        audited = next((x for x in candidates if x.is_prepared and x.known.is_due), None)
        why = why or memory.why_not(given, key, candidates)
        try:
            observer = Observer(given, memory.mentions, memory.movement_for(audited), self._unused)
        except NotReplayableError as refusal:
            memory.note_refusal(refusal := refusal.with_traceback(None))
            return self._run(given[0], given[1], refusal)
        with _eagerly():
            result, observation = observer.run()
        why = memory.learn(key, observation, candidates, audited) or why
        _tell(why, start)
        return Replayed(result, [])

    def _run(self, args: Any, kwargs: dict[str, Any], why: NotReplayableError) -> Replayed:
        start = time.perf_counter() - _compile_seconds()
        with _eagerly():
            result = self._fn(*args, **kwargs)
        _tell(why, start)
        return Replayed(result, [])

    def _key(self, args: list[Any], kwargs: dict[str, Any]) -> Hashable:
        """It only sorts the plans. Their guards decide."""
        named = (*enumerate(args), *kwargs.items())
        return modes.current(), *[(k, _summary(v)) for k, v in named if k not in self._unused]


def _summary(value: Any, depth: int = 2) -> Hashable:
    kind: Any = type(value)
    if issubclass(kind, torch.Tensor):
        return value.dtype if value.is_nested else value.shape
    if kind in (bool, int, str):
        return value
    items = getattr(value, "data", None) if kind.__name__ == "BatchEncoding" else value
    if depth and isinstance(items, tuple | list | dict) and len(items) <= _LONGEST_SUMMARY:
        parts = dict.values(items) if isinstance(items, dict) else items
        return tuple([_summary(part, depth - 1) for part in parts])
    return kind


def unused_arguments(fn: Any) -> frozenset[int | str]:
    """Their positions and names. A batch's index is often passed, and not looked at."""
    is_bound = type(fn) is types.MethodType
    function = fn.__func__ if is_bound else fn
    if type(function) is not types.FunctionType:
        return frozenset()
    code = function.__code__
    names = bytecode.unused_parameters(code)
    positional = enumerate(code.co_varnames[: code.co_argcount], -is_bound)
    keywords = names - {*code.co_varnames[: code.co_posonlyargcount]}
    return frozenset({*keywords, *(position for position, name in positional if name in names)})


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """Dynamo would run other code than the function's own, which the guards are made from."""
    has_dynamo = "torch._dynamo.decorators" in sys.modules and not torch.compiler.is_compiling()
    with torch.compiler.set_stance("force_eager") if has_dynamo else contextlib.nullcontext():
        yield


def _compile_seconds() -> float:
    """`explain()` lists those apart."""
    return counters.totals.seconds["lowering"] + counters.totals.seconds["compiling"]


def _tell(why: NotReplayableError, start: float) -> None:
    with state.lock:
        seconds = max(0.0, time.perf_counter() - _compile_seconds() - start)
        replays.note_run(why.reason, why.advice, why.site, seconds)
