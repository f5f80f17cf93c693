"""Finds the host's TPUs and GPUs without starting a platform, which would take them."""

import contextlib
import ctypes
import functools
import os
import pkgutil
from importlib import metadata, util


def tpu_count() -> int:
    """A chip of TPU 7x has two cores, which count as two."""
    from jax._src import hardware_utils

    return hardware_utils.num_available_tpu_chips_and_device_id()[0]


def has_two_cores_per_chip() -> bool:
    from jax._src import hardware_utils

    version = hardware_utils.num_available_tpu_chips_and_device_id()[1]
    return version == hardware_utils.TpuVersion.tpu7x


def visible_tpus() -> list[str]:
    """libtpu's numbers for those that this process may use."""
    listed = os.environ.get("TPU_VISIBLE_CHIPS") or os.environ.get("TPU_VISIBLE_DEVICES") or ""
    return listed.replace(",", " ").split() or [*map(str, range(tpu_count()))]


def visible_gpus() -> list[str]:
    """Their UUIDs. An index would not do: under Slurm, each task calls its own GPU 0."""
    present = _gpu_uuids()
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [*present]
    found = []
    for entry in map(str.strip, listed.split(",")):
        if entry.isdecimal() and int(entry) < len(present):
            found.append(present[int(entry)])
        elif entry.startswith(("GPU-", "MIG-")):
            found.append(entry)
        else:  # CUDA ignores the rest of the list too
            break
    return found


@functools.cache
def _gpu_uuids() -> tuple[str, ...]:
    """From NVML, which unlike CUDA can be asked before a fork."""
    found = []
    with contextlib.suppress(OSError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        count, handle, uuid = ctypes.c_uint(), ctypes.c_void_p(), ctypes.create_string_buffer(96)
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlDeviceGetCount_v2(ctypes.pointer(count))
            for index in range(count.value):
                is_denied = nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.pointer(handle))
                if not is_denied and nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid)) == 0:
                    found.append(uuid.value.decode())
            nvml.nvmlShutdown()
    return tuple(found)


def why_absent(platform: str) -> str | None:
    """It is absent if there is no such hardware, or if the user has not made it available."""
    import jax
    from jax._src import hardware_utils, xla_bridge

    if platform == "cpu":
        return None
    if platform == "tpu" and not tpu_count():
        return "no TPU was found"
    if platform == "cuda":
        if not hardware_utils.has_visible_nvidia_gpu():
            return "no NVIDIA GPU was found"
        if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
            return "CUDA_VISIBLE_DEVICES hides the GPUs"
        if not cuda_plugins():
            return "the NVIDIA GPU lacks JAX's CUDA plugin: pip install 'lazytpu[cuda]'"
    allowed = (jax.config.values["jax_platforms"] or platform).split(",")
    if not any(platform in xla_bridge.expand_platform_alias(name) for name in allowed):
        return f"JAX_PLATFORMS leaves out {platform}"
    return None


def cuda_plugins() -> list[str]:
    """Their modules. It looks in both places where JAX does, and loads nothing."""
    names = [entry.value for entry in metadata.entry_points(group="jax_plugins")]
    if package := util.find_spec("jax_plugins"):
        found = pkgutil.iter_modules(package.submodule_search_locations, "jax_plugins.")
        names += [each.name for each in found]
    return [name for name in names if "cuda" in name]
