"""Finds the program for a step: the cache in front of lowering."""

import dataclasses
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lazytpu import collector, counters, settings
from lazytpu.execute.program import Artifact, Program
from lazytpu.ir import Node, Recording
from lazytpu.ir.collectives import COLLECTIVE
from lazytpu.ir.function import Updates
from lazytpu.ir.instructions import Module
from lazytpu.ir.numbers import Slot
from lazytpu.lowering.program import Interface, lower
from lazytpu.lowering.target import Target
from lazytpu.lru import LRU
from lazytpu.memory import history
from lazytpu.padding import loops, resizing
from lazytpu.padding.buckets import Bucket, Padding
from lazytpu.passes import pipeline
from lazytpu.pieces import schedules
from lazytpu.pieces.schedules import Schedule
from lazytpu.runtime import buffers, executables
from lazytpu.tape.step import Output, OutputSpec, Step

_PROGRAMS_PER_RECORDING = 16
_SPARE_OUTPUT_BYTES = 2**20


class StepRefusedError(Exception):
    """XLA would not compile a step's program, or the device has no room for it."""

    def __init__(self, step: Step, program: Program, refusal: executables.RefusedError) -> None:
        super().__init__(str(refusal))
        self.recording, self.program = step.recording, program
        self.out_of_memory = refusal.out_of_memory
        #: The bytes that a run would take besides its inputs, if that is known.
        self.needed = sum(program.artifact.footprint or ())
        #: For the program of a piece, the step's node behind each of its own.
        self.origin: Callable[[Node], Node] = lambda node: node


@dataclass(eq=False)
class Entry:
    """The programs for one recording. They differ in their outputs or in what they assume."""

    programs: list[Program] = field(default_factory=list)
    dynamic: frozenset[Slot] = frozenset()
    stays_exact: bool = False
    """Whether its exact programs stay, even for inputs that have padding."""
    schedule: Schedule | None = None
    """For a whole step, once a barrier has launched it."""
    fits: dict[Hashable, Any] = field(default_factory=dict)
    """The plan that makes its steps fit, or `None`, by their outputs and the limit."""

    def dynamic_after(self, recording: Recording) -> frozenset[Slot]:
        moved = (
            program.interface.assumptions.moved(recording.numbers) for program in self.programs
        )
        return self.dynamic.union(*moved)


_cache: LRU[Entry] = LRU(capacity=256)
_artifacts: weakref.WeakKeyDictionary[Bucket, Artifact] = weakref.WeakKeyDictionary()
#: Whether each of the last steps was padded. After one, a new size is no last short batch.
_were_padded: deque[bool] = deque(maxlen=8)


def entry_of(step: Step, target: Target) -> Entry:
    entry = step.memo.get(target) if step.memo else None
    if entry is None and (entry := _cache.get(key := (target, *step.recording.entries))) is None:
        _cache.put(key, entry := Entry())
    if step.memo is not None:
        step.memo[target] = entry
    return entry


def find(
    step: Step, target: Target, entry: Entry | None = None, may_pad: bool = True
) -> tuple[Program, Sequence[int]]:
    """The program, and the position among its results of each output asked for."""
    recording, out_spec, entry = step.recording, step.out_spec, entry or entry_of(step, target)
    found = _best(entry.programs, recording, out_spec)
    program = None
    if found is not None:
        program = _reviewed(found[0], entry, step, target)
        if program is found[0]:
            if settings.checks_itself("keys"):
                _lower_again(program, step, target)
            _were_padded.append(program.padding is not None)
            return found
    program = program or _new_program(entry, step, target, may_pad)
    _were_padded.append(program.padding is not None)
    if program.padding:
        program.padding.choice.series.note_run(program.padding.choice)
    entry.programs = [program, *entry.programs[: _PROGRAMS_PER_RECORDING - 1]]
    return program, range(len(out_spec.outputs))


def _reviewed(cached: Program, entry: Entry, step: Step, target: Target) -> Program | None:
    """The cached program, a better one, or None if the choice must be made again."""
    if cached.padding is None:
        held = (
            ()
            if entry.stays_exact or buffers.are_plain(step.inputs.values())
            else step.inputs.values()
        )
        if not any(map(resizing.padded_to, held)):
            return cached
        entry.stays_exact = True
        padding = loops.existing_program_for(step, target)
        return _padded(step, padding) if padding else cached
    choice = cached.padding.choice
    series = choice.series
    gives_up = series.gives_up(choice, step) and not settings.checks_itself("padding")
    if gives_up or not settings.pads():
        entry.programs.remove(cached)
        entry.stays_exact = True
        return build(step.recording, step.out_spec, target, entry.dynamic)
    if series.is_outdated(choice, step):
        entry.programs.remove(cached)
        return None
    series.note_run(choice)
    return cached


def _new_program(entry: Entry, step: Step, target: Target, may_pad: bool) -> Program:
    entry.dynamic = entry.dynamic_after(step.recording)
    may_pad = may_pad and not target.ranks
    padded = loops.program_for(step, target, any(_were_padded)) if may_pad else None
    if isinstance(padded, Padding):
        return _padded(step, padded)
    program = build(step.recording, step.out_spec, target, entry.dynamic)
    program.note = padded
    return program


def _padded(step: Step, padding: Padding) -> Program:
    bucket, entries = padding.choice.bucket, list(step.recording.entries)
    artifact = _artifacts.setdefault(bucket, Artifact(bucket.code))
    return Program(entries, step.out_spec, padding.interface, artifact, padding, padding.note)


def _best(
    programs: Sequence[Program], recording: Recording, out_spec: OutputSpec
) -> tuple[Program, Sequence[int]] | None:
    spare = None
    for program in programs:
        if program.serves(recording.numbers):
            if program.out_spec is out_spec or program.out_spec == out_spec:
                program.out_spec = out_spec  # a replay passes the same one each time
                return program, range(len(out_spec.outputs))
            positions = _positions_within(program.out_spec, out_spec, recording)
            spare = spare or (None if positions is None else (program, positions))
    return spare


def _lower_again(cached: Program, step: Step, target: Target) -> None:
    if cached.padding:
        return loops.check_match(cached.padding, cached.out_spec, step)
    fresh = build(step.recording, cached.out_spec, target, cached.interface.assumptions.dynamic)
    if fresh.artifact.code != cached.artifact.code:
        raise AssertionError(
            f"the key leaves out something that changes the text.\n"
            f"Cached:\n{cached.artifact.code.text}Lowered again:\n{fresh.artifact.code.text}"
        )


def discard(program: Program, target: Target) -> None:
    """For one that was refused, lest a smaller step reuse it."""
    entry = _cache.entries.get((target, *program.entries), Entry())
    entry.programs = [known for known in entry.programs if known is not program]


def forget() -> None:
    _were_padded.clear()
    _cache.entries.clear()
    loops.forget()
    schedules.forget()
    history.forget()


def dynamic_slots(recording: Recording, target: Target) -> frozenset[Slot]:
    """The numbers that `find` would treat as changing. It leaves the cache as it is."""
    return _cache.entries.get((target, *recording.entries), Entry()).dynamic_after(recording)


def build(
    recording: Recording,
    out_spec: OutputSpec,
    target: Target,
    dynamic: frozenset[Slot] = frozenset(),
) -> Program:
    # Instructions live until they are printed, and scanning them takes a fifth of the time.
    with counters.timed("lowering"), collector.paused():
        module, interface = lower_step(recording, out_spec, target, dynamic)
        artifact = Artifact(pipeline.to_code(module))
    if target.ranks and has_collectives(recording, out_spec):
        code = dataclasses.replace(artifact.code, ranks=target.ranks)
        artifact = Artifact(code, wrappers=[buffers.own_replica] * len(interface.results))
    return Program(list(recording.entries), out_spec, interface, artifact)


def has_collectives(recording: Recording, out_spec: OutputSpec) -> bool:
    return any(recording.entries[x][0].target == COLLECTIVE for x in out_spec.checks)


def lower_step(
    recording: Recording, out_spec: OutputSpec, target: Target, dynamic: frozenset[Slot]
) -> tuple[Module, Interface]:
    graph = recording.function(out_spec.outputs, out_spec.checks, out_spec.updates)
    return lower(graph, target, out_spec.donors, dynamic, out_spec.placement)


def _gates_all(known: Updates | None, wanted: Updates | None) -> bool:
    """Whether each wanted update is a known one, or several of them in a row."""
    if known is None or wanted is None:
        return wanted is None
    olds = {new: old for old, new in known}
    for old, new in wanted:
        while new > old and new in olds:
            new = olds[new]
        if new != old:
            return False
    return True


def _positions_within(
    known: OutputSpec, wanted: OutputSpec, recording: Recording
) -> list[int] | None:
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
    if not _gates_all(known.updates, wanted.updates):
        return None
    spare_bytes = sum(recording.type_of(output).nbytes for output, _, _ in spare)
    return positions if spare_bytes <= _SPARE_OUTPUT_BYTES else None
