"""What a program is lowered for."""

from typing import NamedTuple


class Target(NamedTuple):
    platform: str
    """`tpu`, `cuda` or `cpu`. Empty for a trial lowering, which takes the rules that suit all."""
    chip: str = ""
    """As XLA names it, such as `TPU v5 lite`."""
    hosts: int = 1
    ranks: tuple[int, ...] = ()
    """Those that run a program together if it has collectives."""
    memory_bytes: int = 0
    """What a program can use on one device, or 0 if that is not known."""


ANY_PLATFORM = Target("")
