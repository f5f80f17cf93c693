"""Exchanges among the replicas of a program, which each run in a process of their own."""

from lazytpu import hlo
from lazytpu.hlo import halves
from lazytpu.hlo.value import Value
from lazytpu.ir import TensorType, collectives
from lazytpu.ir.types import Shape
from lazytpu.lowering.context import Context
from lazytpu.lowering.registry import rule


@rule(collectives.COLLECTIVE)
def collective(
    b: Context, x: Value, kind: str, reduction: str, groups: collectives.Groups
) -> Value:
    if not x.numel:
        return b.full(b.result.shape, 0, x.dtype)
    if not halves.is_needed(x, reduction):
        return _exchange(b, x, kind, reduction, groups, b.result.shape)

    def reduced(half: Value) -> Value:
        return _exchange(b, half, collectives.ALL_REDUCE, reduction, groups, x.shape)

    whole = halves.extreme(reduction, [x], reduced, lambda best: [best])
    if kind == collectives.ALL_REDUCE:
        return whole
    # Every rank now holds the same values, so this only gives each its own part.
    parts = _exchange(b, whole, collectives.ALL_TO_ALL, "", groups, x.shape)
    return hlo.narrow(parts, 0, 0, b.result.numel)


def _exchange(
    b: Context, x: Value, kind: str, reduction: str, groups: collectives.Groups, shape: Shape
) -> Value:
    if b.last_exchanged is not None:
        # Or XLA would merge FSDP's two gathers of a weight, and keep it whole in between.
        x = hlo.fence([x, b.last_exchanged])[0]
    scalars = [TensorType((), x.dtype)] * 2
    combine = f"stablehlo.{reduction}"
    regions = [b.region(scalars, lambda *pair: b.elementwise(combine, *pair))] if reduction else []
    result = TensorType(shape, x.dtype)
    (b.last_exchanged,) = b.add(f"stablehlo.{kind}", [x], [result], regions, True, groups=groups)
    return b.last_exchanged
