"""Keeps `torch.compile` from tracing lazytpu's own functions, without importing Dynamo."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def untraced(fn: F) -> F:
    """Like `torch.compiler.disable`, but with no wrapper, and so no cost per call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    fn._torchdynamo_disable = True  # type: ignore[attr-defined]
    return fn
