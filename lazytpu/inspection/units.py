"""Quantities, written for people."""

from collections.abc import Sequence


def _scaled(amount: float, base: int, names: Sequence[str]) -> str:
    power = 0
    while amount >= base and power < len(names) - 1:
        amount, power = amount / base, power + 1
    decimals = 0 if amount >= 100 or power == 0 else 1 if amount >= 10 else 2
    return f"{amount:,.{decimals}f} {names[power]}"


def size(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def flops(count: float) -> str:
    return _scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, 1000, ("ns", "µs", "ms", "s"))
