"""Control flow, hints to the compiler, and sorting."""

from collections.abc import Callable, Sequence

import torch

from lazytpu.hlo.value import Operand, Value
from lazytpu.ir import TensorType
from lazytpu.ir.instructions import FENCE
from lazytpu.ir.sharding import Sharding


def while_loop(
    condition: Callable[..., Value], body: Callable[..., Sequence[Value]], state: Sequence[Value]
) -> list[Value]:
    """Both functions take the state's values, and may use values from outside."""
    b, types = state[0].builder, [value.type for value in state]
    regions = [b.region(types, part, captures=True) for part in (condition, body)]
    return b.add("stablehlo.while", state, types, regions)


def for_loop(
    stop: Operand, body: Callable[..., Sequence[Value]], state: Sequence[Value], start: Operand = 0
) -> list[Value]:
    """Runs `state = body(i, *state)` for the int32 values `i` from `start` to `stop - 1`."""
    first = state[0].builder.value(start, torch.int32)
    return while_loop(
        lambda i, *_: i < stop, lambda i, *values: [i + 1, *body(i, *values)], [first, *state]
    )[1:]


def case(index: Value, branches: Sequence[Callable[[], Sequence[Value]]]) -> list[Value]:
    """Runs only the branch at an int32 index. They may use values from outside."""
    b = index.builder
    regions = [b.region([], branch, captures=True) for branch in branches]
    return b.add("stablehlo.case", [index], [b.types[x] for x in regions[0].results], regions)


def fence(xs: Sequence[Value]) -> list[Value]:
    """The same values, once all of them are ready. XLA does not see through it."""
    return xs[0].builder.add(FENCE, xs, [x.type for x in xs])


def sort(xs: Sequence[Value], dim: int, before: Callable[..., Value]) -> list[Value]:
    """A stable sort of the values together. `before` gets a pair of scalars from each in turn."""
    b = xs[0].builder
    comparator = b.region([TensorType((), x.dtype) for x in xs for _ in range(2)], before)
    return b.add("stablehlo.sort", xs, [x.type for x in xs], [comparator], dim=dim)


def top_k(x: Value, k: int) -> tuple[Value, Value]:
    """The largest along the last dimension, and their int32 positions. NaN ranks by its sign."""
    shape = (*x.shape[:-1], k)
    types = [TensorType(shape, x.dtype), TensorType(shape, torch.int32)]
    values, positions = x.builder.add("chlo.top_k", [x], types, k=k)
    return values, positions


def constrain(x: Value, sharding: Sharding) -> Value:
    """The same value, which XLA's partitioner, Shardy, must shard in this way."""
    return x.builder.emit("sdy.sharding_constraint", [x], x.type, sharding=sharding)
