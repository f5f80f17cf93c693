"""The state that PyTorch keeps in C++, where no trace of Python sees it read."""

import abc
import contextlib
import warnings
from collections.abc import Callable, Hashable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack as _function_modes
from torch.utils._device import DeviceContext

from lazytpu.execute import barrier
from lazytpu.record import collective, dispatch, reducers
from lazytpu.record.objects.gradients import unseen_hooks
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.replay import frames
from lazytpu.tape import precision
from lazytpu.tape.tape import state

_C: Any = torch._C
_DEVICES = (DEVICE_TYPE, "cpu")
#: All that `torch.backends.cudnn.flags` sets, which transformers uses around its CTC loss.
_OF_CUDNN = (
    *("_get_cudnn_enabled", "_get_cudnn_benchmark", "_get_cudnn_deterministic"),
    *("_get_cudnn_depthwise_kernel", "_cuda_get_cudnn_benchmark_limit"),  # not in every build
)
_PRECISIONS = [("generic", "all"), *product(("cuda", "mkldnn"), ("all", "conv", "matmul", "rnn"))]
_SETTINGS = (
    *(getattr(_C, name) for name in _OF_CUDNN if hasattr(_C, name)),
    *(partial(_C._get_fp32_precision_getter, *each) for each in _PRECISIONS),
    *(torch.is_anomaly_enabled, torch.is_autocast_cache_enabled, torch.is_autocast_enabled),
    *(_C._get_deterministic_algorithms, _C._get_deterministic_fill_uninitialized_memory),
    *(_C._get_flash_sdp_enabled, _C._get_math_sdp_enabled, _C._get_mem_efficient_sdp_enabled),
    *(_C._get_math_sdp_allow_fp16_bf16_reduction, _C._get_mkldnn_enabled),
    *(torch.get_default_dtype, precision.settings, _C._get_dtensor_allow_implicit_replication),
    *(reducers.states, collective.transfers.__len__),
)


def local() -> tuple[Any, ...]:
    """The modes that a function may set around a call of its own: grad, inference and autocast."""
    autocast = [torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in _DEVICES]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *autocast


def call_under(modes: tuple[Any, ...], function: Callable[[], Any]) -> Any:
    (grad, inference, *autocast), now = modes, local()
    with contextlib.ExitStack() as stack:
        if inference != now[1]:
            stack.enter_context(torch.inference_mode(inference))
        stack.enter_context(torch.set_grad_enabled(grad))
        for device, dtype, other in zip(_DEVICES, autocast, now[2:], strict=True):
            if dtype != other:
                stack.enter_context(torch.autocast(device, dtype or None, enabled=bool(dtype)))
        return function()


def current() -> tuple[Any, ...]:
    """All the modes. A function that replays must leave them as it found them."""
    settings = [*(setting() for setting in _SETTINGS), *map(torch.get_autocast_dtype, _DEVICES)]
    settings += [getattr(mode, "device", None) for mode in _function_modes()]
    return *local(), *settings, barrier.executor.shards, *warnings.filters


def registrations() -> Hashable:
    """It changes with each new hook, kernel or virtual subclass. C++ keeps some out of sight."""
    return unseen_hooks(), len(torch.library._impls), abc.get_cache_token()


def obstacle() -> str | None:
    """What keeps any function from being replayed now."""
    is_traced = _C._get_tracing_state() or _C._functorch.peek_interpreter_stack()
    obstacles = {
        "this build of Python is not one whose frames lazytpu can read": not frames.ARE_READABLE,
        "a send or a receive has not been waited for": collective.transfers,
        "a debug mode is on": dispatch.interceptor,
        "tensors have no values here": barrier.executor.why_no_values(),
        "it is being traced or transformed": state.tape.tracing or is_traced,
        "a dispatch mode is on": _C._len_torch_dispatch_stack(),
        "forward-mode AD is on": torch.autograd.forward_ad._current_level >= 0,
        "a torch function mode is on": {*map(type, _function_modes())} - {DeviceContext},
        "hooks for saved tensors are on": _C._autograd._top_saved_tensors_default_hooks(False),
    }
    return next(filter(obstacles.__getitem__, obstacles), None)
