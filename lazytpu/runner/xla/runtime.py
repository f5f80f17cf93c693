"""The device, its random state, and this process's place in the job.

A script asks most of this before `launch`, so it starts no platform, which would take the chips.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import torch

from lazytpu import settings
from lazytpu.device.api import torch_module
from lazytpu.execute import barrier
from lazytpu.record import rng
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.runtime import chips, client
from lazytpu.settings import gpu_script

#: PyTorch's name for each of XLA's precisions.
_PRECISIONS = {"default": "medium", "high": "high", "highest": "highest"}


def device(index: int | None = None, devkind: str | None = None) -> torch.device:
    if gpu_script.device_type != "xla":
        gpu_script.device_type, gpu_script.cuda_index = "xla", 0
    if index is not None:
        if not 0 <= index < device_count():
            raise IndexError(f"device index {index} is out of range in {devices()}")
        gpu_script.cuda_index = index
    return torch.device("xla", gpu_script.cuda_index)


def device_count() -> int:
    """A process that is alone has all of its host's chips."""
    return 1 if world_size() > 1 else chips.most_processes()


def get_xla_supported_devices(max_devices: int | None = None) -> list[str]:
    return [f"xla:{index}" for index in range(device_count())][: max_devices or None]


def devices() -> list[torch.device]:
    return [*map(torch.device, get_xla_supported_devices())]


def xla_real_devices(devices: Sequence[Any] | None = None) -> list[str]:
    indices = [torch.device(each).index or 0 for each in devices or get_xla_supported_devices()]
    return [f"{device_type()}:{global_ordinal() * device_count() + index}" for index in indices]


def real_devices() -> list[str]:
    return xla_real_devices()


def device_type() -> str:
    return chips.platform().upper()


def set_device_type(pjrt_device: str) -> None:
    if client.started() and pjrt_device != device_type():
        raise RuntimeError(f"the device type is {device_type()}, and the device is already in use")
    os.environ["LAZYTPU_PLATFORM"] = pjrt_device.lower()


def xla_device_hw(device: Any) -> str:
    return device_type()


def xla_device_kind(device: Any = None) -> str:
    return torch_module.get_device_name()


def is_bf16_supported() -> bool:
    return torch_module.is_bf16_supported()


def is_xla_tensor(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, LazyTPUTensor)


def get_memory_info(device: Any = None) -> dict[str, int]:
    return {
        "bytes_used": torch_module.memory_allocated(),
        "bytes_limit": torch_module.mem_get_info()[1],
        "peak_bytes_used": torch_module.max_memory_allocated(),
    }


def is_spmd() -> bool:
    return gpu_script.is_spmd or settings.flag("XLA_USE_SPMD")


def process_count() -> int:
    return settings.count("WORLD_SIZE", 1)


def world_size() -> int:
    """The replicas of the step. Under SPMD, all hosts run one."""
    return 1 if is_spmd() else process_count()


def global_ordinal(defval: int = 0) -> int:
    return settings.count("RANK", 0)


def local_ordinal(defval: int = 0) -> int:
    return settings.count("LOCAL_RANK", 0)


def local_process_count() -> int:
    return chips.processes_on_host()


def host_index() -> int:
    return global_ordinal() // local_process_count()


def addressable_device_count() -> int:
    return 1 if is_spmd() else device_count()


def local_device_count() -> int:
    return local_process_count() * addressable_device_count()


def global_runtime_device_count() -> int:
    if world_size() > 1:
        return world_size()
    has_devices = client.started() or barrier.executor.why_no_values()
    return barrier.executor.device_count if has_devices else device_count()


def addressable_runtime_device_count() -> int:
    return global_runtime_device_count() // process_count()


def is_master_ordinal(local: bool = True) -> bool:
    return (local_ordinal() if local else global_ordinal()) == 0


def master_print(
    *args: Any, fd: IO[str] | None = None, local: bool = False, flush: bool = False
) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd, flush=flush)


def get_rng_state(device: Any = None) -> int:
    """The seed, with the count of draws above its 64 bits."""
    return int.from_bytes(bytes(rng.stream.get_state().tolist()), "little")


def manual_seed(seed: int, device: Any = None) -> None:
    """It seeds the device alone, and takes what `get_rng_state` gave too."""
    packed = (int(seed) % 2**64 if seed < 0 else int(seed)).to_bytes(16, "little")
    rng.stream.set_state(torch.tensor([*packed], dtype=torch.uint8, device="cpu"))


@contextlib.contextmanager
def fork_rng(device: Any = None, enabled: bool = True) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if enabled:
            stack.callback(rng.stream.set_state, rng.stream.get_state())
        yield


def set_mat_mul_precision(precision: str) -> None:
    if precision not in _PRECISIONS:
        raise ValueError(f"the precision is one of {', '.join(_PRECISIONS)}, not {precision!r}")
    torch.set_float32_matmul_precision(_PRECISIONS[precision])


def get_mat_mul_precision() -> str:
    return {ours: theirs for theirs, ours in _PRECISIONS.items()}[
        torch.get_float32_matmul_precision()
    ]


def initialize_cache(path: str, readonly: bool = False) -> None:
    """A folder that must not be written to is not used: the cache stays where it was."""
    if not readonly:
        os.environ["LAZYTPU_CACHE_DIR"] = os.fspath(path)


def getenv_as(name: str, type: Callable[[Any], Any], defval: Any = None) -> Any:
    if (text := os.environ.get(name)) is None:
        return defval
    return type(int(text) if type is bool else text)
