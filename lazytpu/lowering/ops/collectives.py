"""Exchanges among the replicas of a program, which each run in a process of their own."""

from lazytpu import hlo
from lazytpu.hlo.value import Value
from lazytpu.ir import TensorType, collectives
from lazytpu.lowering.context import Context
from lazytpu.lowering.registry import rule


@rule(collectives.COLLECTIVE)
def collective(
    b: Context, x: Value, kind: str, reduction: str, groups: collectives.Groups
) -> Value:
    if not x.numel:
        return b.full(b.result.shape, 0, x.dtype)
    if b.last_exchanged is not None:
        # Or XLA would merge FSDP's two gathers of a weight, and keep it whole in between.
        x = hlo.fence([x, b.last_exchanged])[0]
    scalars = [TensorType((), x.dtype)] * 2
    combine = f"stablehlo.{reduction}"
    regions = [b.region(scalars, lambda *pair: b.elementwise(combine, *pair))] if reduction else []
    (b.last_exchanged,) = b.add(f"stablehlo.{kind}", [x], [b.result], regions, True, groups=groups)
    return b.last_exchanged
