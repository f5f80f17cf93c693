"""A step's program: its code, and how to call it. It holds no buffer and no run's numbers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lazytpu.diagnostics.journal import Launch
from lazytpu.ir import Recording, attention, source
from lazytpu.ir.numbers import StepNumbers
from lazytpu.ir.sharding import Sharding, Spec
from lazytpu.lowering.program import Interface
from lazytpu.padding.buckets import Padding
from lazytpu.padding.notes import PaddingNote
from lazytpu.runtime import buffers, executables, memory
from lazytpu.runtime.code import Code
from lazytpu.tape.step import OutputSpec, Step


@dataclass(eq=False)
class Artifact:
    """Code, and what is known of it once it is compiled. A padded one serves many programs."""

    code: Code
    footprint: memory.Footprint | None = None
    shardings: list[Sharding] = field(default_factory=list)
    wrappers: list[Any] = field(default_factory=list)
    flags: dict[bool, buffers.Buffer] = field(default_factory=dict)
    """For a gated program's argument, when the host knows its value."""
    runs_waited: int = 0
    """How often a step that it could serve has run in pieces."""

    @functools.cached_property
    def key(self) -> str:
        return executables.key_of(self.code)


@dataclass(eq=False)
class Program:
    entries: list[Any]
    """Those of the recording that it is for."""
    out_spec: OutputSpec
    interface: Interface
    artifact: Artifact
    padding: Padding | None = None
    note: PaddingNote | None = None
    """For the diagnostics, if its sizes have been seen to change."""

    def serves(self, numbers: StepNumbers) -> bool:
        """Whether it suits these numbers, and has no kernel that has been refused since."""
        is_stale = attention.refused and attention.refused.intersection(self.artifact.code.kernels)
        return not is_stale and self.interface.assumptions.hold(numbers)

    def least_new_bytes(self) -> int:
        """What the outputs that replace no input take on one device, if all are split."""
        pairs = zip(self.interface.results, self.out_spec.donors, strict=False)
        ways = self.interface.partitioning.device_count if self.interface.partitioning else 1
        return sum(type_.nbytes for type_, donor in pairs if donor is None) // ways

    def note_shardings(self, specs: Sequence[Spec]) -> None:
        """Fills in the outputs' shardings that were left to the compiler."""
        partitioning, types = self.interface.partitioning, self.interface.results
        assert partitioning is not None

        def chosen(position: int) -> Sharding:
            spec, rank = specs[position] if specs else (), len(types[position].shape)
            return Sharding(
                partitioning.mesh, spec + ((),) * (rank - len(spec)) if any(spec) else ()
            )

        self.artifact.shardings = [
            known or chosen(i) for i, known in enumerate(partitioning.outputs)
        ]

    def prepare_results(self, places: Sequence[Any] | None = None) -> None:
        """`places` has JAX's sharding for each result, if they are on a mesh."""
        types = self.interface.results
        self.artifact.wrappers = [
            buffers.wrapper(type_.shape, str(type_.dtype).removeprefix("torch."), place)
            for type_, place in zip(types, places or [None] * len(types), strict=True)
        ]

    def launch_of(self, step: Step, cause: str, is_new: bool = False, seconds: float = 0) -> Launch:
        # The step's own entries are equal, and can now die young.
        recording = Recording(self.entries, step.recording.numbers, step.recording.sources)
        program = self.out_spec, self.interface, self.artifact.code, self.artifact.shardings
        written = list(map(weakref.ref, step.destinations))
        return Launch(
            recording,
            *program,
            cause,
            source.here(),
            is_new,
            seconds,
            step.owners,
            written,
            self.note,
            savings=(step.whole or step).savings,
        )
