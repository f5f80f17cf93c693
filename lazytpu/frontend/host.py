"""Runs ordinary PyTorch from inside the dispatcher."""

import contextlib
from collections.abc import Iterator

import torch

_Key = torch._C.DispatchKey


@contextlib.contextmanager
def cpu_dispatch() -> Iterator[None]:
    """`__torch_dispatch__` runs with these keys off, and CPU kernels are wrong without them."""
    with torch._C._PreserveDispatchKeyGuard():
        for key in (_Key.Conjugate, _Key.Negative, _Key.ZeroTensor):
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
        yield
