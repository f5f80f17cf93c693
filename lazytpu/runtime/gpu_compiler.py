"""Starts XLA's real GPU compiler, for GPUs that need not be here."""

import importlib
import os
from typing import Any, NamedTuple
from unittest import mock

from lazytpu.errors import PlatformError
from lazytpu.runtime import hardware
from lazytpu.runtime.topologies import Topology

_GPUS_PER_HOST = 8


class _Gpu(NamedTuple):
    """The fields of XLA's `GpuDeviceInfoProto` in which GPUs differ, with XLA's own figures."""

    cuda_compute_capability: str
    core_count: int
    fpus_per_core: int
    clock_rate_ghz: float
    device_memory_size: int
    l2_cache_size: int
    shared_memory_per_core: int
    shared_memory_per_block_optin: int


_GPUS = {
    "h100": _Gpu(
        "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
        *(132, 128, 1.98, 84_942_979_072, 50 * 2**20, 228 * 2**10, 227 * 2**10),
    ),
    "a100": _Gpu(
        "{ major: 8 }", *(108, 64, 1.41, 85_100_068_864, 40 * 2**20, 164 * 2**10, 163 * 2**10)
    ),
}
_LIMITS = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "shared_memory_per_block": 48 * 2**10,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
}


def installed() -> bool:
    return bool(hardware.cuda_plugins())


def devices(topology: Topology) -> list[Any]:
    if not installed():
        raise PlatformError(
            "compiling for a GPU needs lazytpu's `cuda` extra, which runs on Linux and needs no "
            "GPU: pip install 'jax[cuda13]'"
        )
    from jax.experimental.topologies import get_topology_desc

    count = topology.device_count
    hosts = -(-count // _GPUS_PER_HOST)
    try:
        _register_plugin()
        described = get_topology_desc(
            topology.chip.name,
            "cuda",
            target_config=_target_config(topology),
            topology=f"1x{hosts}x{min(count, _GPUS_PER_HOST)}",
        )
    except RuntimeError as error:
        raise PlatformError(f"XLA's GPU compiler could not be started: {error}") from error
    return list(described.devices)[:count]


def memory_bytes(topology: Topology) -> int:
    return _GPUS[topology.chip.name].device_memory_size


def _register_plugin() -> None:
    """JAX drops its plugin on a machine that has no driver, though the compiler needs none."""
    from jax._src import xla_bridge

    with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
        xla_bridge._discover_and_register_pjrt_plugins()
        if "cuda" not in xla_bridge._topology_factories:  # an earlier use of JAX has dropped it
            importlib.import_module(hardware.cuda_plugins()[0]).initialize()


def _target_config(topology: Topology) -> str:
    """A `GpuTargetConfigProto`, as text."""
    chip = topology.chip
    fields = _LIMITS | _GPUS[chip.name]._asdict() | {"memory_bandwidth": int(chip.bytes_per_second)}
    return f"""
        gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in fields.items())} }}
        platform_name: "CUDA"
        dnn_version_info {{ major: 9 minor: 12 }}
        runtime_version {{ major: 13 }}
        device_description_str: "{chip.kinds[0]}"
    """
