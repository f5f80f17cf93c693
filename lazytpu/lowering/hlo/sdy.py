"""The annotations that XLA's partitioner, Shardy, reads."""

from lazytpu.ir.sharding import Axes, Sharding, device_count
from lazytpu.lowering.builder import mlir_type
from lazytpu.lowering.value import Value


def module_opening(mesh: Axes) -> str:
    """The runtime reads the mesh back from this. Axis names are identifiers, so they are safe."""
    counts = f"mhlo.num_partitions = {device_count(mesh)} : i32, mhlo.num_replicas = 1 : i32"
    axes = ", ".join(f'"{name}"={size}' for name, size in mesh)
    return f"module @lazytpu attributes {{{counts}}} {{\nsdy.mesh @mesh = <[{axes}]>"


def attribute(sharding: Sharding | None, rank: int) -> str:
    """For an argument or a result. `None` is replicated."""
    return f"sdy.sharding = #sdy.sharding{_text(sharding, rank)}"


def constrain(x: Value, sharding: Sharding) -> Value:
    text = f"sdy.sharding_constraint {x.name} {_text(sharding, x.rank)} : {mlir_type(x.type)}"
    return x.builder.define(text, [x.type])[0]


def _text(sharding: Sharding | None, rank: int) -> str:
    dims = ["{}"] * rank
    if sharding is not None:
        priority = "p1" if sharding.yields else ""
        for dim, axes in enumerate(sharding.spec):
            if axes:
                dims[dim] = "{" + ", ".join(f'"{axis}"' for axis in axes) + "}" + priority
    return f"<@mesh, [{', '.join(dims)}]>"
