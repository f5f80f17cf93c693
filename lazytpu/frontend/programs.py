"""Finds the program for a step: the cache in front of lowering."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lazytpu import counters
from lazytpu.frontend import placed
from lazytpu.frontend.storage import Storage
from lazytpu.frontend.tape import Tape
from lazytpu.ir.numbers import Slot
from lazytpu.ir.sharding import Sharding
from lazytpu.lowering.partitioning import Placement
from lazytpu.lowering.program import Program, lower
from lazytpu.lowering.target import Target
from lazytpu.lru import LRU
from lazytpu.runtime import buffers, client, executables

_VARIANTS_PER_RECORDING = 16
_SPARE_OUTPUT_BYTES = 2**20

_Output = tuple[int, int | None, Sharding | None]
"""A value, its donor and its mark."""


@dataclass(frozen=True)
class Demand:
    """What a step must produce."""

    outputs: tuple[int, ...]
    donors: tuple[int | None, ...]
    """For each output, the input that it replaces and whose memory it may take."""
    checks: tuple[int, ...]
    placement: Placement | None = None

    @classmethod
    def of(cls, tape: Tape, storages: Sequence[Storage]) -> "Demand":
        outputs = tuple([storage.value for storage in storages])
        donors = tuple([storage.input for storage in storages])
        placement = placed.placement_of(tape, storages) if placed.modes.sharded else None
        return cls(outputs, donors, tuple(tape.checks), placement)

    def described_outputs(self) -> list[_Output]:
        marks = self.placement.outputs if self.placement else (None,) * len(self.outputs)
        return list(zip(self.outputs, self.donors, marks, strict=True))

    def placed_inputs(self) -> tuple[tuple[int, Sharding], ...]:
        return self.placement.inputs if self.placement else ()


@dataclass(frozen=True)
class Variant:
    demand: Demand
    program: Program
    key: str
    entries: list[Any] = field(compare=False, repr=False)
    """Those of the recording that it was lowered from."""
    shardings: list[Sharding] = field(default_factory=list, compare=False)
    """On a mesh, those of the outputs, once the program has been compiled."""
    wrappers: list[Any] = field(default_factory=list, compare=False)
    """For `executables.results`, once the program has been compiled."""

    def prepare_results(self, places: Sequence[Any] | None = None) -> None:
        """`places` has JAX's sharding for each result, if they are on a mesh."""
        types = self.program.results
        self.wrappers[:] = [
            buffers.wrapper(type_.shape, str(type_.dtype).removeprefix("torch."), place)
            for type_, place in zip(types, places or [None] * len(types), strict=True)
        ]


@dataclass
class _Family:
    """The programs for one recording. They differ in their outputs or in what they assume."""

    variants: list[Variant] = field(default_factory=list)
    moving: frozenset[Slot] = frozenset()


_families: LRU[_Family] = LRU(capacity=256)


def find(tape: Tape, demand: Demand) -> tuple[Variant, Sequence[int]]:
    """The program, and the position among its results of each output asked for."""
    key = tuple(tape.entries)
    family = _families.get(key)
    if family is None:
        _families.put(key, family := _Family())
    fitting = (variant for variant in family.variants if variant.program.fits(tape.numbers))
    spare = None
    for variant in fitting:
        if variant.demand == demand:
            return variant, range(len(demand.outputs))
        positions = _positions_within(variant.demand, demand, tape)
        spare = spare or (None if positions is None else (variant, positions))
    if spare:
        return spare

    for variant in family.variants:
        family.moving |= frozenset(variant.program.moved(tape.numbers))
    program = lower_demand(tape, demand, family.moving)
    variant = Variant(demand, program, executables.key_of(program.text), list(key))
    family.variants = [variant, *family.variants[: _VARIANTS_PER_RECORDING - 1]]
    return variant, range(len(demand.outputs))


def executable_of(tape: Tape, variant: Variant) -> tuple[executables.Executable, bool]:
    """As `executables.get`. A program that is refused is dropped, lest a smaller step reuse it."""
    try:
        return executables.get(variant.key, variant.program.text)
    except executables.RefusedError:
        family = _families.entries.get(tuple(tape.entries), _Family())
        family.variants = [known for known in family.variants if known is not variant]
        raise


def forget() -> None:
    _families.entries.clear()


def moving_slots(tape: Tape) -> frozenset[Slot]:
    """The numbers that `find` would treat as changing. It leaves the cache as it is."""
    family = _families.entries.get(tuple(tape.entries), _Family())
    return family.moving.union(*(v.program.moved(tape.numbers) for v in family.variants))


def lower_demand(tape: Tape, demand: Demand, moving: frozenset[Slot]) -> Program:
    with counters.timed("lowering"):
        graph = tape.graph(demand.outputs, demand.checks)
        types = graph.types()
        donations = {
            donor: position
            for position, (output, donor) in enumerate(
                zip(demand.outputs, demand.donors, strict=True)
            )
            if donor is not None and types.get(donor) == types[output]
        }
        return lower(
            graph,
            donations,
            moving,
            demand.placement,
            Target(client.get().platform, hosts=placed.host_count()),
        )


def _positions_within(known: Demand, wanted: Demand, tape: Tape) -> list[int] | None:
    """Where a known program has the wanted outputs, if it has only a little more besides.

    A tensor in a reference cycle lives until the garbage collector runs. This keeps the timing of
    that from costing a compile.
    """
    free: dict[_Output, list[int]] = {}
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
    if known.placed_inputs() != wanted.placed_inputs():
        return None
    spare_bytes = sum(tape.type_of(output).nbytes for output, _, _ in spare)
    return positions if spare_bytes <= _SPARE_OUTPUT_BYTES else None
