"""How much of the device's memory is in use, the most that has been, and whether a run has room.

All figures are for this process's first device. Every mesh includes it and splits evenly, so no
other device holds more.
"""

import collections
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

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


_NO_RUN = Footprint(0, 0)


class Peak(NamedTuple):
    """The highest use, and what it was made of."""

    total: int
    run: Footprint = _NO_RUN


class Allocation:
    """Counts as memory in use while any buffer has it as its attribute `allocation`."""

    __slots__ = ("__weakref__",)


class Gauge:
    """Keeps count as buffers come and go, because a walk over all of them would slow each step."""

    def __init__(self) -> None:
        self._sizes: dict[weakref.ref[Allocation], int] = {}
        #: Filled by a callback in C. One in Python could swallow a Ctrl-C.
        self._freed: list[weakref.ref[Allocation]] = []
        self._on_free, self._held = itertools.repeat(self._freed.append), 0
        self.peak, self._most_temporaries = Peak(0), 0
        #: How often running out of memory has been raised.
        self.failures = 0

    def allocate(self, sizes: Sequence[int]) -> list[Allocation]:
        made = [Allocation() for _ in sizes]
        self._sizes.update(zip(map(weakref.ref, made, self._on_free), sizes, strict=True))
        self._held += sum(sizes)
        return made

    def upload(self, nbytes: int) -> Allocation:
        (allocation,) = self.allocate([nbytes])
        self.note_peak()
        return allocation

    def held(self) -> int:
        """By tensors."""
        if freed := self._freed[:]:
            del self._freed[: len(freed)]
            nbytes = sum(map(self._sizes.pop, freed, itertools.repeat(0)))
            self._held -= nbytes
        return self._held

    def recount(self) -> list[int]:
        """The size of each buffer. It also mends a total that a signal or a race has left wrong."""
        for dead in [ref for ref in self._sizes.copy() if ref() is None]:
            self._sizes.pop(dead, None)
        self._held = sum(sizes := [*self._sizes.values()])
        return sizes

    def note_peak(self, run: Footprint = _NO_RUN) -> None:
        if (total := self.held() + run.results + run.temporaries) > self.peak.total:
            self.peak = Peak(total, run)
            self._most_temporaries = max(self._most_temporaries, run.temporaries)

    def shortfall(self, needed: int, subject: str = "the step") -> str | None:
        """Why this many more bytes cannot be had, if they cannot."""
        limit = client.get().memory_limit()
        if limit is None or self.held() + needed + 2 * self._most_temporaries <= limit // 2:
            return None  # far from it, even with two steps running, so the platform is not asked
        if in_use_and_peak()[0] + needed > limit:
            self.recount()
        if (in_use := in_use_and_peak()[0]) + needed <= limit:
            return None
        return (
            f"{subject} needs {size_text(needed)} besides the {size_text(in_use)} that tensors "
            f"hold, and the device has {size_text(limit)}"
        )


gauge = Gauge()


def in_use_and_peak() -> tuple[int, int]:
    """By the platform's allocator, which also holds code and running steps' temporaries.

    Where the platform keeps no figures, they are what tensors hold, and zero.
    """
    stats = client.get().device.memory_stats()
    return (stats["bytes_in_use"], stats["peak_bytes_in_use"]) if stats else (gauge.held(), 0)


class Account:
    """What each run of one executable does to the memory in use. It is learnt from the first."""

    def __init__(self, executable: Any, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        self.executable, self._footprint = executable, Footprint.of(executable)
        donated = collections.defaultdict(list)
        for position, argument in enumerate(arguments):
            if argument.is_deleted():
                donated[bytes_per_device(argument)].append(position)
        #: The positions of each result that takes an argument's memory, and of that argument.
        self._heirs: list[tuple[int, int]] = []
        #: The size of each other result, by its position.
        new: dict[int, int] = {}
        for position, nbytes in enumerate(map(bytes_per_device, results[:-1])):  # but the status
            if donated[nbytes]:
                self._heirs.append((position, donated[nbytes].pop()))
            else:
                new[position] = nbytes
        self._new, self._sizes = [*new], [*new.values()]

    def charge(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        """A donor may stay referenced for a while, so it shares its allocation with its heir."""
        gauge.note_peak(self._footprint)
        for position, donor in self._heirs:
            results[position].allocation = getattr(arguments[donor], "allocation", None)
        for position, allocation in zip(self._new, gauge.allocate(self._sizes), strict=True):
            results[position].allocation = allocation


def bytes_per_device(array: Any) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def size_text(nbytes: int) -> str:
    unit, shift = (
        ("GiB", 30) if nbytes >= 2**30 else ("MiB", 20) if nbytes >= 2**20 else ("KiB", 10)
    )
    return f"{nbytes / 2**shift:,.1f} {unit}"
