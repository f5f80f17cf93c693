"""PyTorch/XLA's loaders, on `DeviceLoader`."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from lazytpu.integrations import batches
from lazytpu.integrations.loader import DeviceLoader
from lazytpu.record.tensor import DEVICE
from lazytpu.runner import devices
from lazytpu.runner.xla import steps


def _check_device(device: Any) -> None:
    if devices.translated(device) != DEVICE:
        raise ValueError(f"expected an XLA device, but got {device!r}")


def _to_device(batch: Any, sharding: Any) -> Any:
    """`sharding` is a `ShardingSpec`, a dict with one for each of the batch's keys, or `None`."""
    if not isinstance(sharding, Mapping):

        def move(leaf: Any) -> Any:
            is_split = sharding and isinstance(leaf, torch.Tensor) and sharding.can_apply(leaf)
            return sharding.upload(leaf) if is_split else batches.to_device(leaf)

        return batches.map_leaves(move, batch)
    if not isinstance(batch, Mapping):
        raise ValueError(f"input_sharding is a dict, and the batch is a {type(batch).__name__}")
    if missing := [key for key in batch if key not in sharding]:
        raise KeyError(f"input_sharding lacks the batch's keys {missing}")
    return {key: _to_device(value, sharding[key]) for key, value in batch.items()}


def send_cpu_data_to_device(datas: Any, device: Any, input_sharding: Any = None) -> Any:
    _check_device(device)
    return _to_device([datas] if isinstance(datas, torch.Tensor) else datas, input_sharding)


class ParallelLoader(DeviceLoader):
    def __init__(
        self,
        cpu_loader: Iterable[Any],
        devices: Sequence[Any],
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 2,
        host_to_device_transfer_threads: int = 1,
        input_sharding: Any = None,
    ) -> None:
        if len(devices) != 1:
            raise ValueError("a process has one device. For all chips, use torch_xla.launch.")
        _check_device(devices[0])
        super().__init__(cpu_loader, prefetch=device_prefetch_size)
        self.batches_per_execution, self._sharding = batches_per_execution, input_sharding

    def __iter__(self) -> "PerDeviceLoader":
        return PerDeviceLoader(self)

    def per_device_loader(self, device: Any) -> "PerDeviceLoader":
        _check_device(device)
        return PerDeviceLoader(self)

    def per_device_samples(self) -> int:
        return len(self)

    def close(self) -> None:
        """An iterator's thread ends with the iterator."""

    def _move(self, batch: Any, must_divide: bool = False) -> Any:
        return _to_device(batch, self._sharding)

    def _with_barriers(self) -> Iterator[Any]:
        with contextlib.closing(self._moved()) as moved:
            for count, batch in enumerate(moved):
                if count % max(self.batches_per_execution, 1) == 0:
                    steps.sync()
                yield batch
        steps.sync()


class MpDeviceLoader(ParallelLoader):
    def __init__(self, loader: Iterable[Any], device: Any, **options: Any) -> None:
        super().__init__(loader, [device], **options)


class PerDeviceLoader:
    """One pass over a loader. Unlike a generator, it has a length."""

    def __init__(self, loader: ParallelLoader) -> None:
        self._loader, self._batches = loader, loader._with_barriers()

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    next = __next__


class SampleGenerator:
    """The same batch, `sample_count` times."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data, self._count = data, sample_count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self._data, self._count)
