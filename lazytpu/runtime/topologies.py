"""The chips that a step can be compiled for, and names such as `v5e:2x2` and `h100:8`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Chip:
    """Published peaks, for one device."""

    name: str
    platform: str
    example: str
    kinds: tuple[str, ...]
    """What XLA calls such a device."""
    flops_per_second: float
    """In bfloat16, without sparsity."""
    bytes_per_second: float
    devices_per_chip: int = 1
    costs: Mapping[int, float] = field(default_factory=dict)
    """For a product that takes a TPU this many passes, its least time here. bfloat16's is 1."""


#: TPUs' peaks are those of JAX's `pallas.tpu.get_tpu_info`, and GPUs' are NVIDIA's for SXM boards.
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v4", "tpu", "v4:2x2x1", ("TPU v4",), 275e12, 1230e9),
        Chip("v5e", "tpu", "v5e:2x2", ("TPU v5 lite", "TPU v5e"), 197e12, 820e9),
        Chip("v5p", "tpu", "v5p:2x2x1", ("TPU v5", "TPU v5p"), 459e12, 2460e9),
        Chip("v6e", "tpu", "v6e:2x2", ("TPU v6 lite", "TPU v6e"), 920e12, 1640e9),
        Chip("tpu7x", "tpu", "tpu7x:2x2x1", ("TPU7x",), 2310e12 / 2, 7400e9 / 2, 2),
        Chip(
            "h100", "cuda", "h100:8", ("NVIDIA H100 80GB HBM3",), 989e12, 3352e9, 1, {3: 1, 6: 15}
        ),
        Chip(
            "a100", "cuda", "a100:8", ("NVIDIA A100-SXM4-80GB",), 312e12, 2039e9, 1, {3: 1, 6: 16}
        ),
    )
}
_OTHER_NAMES = {"7x": "tpu7x", "v7x": "tpu7x", "v5litepod": "v5e"}
#: What follows a chip's name: a TPU slice is a grid, and GPUs are only counted.
_EXTENTS = {"tpu": r":[1-9]\d*(x[1-9]\d*){1,2}", "cuda": r"(:[1-9]\d*)?"}
_MOST_CHIPS = 16384


class Topology(NamedTuple):
    chip: Chip
    extent: tuple[int, ...]
    """In chips."""

    @property
    def device_count(self) -> int:
        return math.prod(self.extent) * self.chip.devices_per_chip


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if device_kind in chip.kinds), None)


def parse(topology: str) -> Topology:
    if not isinstance(topology, str):
        found = type(topology).__name__
        raise TypeError(f"a topology is a string such as 'v5e:2x2' or 'h100:8', not {found}")
    name, colon, sizes = topology.strip().lower().partition(":")
    chip = CHIPS.get(_OTHER_NAMES.get(name, name))
    if chip is None or not re.fullmatch(_EXTENTS[chip.platform], colon + sizes):
        raise unknown(topology)
    extent = tuple(map(int, (sizes or "1").split("x")))
    if math.prod(extent) > _MOST_CHIPS:
        raise unknown(topology, "No machine has that many chips. ")
    return Topology(chip, extent)


def unknown(topology: str, why: str = "") -> ValueError:
    tpus, gpus = (
        ", ".join(chip.example for chip in CHIPS.values() if chip.platform == platform)
        for platform in _EXTENTS
    )
    return ValueError(
        f"unknown TPU topology or GPU {topology!r}. {why}Name a generation and its grid: {tpus}. "
        "Larger grids such as v5e:4x8 work too, and so does one chip, as v5e:1x1. "
        f"Or name a GPU, with a count if there are several: h100, {gpus}."
    )
