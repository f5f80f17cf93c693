"""The constants that decide when a step is padded, and how far."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    """Times are estimates from `work.py`, never measured, so that each run chooses alike."""

    # When to pad
    exact_shapes: int = 2
    """This many shapes get exact programs, as a loop with a last short batch needs."""
    steady_steps: int = 4
    """A shape that comes this often in a row gets an exact program. The next one must come that
    many times as often, so that sorted batches cost few compiles."""
    restless_changes: int = 4
    """Once sizes have changed this often, a short run is chance, and the first must be longer."""
    masking_share: float = 0.1
    """The share of a padded program's time that its masks take."""

    # How far to pad
    waste_per_compile: float = 1 / 100
    """Padding may waste, on each step, this share of the time that a compile takes."""
    floors: tuple[int, ...] = (256, 128, 64, 32, 16, 8)
    """The smallest bounds to try, most generous first."""
    headroom: float = 1.25
    """A generous bound is at least this many times the largest size seen."""
    negligible_share: float = 0.02
    """Beside a bound that must be tight, others are generous while they add this share of time."""
    near: int = 8
    """Sizes that always differ by this much or less, as `T` and `T + 1` do, share a bound."""
    least_aligned: int = 128
    """Bounds above this are rounded to suit the hardware."""
    least_gain: float = 0.95
    """A tighter program must take at most this share of the time of the one in use."""
    payback: float = 0.5
    """A tighter program is compiled once it would have saved this share of its compile's time."""
    minor_share: float = 1 / 3
    minor_payback_seconds: float = 1.0
    """One that saves a minor share of each run must have saved this much too, since the steps that
    take its results are compiled again as well."""

    # Memory
    most_growth: float = 1.2
    """A padded step may take this many times the memory of the largest true step."""
    free_bytes: int = 2**23
    """A padded step that takes less than this is exempt from `most_growth`."""
    young_steps: int = 3
    """A result that outlives this many more steps is being kept, and may be trimmed."""
    harmless_share: float = 0.15
    """A kept result is not trimmed if padding is a smaller share of it."""
    harmless_bytes: int = 2**21
    """Kept results are not trimmed while their padding adds up to less."""

    # Inputs that must be repadded, which goes through the host
    most_refits: int = 2
    """A loop whose inputs were repadded this often in a row gets a program that takes them."""
    least_move_seconds: float = 0.1
    """Minimum cost of repadding, when the same step needs it time after time."""
    routine_steps: int = 3
    """That minimum is for a fixed loop: this many steps before must have come in that order too."""
    most_unmoved: int = 16
    """This many shapes may stay exact because their inputs are too large to repad."""


POLICY = Policy()
