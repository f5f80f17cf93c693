"""`torch.cuda`, answered by this device."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any, Self

import torch

from lazytpu.device.api import memory, streams, torch_module
from lazytpu.patching import When, changes, patch
from lazytpu.record import rng
from lazytpu.runner import devices
from lazytpu.runtime import chips
from lazytpu.settings import gpu_script

#: An A100's. Scripts ask for it to learn whether there is bfloat16 and TF32.
_CAPABILITY = (8, 0)
_AS_IN_TORCH_LAZYTPU = """
    Event Stream current_stream default_stream set_stream stream init is_bf16_supported
    random.manual_seed random.manual_seed_all random.seed random.seed_all random.initial_seed
    random.get_rng_state random.get_rng_state_all random.set_rng_state random.set_rng_state_all
    memory.empty_cache memory.memory_allocated memory.max_memory_allocated memory.memory_reserved
    memory.max_memory_reserved memory.memory_stats memory.mem_get_info
    memory.reset_peak_memory_stats memory.memory_summary
"""
_NOTHING_TO_DO = """
    ipc_collect set_sync_debug_mode memory.reset_accumulated_memory_stats
    memory.set_per_process_memory_fraction memory._record_memory_history
    nvtx.mark nvtx.range_push nvtx.range_pop nvtx.range_start nvtx.range_end
    profiler.start profiler.stop
"""
#: The script is told that there is a GPU, so that it uses the device. These packages are told that
#: there is none, or they would call CUDA's own libraries.
_SEE_NO_GPU = {
    *("torch", "lazytpu"),
    *("accelerate", "transformers", "keras", "lightning", "lightning_fabric", "pytorch_lightning"),
    *("apex", "bitsandbytes", "deepspeed", "flash_attn", "kernels", "triton", "xformers"),
}
#: These modules of PyTorch ask on the script's behalf.
_PROXIES = {"torch.random", "torch._dynamo.variables.torch"}


def _expects_gpu(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__") or ""
    is_told = module in _PROXIES or module.partition(".")[0] not in _SEE_NO_GPU
    return is_told and gpu_script.device_type == "cuda"


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def if_gpu_expected(answer: Callable[[], Any], otherwise: Any) -> Callable[[], Any]:
    def ask() -> Any:
        is_expected = torch.compiler.is_dynamo_compiling() or _expects_gpu(sys._getframe(1))
        return answer() if is_expected else otherwise

    return ask


def _index_of(device: Any) -> int:
    if device is not None and not devices.is_gpu(device):
        raise ValueError(f"Expected a cuda device, but got: {device}")
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return gpu_script.cuda_index if index is None or index < 0 else index


def _set_device(device: Any) -> None:
    gpu_script.cuda_index = _index_of(device)


class _Device(contextlib.AbstractContextManager[None]):
    def __init__(self, device: Any) -> None:
        self.idx = _index_of(device)

    def __enter__(self) -> None:
        self._outer, gpu_script.cuda_index = gpu_script.cuda_index, self.idx

    def __exit__(self, *error: object) -> None:
        gpu_script.cuda_index = self._outer


class _Event(streams.Event, torch.Event):  # type: ignore[misc]
    """`torch.Event`, whose own timing needs C++ hooks. PyTorch's streams still accept it."""

    device: Any = None

    def __new__(cls, device: Any = None, **options: bool) -> Self:
        return super().__new__(cls, devices.translated(device))  # type: ignore[call-arg]

    def __init__(self, device: Any = None, **options: bool) -> None:
        streams.Event.__init__(self, **options)


def _properties(device: Any = None) -> SimpleNamespace:
    major, minor = _CAPABILITY
    true = torch_module.get_device_properties()._asdict()
    return SimpleNamespace(**true, major=major, minor=minor, multi_processor_count=1)


_OWN_ANSWERS: dict[str, Any] = {
    "is_available": if_gpu_expected(lambda: True, False),
    "is_initialized": if_gpu_expected(torch_module.is_initialized, False),
    "device_count": if_gpu_expected(chips.most_processes, 0),
    "current_device": lambda: gpu_script.cuda_index,
    "set_device": _set_device,
    "device": _Device,
    "device_of": lambda tensor: contextlib.nullcontext(),
    "synchronize": lambda device=None: torch_module.synchronize(),
    "get_device_name": lambda device=None: torch_module.get_device_name(),
    "get_device_capability": lambda device=None: _CAPABILITY,
    "get_device_properties": _properties,
    "is_tf32_supported": lambda: True,
    "is_current_stream_capturing": lambda: False,
    "default_generators": (rng.stream,) * 8,
    "memory.memory_cached": memory.memory_reserved,
    "memory.max_memory_cached": memory.max_memory_reserved,
    "memory.reset_max_memory_allocated": memory.reset_peak_memory_stats,
    "memory.reset_max_memory_cached": memory.reset_peak_memory_stats,
}


def _answers() -> Iterator[changes.Change]:
    same = {
        name: getattr(torch_module, name.rpartition(".")[2])
        for name in _AS_IN_TORCH_LAZYTPU.split()
    }
    for name, answer in (
        same | dict.fromkeys(_NOTHING_TO_DO.split(), _nothing) | _OWN_ANSWERS
    ).items():
        yield changes.replace(f"torch:cuda.{name}", answer)
        if re.match(r"(memory|random)\.[^_]", name):  # `torch.cuda` exports the public ones
            yield changes.replace(f"torch:cuda.{name.partition('.')[2]}", answer)


patch(
    When.RUN,
    "`torch.cuda`: availability, devices, seeds, memory, streams, events and profiling marks; "
    "`torch.Event`",
    *_answers(),
    changes.replace("torch:Event", _Event),
    why="This device answers. PyTorch and the frameworks are still told that there is no GPU",
    test="runner/test_scripts.py::test_cuda_means_this_device",
    dispensable=True,
)
