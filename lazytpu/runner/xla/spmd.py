"""`mark_sharding` and its meshes.

PyTorch/XLA lets one step have meshes of several shapes, and lazytpu gives a step one. So all of a
script's meshes lie on one grid whose axes are primes, and each of their axes is some of those.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lazytpu import parallel
from lazytpu.execute import barrier
from lazytpu.ir.sharding import Axes, Sharding
from lazytpu.parallel import marking
from lazytpu.record import transfers
from lazytpu.record.tensor import DEVICE, LazyTPUTensor
from lazytpu.runner.xla import launching, runtime

PartitionSpec = Sequence[Any]

#: The grid for each number of devices. Its axes are named after those of the first mesh.
_grids: dict[int, Axes] = {}
_global_mesh: "Mesh | None" = None


def _primes(number: int) -> list[int]:
    factor = next((each for each in range(2, number + 1) if number % each == 0), None)
    return [factor, *_primes(number // factor)] if factor else []


def _grid_like(shape: Sequence[int], names: Sequence[Any]) -> Axes:
    axes = {}
    for index, (size, name) in enumerate(zip(shape, names, strict=True)):
        primes, is_plain = _primes(size), str(name).isascii() and str(name).isalpha()
        for place, prime in enumerate(primes):
            suffix = f"_{place}" if len(primes) > 1 else ""
            axes[(name if is_plain else f"axis{index}") + suffix] = prime
    return tuple(axes.items()) or (("data", 1),)


class Mesh:
    """The order of `device_ids` is not used: lazytpu lays the axes along the chips' links."""

    def __init__(
        self, device_ids: Any, mesh_shape: Sequence[int], axis_names: Sequence[str] | None = None
    ) -> None:
        if runtime.is_spmd():  # it may be so by the variable alone
            launching.use_spmd()
        self.device_ids, self.mesh_shape = np.asarray(device_ids), tuple(map(int, mesh_shape))
        self.axis_names = None if axis_names is None else tuple(axis_names)
        count, names = barrier.executor.device_count, [*self.shape()]
        if sorted(self.device_ids.flat) != [*range(count)] or self.size() != count:
            raise ValueError(f"a mesh must have each of the {count} devices once, unlike {self}")
        if len(names) != len(self.mesh_shape) or len(axis_names or names) != len(names):
            raise ValueError(f"a mesh needs another name for each axis, unlike {self}")
        self._grid = _grids.setdefault(count, _grid_like(self.mesh_shape, names))
        free = dict(self._grid)
        self._runs = [[_take(free, prime) for prime in _primes(n)] for n in self.mesh_shape]

    def size(self) -> int:
        return math.prod(self.mesh_shape)

    def shape(self) -> collections.OrderedDict[Any, int]:
        names = self.axis_names or range(len(self.mesh_shape))
        return collections.OrderedDict(zip(names, self.mesh_shape, strict=False))

    def get_logical_mesh(self) -> np.ndarray:
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int | None:
        names = self.axis_names or ()
        return names.index(name) if name in names else None

    def __repr__(self) -> str:
        return f"Mesh({self.device_ids.tolist()}, {self.mesh_shape}, {self.axis_names})"

    def _grid_axes(self, entry: Any) -> list[str]:
        """For an entry of a spec: an axis's name or index, a tuple of them, or `None`."""
        if entry is None or isinstance(entry, tuple | list):
            return [name for each in entry or () for name in self._grid_axes(each)]
        index = self.get_axis_name_idx(entry) if isinstance(entry, str) else entry
        if index is None or index not in range(len(self._runs)):
            raise ValueError(f"{self} has no axis {entry!r}")
        return [*self._runs[index]]

    def _spec(self, shape: Sequence[int], partition_spec: PartitionSpec) -> list[list[str]]:
        """On the grid. A dimension that does not divide evenly is split as far as it does."""
        if len(partition_spec) != len(shape):
            raise ValueError(f"the spec {partition_spec} does not fit the shape {list(shape)}")
        sizes, spec = dict(self._grid), [*map(self._grid_axes, partition_spec)]
        if len({name for names in spec for name in names}) < sum(map(len, spec)):
            raise ValueError(f"the spec {partition_spec} uses a mesh axis more than once")
        for names, length in zip(spec, shape, strict=True):
            while length % math.prod(sizes[name] for name in names):
                names.pop()
        return spec

    def _as_ours(self) -> parallel.Mesh:
        return parallel.Mesh(dict(self._grid))


def _take(free: dict[str, int], size: int) -> str:
    name = next(name for name in free if free[name] == size)
    del free[name]
    return name


class HybridMesh(Mesh):
    def __init__(
        self,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
    ) -> None:
        self.ici_mesh_shape = ici_mesh_shape
        self.dcn_mesh_shape = dcn_mesh_shape or (1,) * len(ici_mesh_shape)
        shape = [a * b for a, b in zip(ici_mesh_shape, self.dcn_mesh_shape, strict=True)]
        super().__init__(range(math.prod(shape)), shape, axis_names)


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    count = runtime.global_runtime_device_count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))


def set_global_mesh(mesh: Mesh | None) -> None:
    global _global_mesh
    _global_mesh = mesh


def get_global_mesh() -> Mesh | None:
    return _global_mesh


def mark_sharding(t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> torch.Tensor:
    return parallel.shard(t, mesh._as_ours(), mesh._spec(t.shape, partition_spec))


def mark_sharding_with_gradients(
    t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec
) -> torch.Tensor:
    return mark_sharding(t.clone(), mesh, partition_spec)


def clear_sharding(t: torch.Tensor) -> torch.Tensor:
    if sharding := marking.sharding_of(t):
        parallel.shard(t, parallel.Mesh(dict(sharding.mesh)), [None] * t.dim())
    return t


@dataclasses.dataclass
class ShardingSpec:
    mesh: Mesh
    partition_spec: PartitionSpec
    minibatch: bool | None = False
    """Whether each host loads only its own rows of a batch."""

    def can_apply(self, t: torch.Tensor) -> bool:
        return t.dim() == len(self.partition_spec)

    def apply(self, t: torch.Tensor) -> None:
        mark_sharding(t, self.mesh, self.partition_spec)

    def upload(self, t: torch.Tensor) -> torch.Tensor:
        """Each part goes straight to its device."""
        if self.minibatch and t.dim():
            rows = self.mesh._grid_axes(self.partition_spec[0])
            t = parallel.shard_batch(t, self.mesh._as_ours(), rows)
        elif not isinstance(t, LazyTPUTensor) and not t.requires_grad:
            spec = self.mesh._spec(t.shape, self.partition_spec)
            t = transfers.upload(t, None, marking.parse(t.shape, self.mesh._grid, spec))
        return mark_sharding(t.to(DEVICE), self.mesh, self.partition_spec)


def _partition_spec(rank: int, placements: Sequence[Any]) -> list[list[int]]:
    spec: list[list[int]] = [[] for _ in range(rank)]
    for axis, placement in enumerate(placements):
        if placement.is_shard():
            spec[placement.dim].append(axis)
        elif not placement.is_replicate():
            raise ValueError(f"under SPMD a placement is Shard or Replicate, not {placement}")
    return spec


def xla_distribute_tensor(
    tensor: torch.Tensor, device_mesh: Any, placements: Sequence[Any] | None = None
) -> torch.Tensor:
    """PyTorch's `distribute_tensor` calls it. A parameter stays the same object."""
    mesh = Mesh(range(device_mesh.size()), device_mesh.shape, device_mesh.mesh_dim_names)
    if isinstance(tensor, torch.nn.Parameter):
        tensor.data = tensor.data.to(DEVICE)
    return mark_sharding(tensor.to(DEVICE), mesh, _partition_spec(tensor.dim(), placements or ()))


def xla_distribute_module(
    module: torch.nn.Module,
    device_mesh: Any = None,
    partition_fn: Callable[..., Any] | None = None,
    input_fn: Callable[..., Any] | None = None,
    output_fn: Callable[..., Any] | None = None,
) -> torch.nn.Module:
    """PyTorch's `distribute_module` calls it."""
    for name, part in module.to(DEVICE).named_modules() if partition_fn else ():
        partition_fn(name, part, device_mesh)  # type: ignore[misc]
    if input_fn:
        module.register_forward_pre_hook(lambda _, inputs: input_fn(inputs, device_mesh))
    if output_fn:
        module.register_forward_hook(lambda _, inputs, outputs: output_fn(outputs, device_mesh))
    return module.to(DEVICE)


def _tiles(sharding: Sharding) -> np.ndarray:
    """The devices, with an axis for each of the tensor's and a last one for copies."""
    names, sizes = zip(*sharding.mesh, strict=True)
    used = [names.index(name) for axes in sharding.spec for name in axes]
    order = used + [axis for axis in range(len(names)) if axis not in used]
    ways = [math.prod(dict(sharding.mesh)[name] for name in axes) for axes in sharding.spec]
    return np.arange(math.prod(sizes)).reshape(sizes).transpose(order).reshape(*ways, -1)


def sharding_spec(t: torch.Tensor) -> str:
    """In XLA's notation. It is empty for a tensor that has none."""
    if not (sharding := marking.sharding_of(t)) or not sharding.spec:
        return ""
    if not sharding.is_split:
        return "{replicated}"
    tiles = _tiles(sharding)
    has_copies = tiles.shape[-1] > 1
    shape = ",".join(map(str, tiles.shape if has_copies else tiles.shape[:-1]))
    suffix = " last_tile_dim_replicate" if has_copies else ""
    return f"{{devices=[{shape}]{','.join(map(str, tiles.flat))}{suffix}}}"


class XLAShard(NamedTuple):
    data: torch.Tensor
    indices: tuple[slice, ...]
    shard_device: str
    replica_id: int


def _places(t: torch.Tensor) -> list[tuple[int, tuple[slice, ...], int]]:
    """Each device, the part of the tensor that it holds, and which copy of that part it is."""
    if (sharding := marking.sharding_of(t)) is None:
        raise ValueError("the tensor has no sharding")
    sharding = sharding._replace(spec=sharding.spec or ((),) * t.dim())
    part = sharding.part_shape(tuple(t.shape))
    return sorted(
        (int(device), tuple(slice(i * n, i * n + n) for i, n in zip(tile, part, strict=True)), copy)
        for (*tile, copy), device in np.ndenumerate(_tiles(sharding))
    )


def global_tensor(t: torch.Tensor) -> torch.Tensor:
    return t


def local_shards(t: torch.Tensor) -> list[XLAShard]:
    whole, places, count = t.detach().cpu(), _places(t), runtime.addressable_runtime_device_count()
    own = places[runtime.global_ordinal() * count :][:count]
    kind = runtime.device_type()
    return [XLAShard(whole[part], part, f"{kind}:{device}", copy) for device, part, copy in own]


def visualize_tensor_sharding(t: torch.Tensor, **style: Any) -> str:
    holders = collections.defaultdict(list)
    for device, part, _ in _places(t):
        holders[", ".join(f"{each.start}:{each.stop}" for each in part)].append(device)
    lines = (f"[{part}]  {runtime.device_type()} {held}" for part, held in holders.items())
    print(table := "\n".join(lines))
    return table


class _IsSharded(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return bool(sharding_spec(instance))


class XLAShardedTensor(metaclass=_IsSharded):
    """For `isinstance`. A tensor is sharded in place, and keeps its class."""
