"""Says at import which of PyTorch's hooks is missing, where a traceback would not."""

from lazytpu.patching import changes

_HOOKS = (
    "_C._acc.DeviceGuard",
    "_C._acc.PrivateUse1Hooks",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._swap_tensor_impl",
    "_C._get_fp32_precision_getter",
    "Tensor._make_wrapper_subclass",
    "autograd.graph._engine_run_backward",
    "storage._new_dtypes",
)


def check() -> None:
    for hook in _HOOKS:
        changes.find(f"torch:{hook}")
