"""`torch.lazytpu`: what device-agnostic code asks of a device."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from lazytpu.device.api import (
    amp,  # noqa: F401
    memory,
    streams,
)
from lazytpu.execute import barrier
from lazytpu.patching import table
from lazytpu.record import copying, rng
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.runtime import chips, client

#: Whether the user has chosen this device. Activation checkpointing reads it by this name.
_initialized = False

memory_allocated, max_memory_allocated = memory.memory_allocated, memory.max_memory_allocated
memory_reserved, max_memory_reserved = memory.memory_reserved, memory.max_memory_reserved
reset_peak_memory_stats = memory.reset_peak_memory_stats
memory_stats, memory_summary = memory.memory_stats, memory.memory_summary
mem_get_info = memory.mem_get_info
empty_cache = memory.empty_cache

Event, Stream = streams.Event, streams.Stream
current_stream = default_stream = streams.current_stream
stream, set_stream = streams.stream, streams.set_stream


class DeviceProperties(NamedTuple):
    name: str
    platform: str
    total_memory: int
    """In bytes."""


def init() -> None:
    """Chooses this device, as making a tensor on it does."""
    global _initialized
    if not _initialized:  # so if a patch fails, each later use tries it again
        table.apply(table.When.FIRST_USE)
        _initialized = True


def is_available() -> bool:
    """True once the device has been chosen. Before that, libraries would pick it unasked."""
    return _initialized


def is_initialized() -> bool:
    return client.started()


def device_count() -> int:
    """One for each of the job's processes on this host. A tensor spans chips through a `Mesh`."""
    return chips.processes_on_host()


def current_device() -> int:
    """Each process knows its own chip as the first."""
    return 0


def _check_device(device: Any) -> None:
    if device is None or (isinstance(device, int) and device < 0):
        return
    named = torch.device(DEVICE_TYPE, device) if isinstance(device, int) else torch.device(device)
    if not copying.is_ours(named):
        raise ValueError(f"expected a {DEVICE_TYPE} device, but got {named}")


def set_device(device: Any) -> None:
    _check_device(device)
    init()


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    _check_device(device)
    yield


def get_device_name(device: Any = None) -> str:
    _check_device(device)
    return client.get().device.device_kind


def get_device_properties(device: Any = None) -> DeviceProperties:
    return DeviceProperties(get_device_name(device), client.get().platform, mem_get_info()[1])


def synchronize(device: Any = None) -> None:
    _check_device(device)
    barrier.mark_step(wait=True)


def manual_seed(seed: int) -> None:
    rng.stream.manual_seed(seed)


def seed() -> None:
    manual_seed(torch.Generator().seed())


manual_seed_all, seed_all = manual_seed, seed


def initial_seed() -> int:
    return rng.stream.initial_seed()


def get_rng_state(device: Any = None) -> torch.Tensor:
    return rng.stream.get_state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    rng.stream.set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for state in itertools.islice(new_states, 1):
        set_rng_state(state)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def _is_in_bad_fork() -> bool:
    return client.in_bad_fork()
