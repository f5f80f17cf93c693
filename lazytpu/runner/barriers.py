"""Places the barriers that the script does not have."""

import threading
import weakref
from typing import Any

import torch

from lazytpu.execute import barrier
from lazytpu.ir import locations, source
from lazytpu.patching import When, changes, patch
from lazytpu.record import missing_barrier
from lazytpu.tape.tape import state

#: The tape's epoch when each loader, and each line with a backward pass, was last passed.
_loaders: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
_backward_lines: dict[Any, object] = {}


def _is_between_ops_of_the_script() -> bool:
    return (
        not torch.compiler.is_compiling()
        and threading.current_thread() is threading.main_thread()
        and torch._C._current_autograd_node() is None  # type: ignore[attr-defined]
        and not state.tape.tracing
    )


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if _is_between_ops_of_the_script():
        barrier.mark_step()


def _cut_if_repeated(passed: Any, place: Any) -> None:
    """A loop that has come round with no barrier gets one."""
    if passed.get(place) is state.tape.epoch:
        barrier.mark_step()
    passed[place] = state.tape.epoch


def _next_batch(original: Any, batches: Any) -> Any:
    if _is_between_ops_of_the_script():
        _cut_if_repeated(_loaders, batches)
    return original(batches)


def _backward(original: Any, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if _is_between_ops_of_the_script():
        _cut_if_repeated(_backward_lines, locations.key_of(source.here()))


patch(
    When.RUN,
    "A hook after optimizer steps, `DataLoader`'s iterator and `torch.autograd.backward`",
    changes.hook("torch.optim.optimizer:register_optimizer_step_post_hook", _after_step),
    changes.wrap("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", _next_batch),
    changes.wrap("torch.autograd:backward", _backward),
    changes.replace(f"{missing_barrier.__name__}:LOOP_REPEATS", 8),
    changes.replace(f"{missing_barrier.__name__}:_watch.warned", True),
    why="Barriers. Any other loop is cut sooner than usual, and with no warning",
    test="runner/test_scripts.py::test_cuda_means_this_device",
)
