"""Starts the real TPU compiler, for chips that need not be here."""

import importlib.util
import math
import os
from typing import Any

from lazytpu.errors import PlatformError
from lazytpu.runtime import platforms, topologies
from lazytpu.runtime.topologies import Topology


def installed() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def devices(topology: Topology) -> list[Any]:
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
    from jax.experimental.topologies import get_topology_desc

    chip, extent = topology
    settings: dict[str, Any] = {}
    if chip.name == "v4":
        settings["chip_config_name"] = "megacore"  # one device to a chip, as on a TPU VM
    if math.prod(extent) == 1:
        settings["chips_per_host_bounds"] = (1, 1, 1)
    name = f"{chip.name}:{'x'.join(map(str, extent))}"
    try:
        return list(get_topology_desc(name, "tpu", **settings).devices)
    except RuntimeError as error:
        if "INVALID_ARGUMENT" in str(error):
            raise topologies.unknown(name, f"libtpu says: {error}. ") from None
        raise PlatformError(f"libtpu could not be started: {error}") from error
