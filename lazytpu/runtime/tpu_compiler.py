"""The real TPU compiler, run for chips that need not be here."""

import functools
import importlib.util
from typing import Any

from lazytpu.errors import PlatformError
from lazytpu.runtime import client, options
from lazytpu.runtime.executables import RefusedError


def installed() -> bool:
    return importlib.util.find_spec("libtpu") is not None


@functools.cache
def devices(topology: str) -> list[Any]:
    """The compile-only devices of a slice such as `v5e:2x2`."""
    if not installed():
        raise PlatformError("compiling for a TPU needs libtpu: pip install 'jax[tpu]'")
    client.keep_libtpu_offline()
    from jax.experimental import topologies

    return list(topologies.get_topology_desc(topology, "tpu").devices)


def compile_text(text: str, topology: str) -> Any:
    """An executable for one chip of the slice. It can be inspected, but not run."""
    from jax._src.interpreters import mlir
    from jaxlib import xla_client
    from jaxlib.mlir import ir

    chip = devices(topology)[0]
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        try:
            return chip.client.compile(
                module, xla_client.DeviceList((chip,)), options.compile_options("tpu")
            )
        except RuntimeError as error:
            raise RefusedError(str(error)) from None
