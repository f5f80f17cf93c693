"""How much device memory is in use. Work that is still pending takes none."""

from typing import Any

from lazytpu.runtime import client, memory
from lazytpu.tape import listener

#: The highest use seen since the last reset, and the platform's own peak at that reset.
_peak = _platform_peak_at_reset = 0


def _in_use_and_platform_peak() -> tuple[int, int]:
    listener.tell(listener.Event.UNREPEATABLE, "it asks how much memory is in use")
    return memory.in_use_and_peak() if client.started() else (0, 0)


def memory_allocated(device: Any = None) -> int:
    global _peak
    in_use, platform_peak = _in_use_and_platform_peak()
    _peak = max(_peak, in_use, platform_peak if platform_peak > _platform_peak_at_reset else 0)
    return in_use


def max_memory_allocated(device: Any = None) -> int:
    """XLA cannot reset its peak, so after a reset this is the highest use that was sampled."""
    memory_allocated()
    return _peak


def reset_peak_memory_stats(device: Any = None) -> None:
    global _peak, _platform_peak_at_reset
    _peak, _platform_peak_at_reset = _in_use_and_platform_peak()


def memory_stats(device: Any = None) -> dict[str, int]:
    figures = {"current": memory_allocated(), "peak": _peak}
    kinds = ("active", "allocated", "reserved")
    return {f"{kind}_bytes.all.{name}": n for kind in kinds for name, n in figures.items()}


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The free and the total bytes."""
    total = client.get().memory_limit() or 0
    return max(total - memory_allocated(), 0), total


def empty_cache() -> None:
    """There is no cache to empty: memory is freed with the last tensor that uses it."""
