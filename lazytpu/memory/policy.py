"""The constants that decide when a step is made to fit, and how tightly."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    """*Room* is what the limit leaves beside the tensors that exist. A plan aims at a *budget*."""

    aim: float = 0.8
    """The budget's share of the room. Estimates are rough, and each miss costs a compile."""
    compiler_bytes: int = 80 * 2**20
    """On the CPU back end, XLA and its code take this much of the same memory. It is set aside
    from a third of the room above `small_room`."""
    small_room: int = 128 * 2**20
    surely_over: float = 1.3
    """A step whose estimate is this many times the room is not first compiled as it is."""
    rung: float = 1.04
    """Budgets are rounded down to powers of this, so that a few more tensors change no plan."""
    attempts: int = 4
    """The compiler is asked about this many plans. The last saves all that it can."""
    blind_cut: float = 0.7
    """What is left of the budget after a refusal that gives no figure."""
    joint_scales: tuple[float, ...] = (1, 0.6, 0.2)
    """The same after each refusal among ranks."""

    least_tiled: float = 1 / 16
    """A product is tiled only if it is this share of the budget."""
    tile: float = 1 / 12
    """The share of the budget that one tile of it takes."""

    tile_overhead: float = 1.05
    """A plan with tiles is taken to cost this much more than its ops do."""

    reused: tuple[float, float] = (0.6, 1.1)
    """An earlier plan serves a step of other sizes if it uses this much of the budget, so that
    both can share a padded program."""
    growth: float = 0.85
    """The budget's share for a further plan, which then serves some larger steps too."""

    def budget(self, room: float, platform: str) -> float:
        reserve = min(self.compiler_bytes, max(room - self.small_room, 0) / 3)
        return self.aim * max(room - reserve * (platform == "cpu"), 0)


POLICY = Policy()
