"""What needs a real GPU gets an error that names it, and what to use."""

import functools
from typing import Any, NoReturn

from lazytpu.errors import LazyTPUError
from lazytpu.patching import When, changes, patch

_KERNELS = "Use PyTorch's own ops, which XLA fuses, or a Pallas kernel through lazytpu.call_jax."
_ATTENTION = "Use torch.nn.functional.scaled_dot_product_attention."
_OTHER_DEVICE = 'If it takes a device, give it "lazytpu". Otherwise take it out.'
#: What PyTorch says in a build without CUDA, and in one with it.
_NO_CUDA = ("not linked with support for cuda", "Cannot initialize CUDA", "CUDA error:")
_INSTEAD_OF_PACKAGE = {
    "apex": "Use torch.autocast, and torch.optim with fused=True.",
    "cupy": "Use PyTorch's own ops.",
    "deepspeed": "Use torch.distributed.fsdp.fully_shard.",
    "flash_attn_interface": "Use the functions of flash_attn, which run on this device.",
    "transformer_engine": "Use torch.nn under torch.autocast.",
    "triton": _KERNELS,
    "xformers": _ATTENTION,
}


def _refuse(what: str, instead: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise LazyTPUError(f"lazytpu cannot run {what}, which only a GPU can. {instead}")


def _refusing(what: str, instead: str, *targets: str) -> list[changes.Change]:
    refuse = functools.partial(_refuse, what, instead)
    return [changes.wrap(target, refuse) for target in targets]


def _build_extension(build: Any, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
    files = [sources] if isinstance(sources, str) else sources
    if kwargs.get("with_cuda") or any(str(file).endswith((".cu", ".cuh")) for file in files):
        _refuse(f"the CUDA extension {name!r}", _KERNELS)
    return build(name, sources, *args, **kwargs)


def add_advice(error: BaseException) -> None:
    """Annotates what no patch can refuse: imports, and C++ classes that are given "cuda"."""
    if any(words in str(error) for words in _NO_CUDA):
        error.add_note(f"lazytpu cannot run this call into CUDA. {_OTHER_DEVICE}")
    if not isinstance(error, ImportError):
        return
    package = (error.name or "").partition(".")[0]
    if package in _INSTEAD_OF_PACKAGE:
        error.add_note(
            f"{package} needs a GPU, so lazytpu cannot use it. {_INSTEAD_OF_PACKAGE[package]}"
        )
    elif "libcud" in str(error) or "_cuda" in str(error):
        error.add_note(f"This seems to be a CUDA extension, which lazytpu cannot run. {_KERNELS}")


patch(
    When.RUN,
    "CUDA graphs, CUDA extensions, Triton's launches, the GPU's sensors, and the start of CUDA",
    *_refusing(
        "CUDA graphs",
        "Each step is one program already, and lazytpu.jit also skips its Python.",
        "torch:cuda.CUDAGraph.__new__",
        "torch:cuda.graph.__init__",
        "torch:cuda.graph_pool_handle",
        "torch:cuda.make_graphed_callables",
    ),
    *_refusing("a Triton kernel", _KERNELS, "triton.runtime.jit:KernelInterface.__getitem__"),
    *_refusing("a CUDA extension", _KERNELS, "torch.utils.cpp_extension:CUDAExtension"),
    *_refusing(
        "a reading of the GPU's sensors or allocator",
        "Use torch.cuda.memory_stats() or lazytpu.metrics().",
        "torch:cuda._get_pynvml_handler",
        "torch:cuda.memory_snapshot",
        "torch:cuda.memory._snapshot",
    ),
    *_refusing("NCCL itself", "Use torch.distributed.", "torch.cuda.nccl:version"),
    *_refusing("this call into CUDA", _OTHER_DEVICE, "torch:cuda._lazy_init"),
    changes.wrap("torch.utils.cpp_extension:_jit_compile", _build_extension),
    why="The error then names them, and what to use",
    test="runner/test_scripts.py::test_cuda_means_this_device",
    waits_for_import=True,
    dispensable=True,
)
