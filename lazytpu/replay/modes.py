"""The state that PyTorch keeps in C++, where no trace of Python sees it read."""

import abc
import contextlib
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext
from torch.utils.hooks import RemovableHandle

from lazytpu.execute import barrier
from lazytpu.record import dispatch
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.tape import precision
from lazytpu.tape.tape import state

_C: Any = torch._C
_FLAGS = (
    torch.is_anomaly_enabled,
    torch.is_autocast_cache_enabled,
    torch.is_autocast_enabled,  # for CUDA
    _C._get_deterministic_algorithms,
    _C._get_deterministic_fill_uninitialized_memory,
    _C._get_flash_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_math_sdp_allow_fp16_bf16_reduction,
    _C._get_mkldnn_enabled,
    _C._get_cudnn_enabled,
)


class Local(NamedTuple):
    """The modes that a function may set around a call of its own."""

    grad: bool
    inference: bool
    autocast: tuple[torch.dtype | None, ...]


_AUTOCAST_DEVICES = (DEVICE_TYPE, "cpu")


def local() -> Local:
    autocast = [
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        for device in _AUTOCAST_DEVICES
    ]
    return Local(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), tuple(autocast))


def call_under(modes: Local, function: Callable[[], Any]) -> Any:
    now = local()
    with contextlib.ExitStack() as stack:
        if modes.inference != now.inference:
            stack.enter_context(torch.inference_mode(modes.inference))
        stack.enter_context(torch.set_grad_enabled(modes.grad))
        for device, dtype, other in zip(
            _AUTOCAST_DEVICES, modes.autocast, now.autocast, strict=True
        ):
            if dtype != other:
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        return function()


def current() -> tuple[Any, ...]:
    devices = [getattr(mode, "device", None) for mode in _function_modes()]
    flags = [flag() for flag in _FLAGS]
    dtypes = torch.get_default_dtype(), *map(torch.get_autocast_dtype, _AUTOCAST_DEVICES)
    settings = precision.settings(), barrier.executor.shards, dtypes
    return local(), *settings, *flags, *devices, tuple(warnings.filters)


def registrations() -> Hashable:
    """It changes with each new hook, kernel or virtual subclass. C++ keeps some out of sight."""
    return RemovableHandle.next_id, len(torch.library._impls), abc.get_cache_token()


def _function_modes() -> list[Any]:
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


def obstacle() -> str | None:
    """What needs to see each op now, if anything does."""
    if dispatch.interceptor:
        return "a debug mode is on"
    if barrier.executor.why_no_values():
        return "tensors have no values here"
    if state.tape.tracing or _C._get_tracing_state() or _C._functorch.peek_interpreter_stack():
        return "it is being traced or transformed"
    if _C._len_torch_dispatch_stack() or forward_ad._current_level >= 0:
        return "a dispatch mode or forward-mode AD is on"
    if any(type(mode) is not DeviceContext for mode in _function_modes()):
        return "a torch function mode is on"
    if _C._autograd._top_saved_tensors_default_hooks(False):
        return "hooks for saved tensors are set around it"
    return None
