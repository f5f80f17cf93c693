"""Makes PyTorch's autograd engine safe to run on a device that is written in Python.

The engine's C++ destructors call the device guard while an exception unwinds. A Python method that
is entered with an exception pending fails, and failing in a destructor aborts the process. So the
guard takes the exception out of the way, and it is raised again once the engine has returned.
"""

import contextlib
import functools
import itertools
import threading
from typing import Any

import torch

_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1
#: If an exception is pending when such a call returns, CPython raises a `SystemError` from it.
_checked_device_type = itertools.repeat(_DEVICE_TYPE).__next__


class _Taken(threading.local):
    error: BaseException | None = None


_taken = _Taken()


class DeviceGuard(torch._C._acc.DeviceGuard):
    @staticmethod
    def type_() -> Any:
        try:
            return _checked_device_type()
        except SystemError as error:
            _taken.error = _taken.error or error.__cause__
        except BaseException as interrupt:
            _taken.error = _taken.error or interrupt
        return _DEVICE_TYPE


def start_engine_without_threads() -> None:
    """The first backward starts a thread for each device, and after that none works in a fork.

    So the first is run here, before the engine can count this device, which needs no thread.
    """
    if torch.cuda.device_count() or torch._C._has_xpu or torch._C._has_mps:
        return  # that would start their threads early
    with contextlib.suppress(RuntimeError), torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()


def patch() -> None:
    run_backward = torch.autograd.graph._engine_run_backward

    @functools.wraps(run_backward)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        outer, _taken.error = _taken.error, None
        try:
            # On the caller's thread, so that ops are recorded in one order and have a user's line.
            with torch.autograd.set_multithreading_enabled(False):
                result = run_backward(*args, **kwargs)
        except BaseException:
            if _taken.error is None:
                raise
        finally:
            error, _taken.error = _taken.error, outer
        if error is not None:
            raise error
        return result

    torch.autograd.graph._engine_run_backward = guarded
    torch.autograd._engine_run_backward = guarded  # type: ignore[attr-defined]
