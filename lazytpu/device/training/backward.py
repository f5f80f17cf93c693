"""Makes PyTorch's autograd engine safe to run on a device that is written in Python.

The engine's C++ destructors call the device guard while an exception unwinds. A Python method that
is entered with an exception pending fails, and failing in a destructor aborts the process. So the
guard takes the exception out of the way, and it is raised again once the engine has returned.
For the same reason Ctrl-C must never be raised in the guard, which forward ops call too.
"""

import contextlib
import itertools
import re
import threading
from typing import Any

import torch

from lazytpu import interrupts
from lazytpu.errors import LazyTPUError
from lazytpu.execute import preemption
from lazytpu.patching import AnyFunc, When, changes, patch

_ENGINE = ("torch.autograd.graph:_engine_run_backward", "torch.autograd:_engine_run_backward")
_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1
#: If an exception is pending when such a call returns, CPython raises a `SystemError` from it.
_checked_device_type = itertools.repeat(_DEVICE_TYPE).__next__
#: The engine's assertions that a node on an accelerator has a stream.
_NO_STREAM = re.compile(r"opt_\w+_stream.* INTERNAL ASSERT FAILED")


class _Stashed(threading.local):
    error: BaseException | None = None

    def device_type(self) -> Any:
        try:
            return _checked_device_type()
        except SystemError as error:
            self.error = self.error or error.__cause__
        return _DEVICE_TYPE


_stashed = _Stashed()


class DeviceGuard(torch._C._acc.DeviceGuard):
    type_ = interrupts.shielded(_stashed.device_type)


def _has_another_accelerator() -> bool:
    return bool(torch.cuda.device_count() or torch._C._has_xpu or torch._C._has_mps)


def _start_engine(backward: AnyFunc) -> None:
    """The first backward starts a thread for each device, and after that none works in a fork.

    So the first is run here, before the engine can count this device, which needs no thread.
    It is skipped beside another accelerator, whose threads it would start early.
    """
    with contextlib.suppress(RuntimeError), torch.inference_mode(False), torch.enable_grad():
        backward(torch.ones((), device="cpu", requires_grad=True))


def _with_clear_gpu_error(run_backward: AnyFunc, /, *args: Any, **kwargs: Any) -> Any:
    """Only nodes on the process's one accelerator get a stream, and that is now this device."""
    try:
        return run_backward(*args, **kwargs)
    except RuntimeError as error:
        if not _NO_STREAM.search(str(error)):
            raise
        raise LazyTPUError(
            "PyTorch cannot run backward through CUDA, XPU or MPS tensors once lazytpu is "
            "imported, because its autograd engine serves one accelerator in a process. Move these "
            'tensors to "lazytpu" or the CPU, or train them in a process that does not import it.'
        ) from error


def _guarded(run_backward: AnyFunc, /, *args: Any, **kwargs: Any) -> Any:
    preemption.note_backward()
    threaded = torch._C._is_multithreading_enabled()
    outer, _stashed.error = _stashed.error, None
    try:
        # On the caller's thread, so that ops are recorded in one order and have a user's line.
        torch._C._set_multithreading_enabled(False)
        result = run_backward(*args, **kwargs)
    except BaseException:
        if _stashed.error is None:
            raise
    finally:
        errors, _stashed.error = [_stashed.error], outer
        torch._C._set_multithreading_enabled(threaded)
    if errors[0] is not None:
        raise errors.pop()  # a variable would make a cycle, and keep the step's tensors alive
    return result


ENGINE_START = patch(
    When.IMPORT,
    "One backward pass on the CPU, where there is no GPU",
    changes.call("torch.autograd:backward", _start_engine),
    why="The engine then starts no thread for this device. With one, backward would fail in "
    "forked processes",
    test="device/test_import.py::test_cpu_answers_are_the_same",
    only_if=lambda: not _has_another_accelerator(),
)
BESIDE_A_GPU = patch(
    When.IMPORT,
    "`torch.autograd._engine_run_backward`, where there is a GPU",
    *(changes.wrap(target, _with_clear_gpu_error) for target in _ENGINE),
    why="It turns an internal assertion into [a clear error](#beside-a-gpu)",
    test="execute/test_interrupts.py::test_a_backward_on_a_gpu_gets_a_clear_error",
    only_if=_has_another_accelerator,
)
patch(
    When.FIRST_USE,
    *(changes.wrap(target, _guarded) for target in _ENGINE),
    why="An exception in backward would abort the process. It also keeps backward on the "
    "caller's thread, for every device",
    test="execute/test_errors.py::test_an_exception_in_backward_leaves_the_process_alive",
)
