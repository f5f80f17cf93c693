"""Replays what Lightning gives the optimizer as a closure: `training_step`, and backward."""

import dis
import functools
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

from lazytpu.patching import changes
from lazytpu.replay.function import Replayer
from lazytpu.replay.observing import live_calls

_replayers: weakref.WeakKeyDictionary[Any, Replayer] = weakref.WeakKeyDictionary()


def change(package: str) -> changes.Change:
    live_calls.METHODS[changes.find(f"{package}:LightningModule")] = "log"
    loop = f"{package}.loops.optimization.automatic:_AutomaticOptimization"
    return changes.wrap(f"{loop}._make_closure", _make_closure)


def _make_closure(
    original: Callable[..., Any], loop: Any, kwargs: Any, optimizer: Any, batch_idx: int
) -> Any:
    closure, trainer = original(loop, kwargs, optimizer, batch_idx), loop.trainer
    if not getattr(trainer.strategy, "replays", False):
        return closure
    module = trainer.lightning_module
    if loop not in _replayers:
        _replayers[loop] = Replayer(_run)
    # An index that differs on each call would keep it from being replayed, even if it is unread.
    if "batch_idx" in kwargs and _ignores_index(getattr(module.training_step, "__code__", None)):
        kwargs = kwargs | {"batch_idx": 0}
    if module.optimizer_zero_grad.__module__.endswith(".core.module"):
        batch_idx = min(batch_idx % trainer.accumulate_grad_batches, 1)
    closure.closure = lambda *_, **__: _replayers[loop](
        original, loop, kwargs, optimizer, batch_idx
    )
    return closure


@functools.lru_cache(maxsize=64)
def _ignores_index(code: CodeType | None) -> bool:
    """Whether `training_step` never names the parameter that follows `self` and the batch."""
    if code is None or code.co_argcount < 3 or {"locals", "vars"} & {*code.co_names}:
        return False
    used = (
        x.argval for x in dis.get_instructions(code) if x.opcode in (*dis.haslocal, *dis.hasfree)
    )
    return not any(code.co_varnames[2] in (x if type(x) is tuple else (x,)) for x in used)


def _run(make: Callable[..., Any], loop: Any, kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
    return make(loop, kwargs, optimizer, batch_idx).closure()
