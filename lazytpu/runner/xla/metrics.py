"""lazytpu's counters under PyTorch/XLA's names, and the text of a graph."""

import time
from collections import Counter
from collections.abc import Sequence

import torch

import lazytpu
from lazytpu import counters
from lazytpu.execute import barrier

#: The totals at the last clearing. lazytpu's own stay whole, for `explain()`.
_cleared_counters: dict[str, int] = {}
_cleared_metrics: dict[str, tuple[int, float]] = {}


def _all_counters() -> dict[str, int]:
    now, fallbacks = counters.metrics(), Counter[str]()
    for name, count in now.fallbacks.items():
        fallbacks["::".join(name.split(".")[:2])] += count
    return dict(fallbacks) | {
        "CachedCompile": now.cache_hits,
        "UncachedCompile": now.compiles,
        "PersistentCacheHit": now.disk_hits,
        "MarkStep": barrier.barriers(),
    }


def _all_metrics() -> dict[str, tuple[int, float]]:
    """The count and the seconds of each."""
    now = counters.metrics()
    return {
        "CompileTime": (now.compiles, now.seconds["compiling"]),
        "ExecuteTime": (now.executions, now.seconds["executing"] + now.seconds["waiting"]),
        "TransferFromDeviceTime": (now.host_reads, now.seconds["download"]),
    }


def counter_value(name: str) -> int | None:
    return max(_all_counters().get(name, 0) - _cleared_counters.get(name, 0), 0) or None


def counter_names() -> list[str]:
    return [*filter(counter_value, _all_counters())]


def executed_fallback_ops() -> list[str]:
    return [name for name in counter_names() if "::" in name]


def metric_data(name: str) -> tuple[int, float, tuple[()]] | None:
    """The count and the total in nanoseconds. No samples are kept."""
    (count, seconds), (old_count, old_seconds) = (
        each.get(name, (0, 0.0)) for each in (_all_metrics(), _cleared_metrics)
    )
    return (count - old_count, (seconds - old_seconds) * 1e9, ()) if count > old_count else None


def metric_names() -> list[str]:
    return [*filter(metric_data, _all_metrics())]


def clear_counters() -> None:
    _cleared_counters.update(_all_counters())


def clear_metrics() -> None:
    _cleared_metrics.update(_all_metrics())


def clear_all() -> None:
    clear_counters()
    clear_metrics()


def short_metrics_report(
    counter_names: Sequence[str] | None = None, metric_names: Sequence[str] | None = None
) -> str:
    lines = []
    for name in metric_names or _all_metrics():
        if data := metric_data(name):
            lines += [f"Metric: {name}", f"  TotalSamples: {data[0]}"]
            lines += [f"  Accumulator: {data[1] / 1e6:.3f}ms"]
    for name in counter_names or _all_counters():
        if value := counter_value(name):
            lines += [f"Counter: {name}", f"  Value: {value}"]
    return "".join(f"{line}\n" for line in lines)


def metrics_report() -> str:
    return short_metrics_report()


def graph_text(tensors: Sequence[torch.Tensor]) -> str:
    return str(lazytpu.graph(*tensors))


def get_stablehlo(tensors: Sequence[torch.Tensor] | None = None) -> str:
    return lazytpu.graph(*tensors or ()).stablehlo()


class RateTracker:
    """Samples a second: since the start, and smoothed over the calls of `rate`."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._memory = 0.4 if smooth_factor is None else smooth_factor
        self._start = self._asked_at = time.perf_counter()
        self._total = self._total_when_asked = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._total += count

    def rate(self) -> float:
        now = time.perf_counter()
        recent = (self._total - self._total_when_asked) / (now - self._asked_at)
        before = recent if self._rate is None else self._rate
        self._rate = recent + self._memory * (before - recent)
        self._asked_at, self._total_when_asked = now, self._total
        return self._rate

    def global_rate(self) -> float:
        return self._total / (time.perf_counter() - self._start)
