"""Who is told that there is a GPU.

The script must hear so, to use the device at all. PyTorch and the frameworks must not, or they
would call CUDA's own libraries. They know this device under its true name.
"""

from types import FrameType

_KNOW_BETTER = {
    *("torch", "lazytpu"),
    *("accelerate", "transformers", "keras", "lightning", "lightning_fabric", "pytorch_lightning"),
    *("apex", "bitsandbytes", "deepspeed", "flash_attn", "kernels", "triton", "xformers"),
}
#: These ask on the script's behalf.
_PROXIES = {"torch.random", "torch._dynamo.variables.torch"}


def expects_gpu(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__") or ""
    return module in _PROXIES or module.partition(".")[0] not in _KNOW_BETTER
