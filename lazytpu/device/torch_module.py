"""`torch.lazytpu`: what device-agnostic code asks of a device."""

from typing import Any

import torch

from lazytpu.frontend import rng, step
from lazytpu.runtime import client

_chosen = False


def choose() -> None:
    """Notes that the user wants this device."""
    global _chosen
    _chosen = True


def is_available() -> bool:
    """True once the device has been chosen. Before that, libraries would pick it unasked."""
    return _chosen


def is_initialized() -> bool:
    return client.started()


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def synchronize(device: Any = None) -> None:
    step.mark_step(wait=True)


def manual_seed(seed: int) -> None:
    rng.stream.manual_seed(seed)


manual_seed_all = manual_seed


def initial_seed() -> int:
    return rng.stream.seed


def get_rng_state(device: Any = None) -> torch.Tensor:
    return rng.stream.get_state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    rng.stream.set_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def _is_in_bad_fork() -> bool:
    return client.in_bad_fork()
