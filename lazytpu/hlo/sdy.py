"""What XLA's partitioner, Shardy, reads."""

from lazytpu.hlo.value import Value
from lazytpu.ir.sharding import Sharding


def constrain(x: Value, sharding: Sharding) -> Value:
    return x.builder.emit("sdy.sharding_constraint", [x], x.type, sharding=sharding)
