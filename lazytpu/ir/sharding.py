"""How a value is spread over a mesh of devices."""

import math
from typing import NamedTuple

from lazytpu.ir.types import Shape

Axes = tuple[tuple[str, int], ...]
"""A mesh: the name and size of each axis, outermost first."""
Spec = tuple[tuple[str, ...], ...]
"""For each dimension of a tensor, the axes that split it."""


class Sharding(NamedTuple):
    """An empty `spec` is that of an unmarked tensor: replicated, and free to change mesh."""

    mesh: Axes
    spec: Spec = ()
    yields: bool = False
    """Whether other shardings decide how an op is split. So a weight comes to the batch."""

    @property
    def is_split(self) -> bool:
        return any(self.spec)

    @property
    def ways(self) -> int:
        """The number of different parts."""
        sizes = dict(self.mesh)
        return math.prod(sizes[axis] for axes in self.spec for axis in axes)

    def part_shape(self, shape: Shape) -> Shape:
        """The shape that one device holds."""
        sizes = dict(self.mesh)
        spec = self.spec or ((),) * len(shape)
        return tuple(
            size // math.prod(sizes[axis] for axis in axes)
            for size, axes in zip(shape, spec, strict=True)
        )

    def __repr__(self) -> str:
        if not self.is_split:
            return "replicated"
        sizes = dict(self.mesh)
        dims = ("*".join(f"{axis}:{sizes[axis]}" for axis in axes) or "-" for axes in self.spec)
        return f"[{', '.join(dims)}]"


class Placement(NamedTuple):
    """The shardings that are known when a step is launched."""

    inputs: tuple[tuple[int, Sharding], ...]
    """The input values that are on a mesh."""
    outputs: tuple[Sharding | None, ...]
    """For each output, the sharding that its tensor is marked with."""


def device_count(mesh: Axes) -> int:
    return math.prod(size for _, size in mesh)


def describe_mesh(mesh: Axes) -> str:
    return f"Mesh({dict(mesh)})"


def split_alike(a: Sharding | None, b: Sharding | None) -> bool:
    """Whether, on one mesh, each device holds the same part under both."""
    first, second = (x.spec if x and x.is_split else () for x in (a, b))
    return first == second
