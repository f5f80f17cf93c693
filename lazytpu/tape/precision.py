"""PyTorch's float32 precision settings, as they stand when an op is recorded."""

import torch

from lazytpu.settings import gpu_script

_setting = torch._C._get_fp32_precision_getter  # type: ignore[attr-defined]
_NAMES = {"tf32": "high", "bf16": "medium", "ieee": "highest"}

#: What to tell a user whose float32 products take six passes.
ADVICE = (
    'torch.set_float32_matmul_precision("high") makes that three and "medium" one, with fewer '
    "bits. Products in bfloat16, as under torch.autocast, take one."
)


def current(kind: str) -> str:
    """For `"matmul"` or `"conv"`.

    Convolutions follow matmuls unless `torch.backends.mkldnn.conv` is set. cuDNN's own setting is
    ignored, but in a GPU script: it is TF32 by default, and the default must be the CPU's.
    """
    if kind == "conv" and gpu_script.is_running and gpu_script.device_type == "cuda":
        return "high" if _setting("cuda", "conv") == "tf32" else "highest"
    if kind == "conv":
        return _NAMES.get(_setting("mkldnn", "conv")) or current("matmul")
    if _setting("cuda", "matmul") == "tf32":
        return "medium" if _setting("mkldnn", "matmul") == "bf16" else "high"
    return _NAMES.get(_setting("mkldnn", "matmul"), "highest")


def settings() -> tuple[str, str, torch.dtype]:
    """All the global state that a trace of several ops may depend on."""
    return current("matmul"), current("conv"), torch.get_default_dtype()
