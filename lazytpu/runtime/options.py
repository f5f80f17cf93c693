"""XLA's compile options for each platform."""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lazytpu.runtime.code import Code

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
    "cuda": {
        "xla_gpu_enable_fast_min_max": False,
        # It would wait 24 hours for the share of a process that found the program on disk.
        "xla_gpu_shard_autotuning": False,
    },
    "tpu": {},
}
_TRITON_PRODUCTS = "xla_gpu_enable_triton_gemm"
_UNTILED_PRODUCT = re.compile(r"output tile sizes|gemm_fusion")


def overrides(platform: str, code: Code) -> list[tuple[str, Any]]:
    chosen = _COMMON | _BY_PLATFORM[platform]
    if platform == "cpu" and code.has_bfloat16_dot:
        # XLA leaves such a dot in bfloat16 for YNNPACK, and may then fold a transpose into it.
        # YNNPACK declines that form, and XLA's own kernel fails on bfloat16 when it is run.
        chosen["xla_cpu_experimental_ynn_fusion_type"] = ""
    if platform == "cpu" and code.has_fence:
        # This pass would take the fences away before the order of the work is chosen.
        chosen["xla_disable_hlo_passes"] = "cse_barrier_expander"
    users = _users_flags()
    return sorted((name, value) for name, value in chosen.items() if name not in users)


def _users_flags() -> set[str]:
    """The names of the options that the user has set. Ours would win, so they are left out."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if flags and not flags.startswith("-"):  # XLA takes that for the name of a file of flags
        with contextlib.suppress(OSError):
            flags = Path(flags).read_text()
    return set(re.findall(r"--(\w+)", f"{flags} {os.environ.get('LIBTPU_INIT_ARGS', '')}"))


def compile_options(platform: str, code: Code, device_ids: Sequence[int] = (0,)) -> Any:
    """What JAX would compile with, and our overrides."""
    from jax._src import compiler

    replicas = [[id_] for id_ in device_ids] if code.ranks else [list(device_ids)]
    compiler.logger.addFilter(_is_warning)  # at INFO it says that it has no AutoFDO profile
    try:
        return compiler.get_compile_options(
            num_replicas=len(replicas),
            num_partitions=len(replicas[0]),
            device_assignment=replicas,
            env_options_overrides=dict(overrides(platform, code)),
            detailed_logging=False,
        )
    finally:
        compiler.logger.removeFilter(_is_warning)


def _is_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


def falling_back(compile_: Callable[[], Any], options: Any) -> Any:
    """Calls `compile_`, and again with products left to cuBLAS in `options`, if that may help.

    XLA fuses transposes into Triton products that it then cannot tile, as in some `einsum`s.
    """
    try:
        return compile_()
    except RuntimeError as error:
        if not _UNTILED_PRODUCT.search(str(error)) or _TRITON_PRODUCTS in _users_flags():
            raise
    options.env_option_overrides = [*options.env_option_overrides, (_TRITON_PRODUCTS, False)]
    return compile_()


def lower_effort(options: Any) -> None:
    build = options.executable_build_options
    if hasattr(build, "exec_time_optimization_effort"):
        build.exec_time_optimization_effort = -1.0
    else:  # newer releases of jaxlib have levels in its place
        from jax._src import compiler

        build.optimization_level = compiler.CompilerEffortLevel.O1.value
