"""The constants that decide when a step is cut, and when it becomes one program again."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    """Sizes are in ops. An op with a body counts for the ops of that."""

    # Which steps are cut
    least_saving: int = 512
    """A step is cut if that spares the compiler this many ops, and a third of the step. One of
    twice this size is cut if a quarter of it repeats in any sizes: later steps share its pieces."""
    least_loop_saving: int = 96
    """Or this many, in recurrences of `least_turns` or more, whose length may change."""
    least_turns: int = 6
    varied_steps: int = 2
    """A barrier's steps keep differing once this many new ones in a row have run the lines of the
    one before another number of times. One that runs them in another order is enough."""
    least_varied: int = 12
    """That holds for steps of this many ops, which share a tensor."""
    one_off_steps: int = 8
    """Any steps keep differing once this many like ones in a row have each come only once."""
    settled_runs: int = 3
    """They have stopped once one of them comes this often in a row."""

    # Where
    least_gain: int = 24
    """A repeat that spares fewer ops is not worth the fixed cost of a compile."""
    least_inner_gain: int = 192
    """The same inside a turn of a loop, where each cut costs a launch in every turn."""
    least_piece: int = 4
    """Smaller turns are grouped."""
    least_resized_piece: int = 48
    """The same for turns that differ in their sizes, and so may each need a compile."""
    most_piece: int = 128
    """Longer stretches are cut too, where few values cross."""
    least_growing: int = 6
    """This many pieces that differ only in the sizes of what they hand on are padded alike."""
    least_expanded: int = 32
    """A body of this many ops is spliced into the step, so that it can be cut too."""
    parts_per_write: int = 8
    """A `cat` of a changing number of parts writes this many at a time."""
    small_bytes: int = 2**20
    """Below this size, its buffer has room for 256 parts. Above, for at most twice its own."""

    # Promotion
    runs_to_compile: int = 16
    """A step that has come this often is compiled whole, in the background."""
    runs_to_switch: int = 112
    """That program takes over after this many further runs."""
    long_turns: int = 16
    """A recurrence this long is not unrolled. Nor is a loop of `least_turns` and `long_ops`."""
    long_ops: int = 2048
    unrolled_turns: int = 8
    """At most this many of its turns, and about `unrolled_ops`, make one program."""
    unrolled_ops: int = 256


POLICY = Policy()
