"""XLA's compile options for each platform."""

from typing import Any

# Left on, XLA drops a round trip through bfloat16, which eager PyTorch performs.
_COMMON: dict[str, Any] = {"xla_allow_excess_precision": False}
_BY_PLATFORM: dict[str, dict[str, Any]] = {
    "cpu": {
        "xla_cpu_enable_fast_min_max": False,
        # Only dots go to YNNPACK. Its convolutions take up to thrice as long as XLA's, and its
        # reductions, with the ops that they absorb, skip NaN in a maximum and drop roundings.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        # Without it each weight is copied before its update in place.
        "xla_cpu_copy_insertion_use_region_analysis": True,
    },
    "cuda": {"xla_gpu_enable_fast_min_max": False},
    "tpu": {},
}


def overrides(platform: str) -> list[tuple[str, Any]]:
    return sorted({**_COMMON, **_BY_PLATFORM[platform]}.items())


def compile_options(platform: str) -> Any:
    from jaxlib import xla_client

    options = xla_client.CompileOptions()
    options.env_option_overrides = overrides(platform)
    return options
