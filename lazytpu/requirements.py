"""Says at import which of PyTorch's hooks is missing, where a traceback would not."""

import functools

import torch

_HOOKS = (
    "_C._acc.DeviceGuard",
    "_C._acc.PrivateUse1Hooks",
    "_C._accelerator_getAccelerator",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._swap_tensor_impl",
    "_C._get_fp32_precision_getter",
    "_utils.set_tensor_metadata",
    "Tensor._make_wrapper_subclass",
    "autograd.graph._engine_run_backward",
    "optim.Optimizer._process_value_according_to_param_policy",
    "storage._new_dtypes",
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
