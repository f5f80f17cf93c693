"""A step: pending work, taken from the tape as a value that any executor can run."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from lazytpu.ir import Function, Recording
from lazytpu.ir.function import Updates
from lazytpu.ir.sharding import Placement, Sharding
from lazytpu.tape.storage import Storage

Output = tuple[int, int | None, Sharding | None]
"""A value, its donor and its mark."""


@dataclass(frozen=True)
class OutputSpec:
    """What a step must produce. With its recording's entries, this is the key of its program."""

    outputs: tuple[int, ...]
    donors: tuple[int | None, ...]
    """For each output, the input that it replaces and whose memory it may take."""
    checks: tuple[int, ...] = ()
    placement: Placement | None = None
    updates: Updates | None = None

    def described_outputs(self) -> list[Output]:
        marks = self.placement.outputs if self.placement else (None,) * len(self.outputs)
        return list(zip(self.outputs, self.donors, marks, strict=True))

    def sharded_inputs(self) -> tuple[tuple[int, Sharding], ...]:
        return self.placement.inputs if self.placement else ()


class HostState(Protocol):
    """A snapshot of what an object keeps on the host."""

    owner: weakref.ref[Any]
    ends_step: bool
    """Whether the owner is an optimizer."""

    def storages(self) -> Iterable[Storage]:
        """Those that the owner may write."""

    def has_changed(self) -> bool: ...

    def restore(self) -> None: ...


@dataclass(eq=False)
class Transaction:
    """Writes that are applied together or not at all, with their part on the host."""

    values: range
    """Where on the tape they are."""
    before: HostState
    is_undone: bool = False

    def undo(self) -> None:
        if not self.is_undone:
            self.before.restore()
            self.is_undone = True

    def builds_on(self, earlier: Transaction) -> bool:
        """Whether it has used what `earlier` changed on the host, such as a step count."""
        same = self.before.owner is earlier.before.owner
        return same and not earlier.is_undone and earlier.before.has_changed()


@dataclass(slots=True)
class Step:
    recording: Recording
    """Its ops, and this run's numbers."""
    out_spec: OutputSpec
    inputs: dict[int, Any]
    """The buffer of each input."""
    owners: Mapping[int, weakref.ref[Storage]]
    """The storage that each input came from."""
    destinations: Sequence[Storage]
    """Where each output goes."""
    is_whole: bool = True
    """Whether it leaves nothing on the tape."""
    is_checked: bool = False
    """Whether it has checks, or reads a storage that `is_checked`."""
    transactions: Sequence[Transaction] = ()
    whole: Step | None = None
    """For a piece, or a stage among ranks, the step that it was cut from."""
    is_continued: bool = False
    """Whether another stage of that step has just been launched."""
    on_results: Callable[[Iterable[Any]], None] | None = None
    """For a stage, what takes its results in place of `destinations`."""
    variant: Hashable = None
    """For a piece, tells it from others that must not be padded to its sizes."""
    memo: dict[Any, Any] | None = None
    """Shared by steps with the same entries, which then find their program with no hashing."""
    savings: Any = None
    """For a step that has been made to fit in memory, the `Plan` of that."""

    def function(self) -> Function:
        return self.recording.function(
            self.out_spec.outputs, self.out_spec.checks, self.out_spec.updates
        )

    def replace_input(self, value: int, buffer: Any) -> None:
        """With the same contents in another form. The storage keeps it, for the next step."""
        owner = None if self.whole else self.owners[value]()  # a piece's values are not the tape's
        if owner is not None and owner.buffer is self.inputs[value]:
            owner.buffer = buffer
        self.inputs[value] = buffer

    def part(self, positions: Sequence[int], values: Container[int]) -> Step:
        """Some of the outputs, and the checks among `values`.

        It donates nothing, because the rest of the work may read the same inputs.
        """
        whole, placement = self.out_spec, self.out_spec.placement
        out_spec = OutputSpec(
            tuple(whole.outputs[position] for position in positions),
            (None,) * len(positions),
            tuple(value for value in whole.checks if value in values),
            placement
            and placement._replace(outputs=tuple(placement.outputs[i] for i in positions)),
            whole.updates,
        )
        destinations = [self.destinations[position] for position in positions]
        return dataclasses.replace(
            self, out_spec=out_spec, destinations=destinations, is_whole=False
        )
