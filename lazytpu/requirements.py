"""Says at import which of PyTorch's hooks is missing, where a traceback would not."""

import functools

import torch

_HOOKS = (
    "_C._acc.DeviceGuard",
    "_C._acc.PrivateUse1Hooks",
    "_C._swap_tensor_impl",
    "_C._get_fp32_precision_getter",
    "Tensor._make_wrapper_subclass",
    "autograd.graph._engine_run_backward",
    "utils.backend_registration._setup_privateuseone_for_python_backend",
)


def check() -> None:
    for hook in _HOOKS:
        try:
            functools.reduce(getattr, hook.split("."), torch)
        except AttributeError:
            raise ImportError(
                f"lazytpu needs torch.{hook}, which torch {torch.__version__} does not have. "
                "It supports torch 2.11 and later; its README lists the versions tested."
            ) from None
