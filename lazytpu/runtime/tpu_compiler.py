"""The real TPU compiler, run for chips that need not be here."""

import functools
import importlib.util
import math
import os
import re
from dataclasses import dataclass
from typing import Any

from lazytpu.errors import PlatformError
from lazytpu.runtime import compiling, meshes, options, platforms
from lazytpu.runtime.code import Code
from lazytpu.runtime.executables import RefusedError


@dataclass(frozen=True)
class Generation:
    """Published peaks, for one device. They are those of JAX's `pallas.tpu.get_tpu_info`."""

    name: str
    example: str
    flops_per_second: float
    """In bfloat16."""
    bytes_per_second: float
    devices_per_chip: int = 1


GENERATIONS = {
    generation.name: generation
    for generation in (
        Generation("v4", "v4:2x2x1", 275e12, 1230e9),
        Generation("v5e", "v5e:2x2", 197e12, 820e9),
        Generation("v5p", "v5p:2x2x1", 459e12, 2460e9),
        Generation("v6e", "v6e:2x2", 920e12, 1640e9),
        Generation("tpu7x", "tpu7x:2x2x1", 2310e12 / 2, 7400e9 / 2, devices_per_chip=2),
    )
}
_OTHER_NAMES = {"7x": "tpu7x", "v7x": "tpu7x", "v5litepod": "v5e"}
_MOST_CHIPS = 16384


def installed() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def parse(topology: str) -> tuple[Generation, tuple[int, ...]]:
    """The generation and the extent in chips of a slice such as `v5e:2x2`."""
    if not isinstance(topology, str):
        raise TypeError(f"a topology is a string such as 'v5e:2x2', not {type(topology).__name__}")
    match = re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*){1,2})", topology.strip().lower())
    generation = GENERATIONS.get(_OTHER_NAMES.get(match[1], match[1])) if match else None
    if match is None or generation is None:
        raise _unknown(topology)
    extent = tuple(map(int, match[2].split("x")))
    if math.prod(extent) > _MOST_CHIPS:
        raise _unknown(topology, "No slice has that many chips. ")
    return generation, extent


def _unknown(topology: str, why: str = "") -> ValueError:
    examples = ", ".join(generation.example for generation in GENERATIONS.values())
    return ValueError(
        f"unknown TPU topology {topology!r}. {why}Name a generation and its grid of chips: "
        f"{examples}. Larger grids such as v5e:4x8 work too, and so does one chip, as v5e:1x1."
    )


@functools.cache
def devices(topology: str) -> list[Any]:
    """The compile-only devices of a slice such as `v5e:2x2`."""
    generation, extent = parse(topology)
    if not installed():
        raise PlatformError(
            "compiling for a TPU needs libtpu, which runs on x86-64 Linux and needs no TPU: "
            "pip install 'jax[tpu]'"
        )
    platforms.survive_libtpus_profiler()
    platforms.keep_libtpu_offline()
    if not platforms.has_tpu_chips():
        # libtpu's lock keeps two processes from driving one chip, and here there is none.
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    from jax.experimental import topologies

    settings: dict[str, Any] = {}
    if generation.name == "v4":
        settings["chip_config_name"] = "megacore"  # one device to a chip, as on a TPU VM
    if math.prod(extent) == 1:
        settings["chips_per_host_bounds"] = (1, 1, 1)
    name = f"{generation.name}:{'x'.join(map(str, extent))}"
    try:
        return list(topologies.get_topology_desc(name, "tpu", **settings).devices)
    except RuntimeError as error:
        if "INVALID_ARGUMENT" in str(error):
            raise _unknown(topology, f"libtpu says: {error}. ") from None
        raise PlatformError(f"libtpu could not be started: {error}") from error


def device_kind(topology: str) -> str:
    return devices(topology)[0].device_kind


def memory_bytes(topology: str) -> int:
    """The memory that a program can use on one device."""
    return devices(topology)[0].device_memory_bytes_limit


def compile_code(code: Code, topology: str, *, quick: bool = False) -> Any:
    """An executable for the slice. It can be inspected, but not run.

    It uses one chip, or as many as the program's mesh has. With `quick`, the compiler does not
    search for the best tiling, which can take minutes.
    """
    from jax._src.interpreters import mlir
    from jaxlib.mlir import ir

    chips, chosen = meshes.placement(code, devices(topology), "tpu")
    if quick:
        options.lower_effort(chosen)

    def work() -> Any:
        with mlir.make_ir_context():
            return chips[0].client.compile(ir.Module.parse(code.text), chips, chosen)

    try:
        return compiling.run((code, topology, quick), work)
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
