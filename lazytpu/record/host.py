"""Runs ordinary PyTorch from inside the dispatcher."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

_Key = torch._C.DispatchKey
_TRACER: Any = torch._C._parse_dispatch_key("Tracer")


@contextlib.contextmanager
def cpu_dispatch() -> Iterator[None]:
    """`__torch_dispatch__` runs with these keys off, and CPU kernels are wrong without them."""
    with torch._C._PreserveDispatchKeyGuard():
        for key in (_Key.Conjugate, _Key.Negative, _Key.ZeroTensor):
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
        yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides our own use of PyTorch from `torch.jit.trace`, and from dispatch modes.

    The tracer stays active in `copy_` and `resize_`, and so does a mode that has declined a call.
    """
    with contextlib.ExitStack() as stack:
        if (tracer := torch._C._get_tracing_state()) is not None:
            stack.callback(_set_tracer, tracer)
            _set_tracer(None)
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        yield


def _set_tracer(tracer: Any) -> None:
    with torch._C._SetExcludeDispatchKeyGuard(_TRACER, False):  # or PyTorch refuses
        torch._C._set_tracing_state(tracer)  # type: ignore[attr-defined]
