"""Lays a mesh over devices, and moves the parts of an array to and from them."""

import collections
import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazytpu import counters
from lazytpu.runtime import buffers, client, options
from lazytpu.runtime.buffers import Buffer
from lazytpu.runtime.code import Code

Axes = tuple[tuple[str, int], ...]
Spec = tuple[tuple[str, ...], ...]
Corner = tuple[int, ...]
"""The index, in the whole array, of a part's first element."""

_MOST_SEPARATE_TPU_ARGUMENTS = 2000


def placement(code: Code, devices: Sequence[Any], platform: str) -> tuple[Any, Any]:
    """The device list and compile options for a program, given the devices that it may use.

    A program of several ranks has a replica on each.
    """
    from jaxlib import xla_client

    axes = code.mesh
    chosen = devices if code.ranks else _arranged(axes, devices)
    settings = options.compile_options(platform, code, [device.id for device in chosen])
    if platform == "tpu":
        settings.parameter_is_tupled_arguments = code.arguments > _MOST_SEPARATE_TPU_ARGUMENTS
    if axes:
        build = settings.executable_build_options
        build.use_shardy_partitioner = True  # whatever JAX is set to use
        build.allow_spmd_sharding_propagation_to_output = [True]
    return xla_client.DeviceList(tuple(chosen)), settings


def _arranged(axes: Axes, devices: Sequence[Any]) -> list[Any]:
    """The mesh's devices in row-major order. On a TPU, its axes follow the chips' own links."""
    shape = [size for _, size in axes]
    count = math.prod(shape)
    if count > len(devices):
        raise ValueError(f"the program is for {count} devices, and there are {len(devices)}")
    if 1 < count == len(devices) and devices[0].platform == "tpu":
        with contextlib.suppress(AssertionError, NotImplementedError):  # no whole block of chips
            return list(_along_links(shape, devices).flat)
    return list(devices[:count])


def _along_links(shape: Sequence[int], chips: Sequence[Any]) -> np.ndarray:
    """Slices are joined by a slower network, which only the first axes cross."""
    from jax.experimental import mesh_utils

    slices = len({getattr(chip, "slice_index", 0) for chip in chips})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, chips, allow_split_physical_axes=True)
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // ways for size, ways in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, chips, allow_split_physical_axes=True
    )


def devices_for(axes: Axes) -> list[Any]:
    """This host's devices if they are enough, and otherwise those of all hosts."""
    backend = client.get().backend
    own = backend.local_devices()
    return own if math.prod(size for _, size in axes) <= len(own) else backend.devices()


def corners(axes: Axes, spec: Spec, shape: Sequence[int], positions: Sequence[int]) -> list[Corner]:
    """Where the parts start that the devices at these row-major positions hold."""
    sizes, found = dict(axes), []
    for position in positions:
        place = dict(zip(sizes, np.unravel_index(position, list(sizes.values())), strict=True))
        corner = [0] * len(shape)
        for dim, splitters in enumerate(spec):
            length = shape[dim]
            for axis in splitters:
                length //= sizes[axis]
                corner[dim] += int(place[axis]) * length
        found.append(tuple(corner))
    return found


def output_specs(executable: Any, axes: Axes) -> list[Spec]:
    """How the compiler split each output. Unsplit dimensions at the end are left out."""
    from jax._src.sharding_impls import parse_flatten_op_sharding
    from jax.sharding import AbstractMesh

    def names(entry: Any) -> tuple[str, ...]:
        return (entry,) if isinstance(entry, str) else tuple(entry or ())

    mesh = AbstractMesh(tuple(size for _, size in axes), tuple(name for name, _ in axes))
    return [
        tuple(map(names, spec))
        for sharding in executable.get_output_shardings() or ()
        for spec in parse_flatten_op_sharding(sharding, mesh)
    ]


def parts_of(array: Buffer) -> list[Buffer]:
    """What each of this host's devices holds, in the order of their ids. Nothing is copied."""
    return sorted(array._arrays, key=lambda part: part.device.id)


class Grid:
    """A mesh on real devices. Lists of parts are in the order of `own`, which is by device id."""

    def __init__(self, axes: Axes) -> None:
        import jax

        self.axes = axes
        devices = _arranged(axes, devices_for(axes))
        here = set(client.get().backend.local_devices())
        in_mesh_order = [device for device in devices if device in here]
        self.own = sorted(in_mesh_order, key=lambda device: device.id)
        self._positions = [devices.index(device) for device in self.own]
        self._hosts = [device.process_index for device in devices]
        self._to_mesh_order = [self.own.index(device) for device in in_mesh_order]
        array = np.array(devices).reshape([size for _, size in axes])
        self._mesh = jax.sharding.Mesh(array, [name for name, _ in axes])
        self._places: dict[Spec, Any] = {}

    def corners(self, spec: Spec, shape: Sequence[int]) -> list[Corner]:
        return corners(self.axes, spec, shape, self._positions)

    def parts_by_host(self, names: tuple[str, ...]) -> set[tuple[int, ...]]:
        """Of a dimension that is split over these axes, each set of parts that some host holds."""
        ways = math.prod(size for name, size in self.axes if name in names)
        starts = corners(self.axes, (names,), (ways,), range(len(self._hosts)))
        held = collections.defaultdict(set)
        for host, (part,) in zip(self._hosts, starts, strict=True):
            held[host].add(part)
        return {tuple(sorted(parts)) for parts in held.values()}

    def place(self, spec: Spec) -> Any:
        """JAX's sharding."""
        if spec not in self._places:
            from jax.sharding import NamedSharding, PartitionSpec

            split = PartitionSpec(*(axes or None for axes in spec))
            self._places[spec] = NamedSharding(self._mesh, split)
        return self._places[spec]

    def put(self, parts: Sequence[np.ndarray], spec: Spec, shape: tuple[int, ...]) -> Buffer:
        pairs = zip(parts, self.own, strict=True)
        uploaded = [buffers.put(np.asarray(part, order="C"), device) for part, device in pairs]
        return self._join(uploaded, spec, shape)

    def upload(self, parts: Sequence[np.ndarray], spec: Spec, shape: tuple[int, ...]) -> Buffer:
        with counters.timed("upload"):
            counters.count_upload(sum(part.nbytes for part in parts))
            return buffers.charged(self.put(parts, spec, shape), parts[0].nbytes)

    def adopt(self, array: Buffer) -> Buffer:
        """An array on this grid, or replicas that another grid left on the same devices."""
        if array.sharding.mesh is self._mesh:
            return array
        adopted = self._join(parts_of(array), (), array.shape)
        adopted.allocation = getattr(array, "allocation", None)
        return adopted

    def _join(self, parts: Sequence[Buffer], spec: Spec, shape: tuple[int, ...]) -> Buffer:
        import jax
        from jaxlib import xla_client

        kind, ordered = jax.core.ShapedArray(shape, parts[0].dtype), self._to_mesh_order
        return xla_client.ArrayImpl(
            kind, self.place(spec), [parts[i] for i in ordered], committed=True, _skip_checks=True
        )


grid = functools.cache(Grid)
