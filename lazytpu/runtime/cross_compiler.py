"""Compiles for TPUs or GPUs that need not be here, with their real compilers."""

import functools
from typing import Any

from lazytpu.runtime import compiling, gpu_compiler, meshes, options, topologies, tpu_compiler
from lazytpu.runtime.code import Code
from lazytpu.runtime.executables import RefusedError

_DEVICES = {"tpu": tpu_compiler.devices, "cuda": gpu_compiler.devices}


def platform(topology: str) -> str:
    return topologies.parse(topology).chip.platform


@functools.cache
def devices(topology: str) -> list[Any]:
    """The compile-only devices of a topology such as `v5e:2x2` or `h100:8`."""
    return _DEVICES[platform(topology)](topologies.parse(topology))


def device_kind(topology: str) -> str:
    return devices(topology)[0].device_kind


def memory_bytes(topology: str) -> int:
    """The memory that a program can use on one device."""
    device = devices(topology)[0]
    if platform(topology) == "cuda":
        return gpu_compiler.memory_bytes(topologies.parse(topology))
    return device.device_memory_bytes_limit


def compile_code(code: Code, topology: str, *, quick: bool = False) -> Any:
    """An executable for the topology. It can be inspected, but not run.

    It uses one chip, or as many as the program's mesh has. With `quick`, the TPU compiler does not
    search for the best tiling, which can take minutes.
    """
    from jax._src.interpreters import mlir
    from jaxlib.mlir import ir

    chips, chosen = meshes.placement(code, devices(topology), platform(topology))
    if quick:
        options.lower_effort(chosen)

    def work() -> Any:
        with mlir.make_ir_context():
            return chips[0].client.compile(ir.Module.parse(code.text), chips, chosen)

    try:
        return compiling.run((code, topology, quick), lambda: options.falling_back(work, chosen))
    except RuntimeError as error:
        raise RefusedError(str(error)) from None


def count_flops(text: str) -> float:
    """XLA's count for a program as written, which needs no compile and so no room."""
    from jaxlib import _jax, xla_client

    computation = _jax.mlir.mlir_module_to_xla_computation(text, False, False)
    costs = _jax.hlo_module_cost_analysis(
        xla_client.make_cpu_client(), computation.get_hlo_module()
    )
    return costs.get("flops", 0.0)
