"""How much device memory is in use. Work that is still pending takes none."""

from typing import Any

from lazytpu.runtime import client, memory
from lazytpu.runtime.memory import gauge, size_text
from lazytpu.tape import listener

#: The platform's own peak at the last reset. XLA cannot reset it.
_platform_peak_at_reset = 0


def _from_platform() -> tuple[int, int]:
    return memory.in_use_and_peak() if client.started() else (0, 0)


def _buffer_sizes() -> list[int]:
    listener.tell(listener.Event.UNREPEATABLE, "it asks how much memory is in use")
    sizes = gauge.recount()
    gauge.note_peak()
    return sizes


def memory_allocated(device: Any = None) -> int:
    """The bytes that tensors hold."""
    return sum(_buffer_sizes())


def max_memory_allocated(device: Any = None) -> int:
    """The most since the last reset, with the results and temporaries of the step that ran then."""
    _buffer_sizes()
    return gauge.peak.total


def memory_reserved(device: Any = None) -> int:
    """With all else that the platform's allocator holds, such as code."""
    return max(memory_allocated(), _from_platform()[0])


def max_memory_reserved(device: Any = None) -> int:
    in_use, peak = _from_platform()
    return max(max_memory_allocated(), peak if peak > _platform_peak_at_reset else in_use)


def reset_peak_memory_stats(device: Any = None) -> None:
    global _platform_peak_at_reset
    gauge.peak, _platform_peak_at_reset = memory.Peak(memory_allocated()), _from_platform()[1]


def memory_stats(device: Any = None) -> dict[str, int]:
    """Under the names that CUDA's has."""
    allocated = memory_allocated(), max_memory_allocated()
    kinds = dict.fromkeys(("active", "allocated", "requested"), allocated)
    kinds["reserved"] = memory_reserved(), max_memory_reserved()
    stats = {"num_alloc_retries": 0, "num_ooms": gauge.failures}
    for kind, (current, peak) in kinds.items():
        stats |= {f"{kind}_bytes.all.current": current, f"{kind}_bytes.all.peak": peak}
    return stats


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The free and the total bytes."""
    total = client.get().memory_limit() or 0
    return max(total - memory_reserved(), 0), total


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    sizes, (peak, run), (free, total) = _buffer_sizes(), gauge.peak, mem_get_info()
    largest = f", the largest {size_text(max(sizes))}" if sizes else ""
    rows = [
        ("allocated", sum(sizes), f"in {len(sizes):,} buffer{'s' * (len(sizes) != 1)}{largest}"),
        ("peak", peak, "since the start or the last reset"),
        ("  tensors", peak - sum(run), "held at that time"),
        ("  results", run.results, "of the program that ran then"),
        ("  temporaries", run.temporaries, "of that program"),
        ("reserved", memory_reserved(), f"at most {size_text(max_memory_reserved())}"),
        ("free", free, f"of {size_text(total)}"),
    ]
    lines = [
        f"{label:<14}{size_text(nbytes):>12}  {note}"
        for label, nbytes, note in rows
        if not (abbreviated and label.startswith(" "))
    ]
    heading = f"Memory of {client.get().device_kind} {client.get().device.id}"
    return "\n".join([heading, *lines, f"{'out of memory':<14}{gauge.failures:>6,} times", ""])


def empty_cache() -> None:
    """There is no cache to empty: memory is freed with the last tensor that uses it."""
