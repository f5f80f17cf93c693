"""Runs ordinary PyTorch from inside the dispatcher."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch.utils._python_dispatch import _disable_current_modes

T = TypeVar("T")

_Key = torch._C.DispatchKey
_TRACER: Any = torch._C._parse_dispatch_key("Tracer")


@contextlib.contextmanager
def cpu_dispatch() -> Iterator[None]:
    """`__torch_dispatch__` runs with these keys off, and CPU kernels are wrong without them."""
    with torch._C._PreserveDispatchKeyGuard():
        for key in (_Key.Conjugate, _Key.Negative, _Key.ZeroTensor):
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
        yield


def is_observed() -> bool:
    return torch._C._get_tracing_state() is not None or torch._C._len_torch_dispatch_stack() > 0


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


class _ThisThread:
    """In a warning filter, it takes the place of the pattern, and matches by thread."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()
        self.matched = False

    def match(self, _: str) -> bool:
        is_ours = threading.get_ident() == self.thread
        self.matched |= is_ours
        return is_ours


def silently(function: Callable[..., T], *args: Any) -> tuple[T, bool]:
    """The function's result, and whether it warned. No warning is shown, or counts as shown.

    `catch_warnings` would silence other threads too, and make Python forget what it has shown.
    """
    errors: list[BaseException] = []

    def call() -> Any:
        try:
            return function(*args)
        except BaseException as error:  # the binding below cannot warn while one is being raised
            errors.append(error)

    pattern, filters = _ThisThread(), cast(list[Any], warnings.filters)
    entry, always = ("ignore", pattern, Warning, None, 0), torch.is_warn_always_enabled()
    try:
        filters.insert(0, entry)
        torch.set_warn_always(True)  # or C++ would use up the warnings that it gives only once
        # C++ keeps its warnings until a binding that collects them returns. This one does, and
        # those in `torch.ops` do not.
        result = torch._C._disabled_torch_function_impl(call, (), (), {})
    finally:
        torch.set_warn_always(always)
        pattern.thread = None
        with contextlib.suppress(ValueError):  # another thread has reset the filters
            filters.remove(entry)
    if errors:
        raise errors.pop()
    return result, pattern.matched
