"""What a program is lowered for."""

from typing import NamedTuple


class Target(NamedTuple):
    platform: str
    """`tpu`, `cuda` or `cpu`. Empty for a trial lowering, which takes the rules that suit all."""
    generation: str = ""
    """Of a TPU, such as `v5e`."""
    hosts: int = 1


ANY_PLATFORM = Target("")
