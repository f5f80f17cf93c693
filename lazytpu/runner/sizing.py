"""`--preflight`: compiles a script's first steps for absent chips, and then ends the script."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from lazytpu import settings
from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.parallel import preflight
from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import LazyTPUTensor

#: How many steps of one optimizer to compile. Only the second starts with its state in memory.
STEPS = 2
#: Where to stop a script that has no optimizer. High, since it may evaluate before it trains.
MOST_BARRIERS = 1000


class _StopScript(BaseException):
    """Not an `Exception`, so that the script does not catch it."""


@dataclass
class _Progress:
    report: Any
    steps: dict[int, int] = field(default_factory=dict)
    made_up_numbers: bool = False


def _count_step(progress: _Progress, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    steps = progress.steps[id(optimizer)] = progress.steps.get(id(optimizer), 0) + 1
    if steps >= STEPS:
        raise _StopScript


def _read_number(progress: _Progress, original: Any, tensor: torch.Tensor, *args: Any) -> Any:
    """Reads as zero, so that the script can log its loss and a `GradScaler` sees no overflow."""
    if not isinstance(tensor, LazyTPUTensor):
        return original(tensor, *args)
    barrier.mark_step()
    if not progress.steps and len(progress.report.steps) >= MOST_BARRIERS:
        raise _StopScript
    progress.made_up_numbers = True
    return original(torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu"), *args)


_FIRST_STEPS = patch(
    When.PREFLIGHT,
    "Under `run --preflight`: reads of one number, `torch.save`, and a hook after optimizer steps",
    *(
        changes.wrap(f"torch:Tensor.{name}", _read_number)
        for name in ("item", "__bool__", "__float__", "__int__")
    ),
    changes.wrap("torch:save", lambda *_, **__: None),
    changes.hook("torch.optim.optimizer:register_optimizer_step_post_hook", _count_step),
    why="Nothing has values, so numbers read as zero and no checkpoint is overwritten. The script "
    "ends after two steps",
    test="runner/test_scripts.py::test_cuda_means_this_device",
)


@contextlib.contextmanager
def first_steps(topology: str) -> Iterator[None]:
    if settings.count("WORLD_SIZE", 1) > 1:
        raise LazyTPUError("--preflight sizes up one process. Run it without torchrun.")
    with preflight(topology) as report:
        progress = _Progress(report)
        try:
            with _FIRST_STEPS.applied(progress), contextlib.suppress(_StopScript):
                yield
        finally:
            barrier.mark_step()
            if progress.made_up_numbers:
                print("lazytpu: nothing ran, so the script read each number as 0.", file=sys.stderr)
            print(report)
