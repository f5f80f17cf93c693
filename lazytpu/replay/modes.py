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
from lazytpu.replay.tracing import frames
from lazytpu.tape import precision
from lazytpu.tape.tape import state

_C: Any = torch._C
_AUTOCAST_DEVICES = (DEVICE_TYPE, "cpu")
_SETTINGS = (
    *(torch.is_anomaly_enabled, torch.is_autocast_cache_enabled, torch.is_autocast_enabled),
    *(_C._get_deterministic_algorithms, _C._get_deterministic_fill_uninitialized_memory),
    *(_C._get_flash_sdp_enabled, _C._get_math_sdp_enabled, _C._get_mem_efficient_sdp_enabled),
    *(_C._get_math_sdp_allow_fp16_bf16_reduction, _C._get_mkldnn_enabled, _C._get_cudnn_enabled),
    *(torch.get_default_dtype, precision.settings),
)


class Local(NamedTuple):
    """The modes that a function may set around a call of its own."""

    grad: bool
    inference: bool
    autocast: dict[str, torch.dtype]

    @classmethod
    def now(cls) -> "Local":
        devices = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        autocast = {device: torch.get_autocast_dtype(device) for device in devices}
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    def call(self, function: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            if self.inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device in _AUTOCAST_DEVICES:
                if (dtype := self.autocast.get(device)) != Local.now().autocast.get(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            return function()


def pytorchs() -> tuple[Any, ...]:
    """All of PyTorch's modes, which a function that replays must leave as it found them."""
    (grad, inference, autocast), settings = Local.now(), [setting() for setting in _SETTINGS]
    settings += map(torch.get_autocast_dtype, _AUTOCAST_DEVICES)
    settings += [getattr(mode, "device", None) for mode in _function_modes()]
    return grad, inference, *autocast, *settings, barrier.executor.shards, *warnings.filters


def current() -> Hashable:
    """All the modes that a trace is good for. After a check, ops keep what they overwrite."""
    return pytorchs(), bool(state.tape.checks) or state.tape.reads_checked


def registrations() -> Hashable:
    """It changes with each new hook, kernel or virtual subclass. C++ keeps some out of sight."""
    return RemovableHandle.next_id, len(torch.library._impls), abc.get_cache_token()


def _function_modes() -> list[Any]:
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


def obstacle() -> str | None:
    """What keeps any function from being replayed now."""
    if not frames.ARE_READABLE:
        return "this build of Python is not one whose frames lazytpu can read"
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
