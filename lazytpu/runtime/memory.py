"""How much of the device's memory is in use, and whether a run has room."""

import contextlib
from typing import Any, NamedTuple

from lazytpu import counters
from lazytpu.runtime import client


class Footprint(NamedTuple):
    """What one run of an executable allocates on each device, besides its inputs."""

    results: int
    """Without those that take an input's place."""
    temporaries: int

    @classmethod
    def of(cls, executable: Any) -> "Footprint":
        sizes = executable.get_compiled_memory_stats()
        return cls(sizes.output_size_in_bytes - sizes.alias_size_in_bytes, sizes.temp_size_in_bytes)


def in_use_and_peak() -> tuple[int, int]:
    """On this host's first device. The peak is zero where the platform keeps none."""
    target = client.get()
    if stats := target.device.memory_stats():
        return stats["bytes_in_use"], stats["peak_bytes_in_use"]
    in_use = 0
    for array in target.backend.live_arrays():
        with contextlib.suppress(RuntimeError):  # donated meanwhile
            in_use += array.on_device_size_in_bytes() // len(array.devices())
    return in_use, 0


class Gauge:
    """Measuring is slow, so it is done only when all allocated since the last time could matter."""

    def __init__(self) -> None:
        self._at_most: int | None = None
        self._uploaded = 0

    def shortfall(self, needed: int) -> str | None:
        """Why this many more bytes cannot be had, if they cannot."""
        limit, uploaded = client.get().memory_limit(), counters.clock.uploaded
        if limit is None:
            return None
        if self._at_most is None or self._at_most + uploaded - self._uploaded + needed > limit:
            self._at_most, self._uploaded = in_use_and_peak()[0], uploaded
            if self._at_most + needed > limit:
                return (
                    f"RESOURCE_EXHAUSTED: the step needs {_size(needed)} besides the "
                    f"{_size(self._at_most)} that tensors hold, and the device has {_size(limit)}"
                )
        return None

    def allocate(self, nbytes: int) -> None:
        if self._at_most is not None:
            self._at_most += nbytes


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"


gauge = Gauge()
