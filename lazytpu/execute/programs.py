"""Finds the program for a step: the cache in front of lowering."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lazytpu import counters, settings
from lazytpu.diagnostics.journal import Launch
from lazytpu.ir import Recording, source
from lazytpu.ir.instructions import Module
from lazytpu.ir.numbers import Slot
from lazytpu.ir.sharding import Sharding, Spec
from lazytpu.lowering.program import Interface, lower
from lazytpu.lowering.target import Target
from lazytpu.lru import LRU
from lazytpu.passes import pipeline
from lazytpu.runtime import buffers, executables, memory
from lazytpu.runtime.code import Code
from lazytpu.tape.step import Demand, Output, Step

_PROGRAMS_PER_RECORDING = 16
_SPARE_OUTPUT_BYTES = 2**20


@dataclass(eq=False)
class Program:
    """A step's code, and how to call it. It holds no buffer and no run's numbers."""

    entries: list[Any]
    """Those of the recording that it was lowered from."""
    demand: Demand
    interface: Interface
    code: Code
    #: These three are known once it has been compiled.
    footprint: memory.Footprint | None = None
    shardings: list[Sharding] = field(default_factory=list)
    wrappers: list[Any] = field(default_factory=list)

    @functools.cached_property
    def key(self) -> str:
        return executables.key_of(self.code)

    def least_new_bytes(self) -> int:
        """What the outputs that replace no input take on one device, if all are split."""
        pairs = zip(self.interface.results, self.demand.donors, strict=False)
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

        self.shardings = [known or chosen(i) for i, known in enumerate(partitioning.outputs)]

    def prepare_results(self, places: Sequence[Any] | None = None) -> None:
        """`places` has JAX's sharding for each result, if they are on a mesh."""
        types = self.interface.results
        self.wrappers = [
            buffers.wrapper(type_.shape, str(type_.dtype).removeprefix("torch."), place)
            for type_, place in zip(types, places or [None] * len(types), strict=True)
        ]

    def launch_of(self, step: Step, cause: str, is_new: bool = False, seconds: float = 0) -> Launch:
        # The step's own entries are equal, and can now die young.
        recording = Recording(self.entries, step.recording.numbers, step.recording.sources)
        program = self.demand, self.interface, self.code, self.shardings
        written = list(map(weakref.ref, step.destinations))
        return Launch(
            recording, *program, cause, source.here(), is_new, seconds, step.owners, written
        )


class StepRefusedError(Exception):
    """XLA would not compile a step's program, or the device has no room for it."""

    def __init__(self, step: Step, program: Program, refusal: executables.RefusedError) -> None:
        super().__init__(str(refusal))
        self.recording, self.program = step.recording, program
        self.out_of_memory = refusal.out_of_memory


@dataclass
class _Entry:
    """The programs for one recording. They differ in their outputs or in what they assume."""

    programs: list[Program] = field(default_factory=list)
    moving: frozenset[Slot] = frozenset()

    def moving_after(self, recording: Recording) -> frozenset[Slot]:
        moved = (
            program.interface.assumptions.moved(recording.numbers) for program in self.programs
        )
        return self.moving.union(*moved)


_cache: LRU[_Entry] = LRU(capacity=256)


def find(step: Step, target: Target) -> tuple[Program, Sequence[int]]:
    """The program, and the position among its results of each output asked for."""
    recording, demand = step.recording, step.demand
    key = (target, *recording.entries)
    entry = _cache.get(key)
    if entry is None:
        _cache.put(key, entry := _Entry())
    found = _best(entry.programs, recording, demand)
    if found is not None:
        if settings.checks_itself("keys"):
            _lower_again(found[0], recording, target)
        return found
    entry.moving = entry.moving_after(recording)
    program = build(recording, demand, target, entry.moving)
    entry.programs = [program, *entry.programs[: _PROGRAMS_PER_RECORDING - 1]]
    return program, range(len(demand.outputs))


def _best(
    programs: Sequence[Program], recording: Recording, demand: Demand
) -> tuple[Program, Sequence[int]] | None:
    spare = None
    for program in programs:
        if program.interface.assumptions.hold(recording.numbers):
            if program.demand == demand:
                return program, range(len(demand.outputs))
            positions = _positions_within(program.demand, demand, recording)
            spare = spare or (None if positions is None else (program, positions))
    return spare


def _lower_again(cached: Program, recording: Recording, target: Target) -> None:
    fresh = build(recording, cached.demand, target, cached.interface.assumptions.moving)
    if fresh.code != cached.code:
        raise AssertionError(
            f"the key leaves out something that changes the text.\nCached:\n{cached.code.text}"
            f"Lowered again:\n{fresh.code.text}"
        )


def discard(program: Program, target: Target) -> None:
    """For one that was refused, lest a smaller step reuse it."""
    entry = _cache.entries.get((target, *program.entries), _Entry())
    entry.programs = [known for known in entry.programs if known is not program]


def forget() -> None:
    _cache.entries.clear()


def moving_slots(recording: Recording, target: Target) -> frozenset[Slot]:
    """The numbers that `find` would treat as changing. It leaves the cache as it is."""
    return _cache.entries.get((target, *recording.entries), _Entry()).moving_after(recording)


def build(
    recording: Recording, demand: Demand, target: Target, moving: frozenset[Slot] = frozenset()
) -> Program:
    with counters.timed("lowering"):
        module, interface = lower_step(recording, demand, target, moving)
        return Program(list(recording.entries), demand, interface, pipeline.to_code(module))


def lower_step(
    recording: Recording, demand: Demand, target: Target, moving: frozenset[Slot]
) -> tuple[Module, Interface]:
    graph = recording.graph(demand.outputs, demand.checks)
    return lower(graph, target, demand.donors, moving, demand.placement)


def _positions_within(known: Demand, wanted: Demand, recording: Recording) -> list[int] | None:
    """Where a known program has the wanted outputs, if it has only a little more besides.

    A tensor in a reference cycle lives until the garbage collector runs. This keeps the timing of
    that from costing a compile.
    """
    free: dict[Output, list[int]] = {}
    for position, pair in enumerate(known.described_outputs()):
        free.setdefault(pair, []).append(position)
    positions = []
    for pair in wanted.described_outputs():
        if not free.get(pair):
            return None
        positions.append(free[pair].pop())
    spare = [pair for pair, left in free.items() if left]
    if known.checks != wanted.checks or any(donor is not None for _, donor, _ in spare):
        return None
    if known.sharded_inputs() != wanted.sharded_inputs():
        return None
    spare_bytes = sum(recording.type_of(output).nbytes for output, _, _ in spare)
    return positions if spare_bytes <= _SPARE_OUTPUT_BYTES else None
