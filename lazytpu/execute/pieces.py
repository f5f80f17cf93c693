"""Runs a step as the pieces of a plan. To the rest of the runtime it is still one step.

All pieces are compiled before the first is launched, so a refusal finds every storage untouched.
"""

from __future__ import annotations

import dataclasses
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from lazytpu import interrupts
from lazytpu.diagnostics import journal
from lazytpu.errors import ExecutionError
from lazytpu.execute import in_flight, profiling, programs
from lazytpu.execute.chains import Chain, Part
from lazytpu.execute.flights import Flight
from lazytpu.execute.program import Artifact, Program
from lazytpu.ir import Node, Recording, source
from lazytpu.ir.numbers import Assumptions
from lazytpu.ir.sharding import Placement, Sharding, device_count
from lazytpu.lowering.context import Check
from lazytpu.lowering.program import Interface, LoweringError
from lazytpu.lowering.target import Target
from lazytpu.padding import resizing
from lazytpu.pieces.plans import Piece, Plan
from lazytpu.runtime import client, executables, memory, meshes
from lazytpu.tape.sharded import ShardedBuffer
from lazytpu.tape.step import Step
from lazytpu.tape.tape import state

if TYPE_CHECKING:
    from lazytpu.execute.one_device import Run


class InPieces:
    """One run. Making it finds each piece's program, from stand-ins for what earlier ones make."""

    def __init__(self, step: Step, plan: Plan, target: Target, outlook: str) -> None:
        self._step, self._plan, self._target, self._outlook = step, plan, target, outlook
        self._executables: dict[Artifact, executables.Executable] = {}
        self._new: list[Program] = []
        self._parts: list[Part] = []
        self._found: dict[Hashable, tuple[Program, Sequence[int]]] = {}
        #: The step's numbers that differ among ranks, by node.
        self._dynamic: dict[int, list[int]] = {}
        for value, index in programs.entry_of(step, target).dynamic if target.ranks else ():
            self._dynamic.setdefault(value, []).append(index)
        held = dict(step.inputs)
        for piece in plan.pieces:
            self._parts.append(part := self._part(piece, held))
            if part.program.interface.partitioning or part.program.padding:
                held.update(self._stand_ins(part))
        self.programs = [part.program for part in self._parts]

    def _part(self, piece: Piece, held: dict[int, Any]) -> Part:
        plan, pattern = self._plan, piece.pattern
        numbers = plan.numbers(piece, self._step.recording.numbers)
        inputs = dict(zip(pattern.inputs, map(held.get, piece.function.inputs), strict=True))
        out_spec = pattern.out_spec
        if plan.mesh:
            out_spec = dataclasses.replace(out_spec, placement=self._placement(piece, inputs))
        recording = Recording(pattern.entries, numbers, {})
        step = Step(recording, out_spec, inputs, {}, (), whole=self._step, memo=pattern.memo)
        step.variant = pattern.variant
        # Padding counts steps, so equal pieces ask for their program once.
        key = pattern, out_spec.placement, *map(resizing.padded_to, inputs.values())
        found = self._found.get(key)
        if found is None or not found[0].interface.assumptions.hold(numbers):
            found = self._found[key] = self._find(piece, step)
        return Part(piece, step, *found)

    def _find(self, piece: Piece, step: Step) -> tuple[Program, Sequence[int]]:
        entry = programs.entry_of(step, self._target)
        known = piece.own.keys() & self._dynamic.keys()
        slots = ((piece.own[value], index) for value in known for index in self._dynamic[value])
        entry.dynamic = entry.dynamic.union(piece.pattern.dynamic, slots)
        try:
            return programs.find(step, self._target, entry)
        except LoweringError as error:
            error.node = self._plan.origin(piece, error.node.value)
            raise

    def _placement(self, piece: Piece, inputs: dict[int, Any]) -> Placement:
        """A piece that reads nothing sharded runs on the mesh too, as it would in one program."""
        given = tuple(
            (x, held.sharding) for x, held in inputs.items() if type(held) is ShardedBuffer
        )
        marks = [None if given else Sharding(self._plan.mesh)] * len(piece.pattern.out_spec.outputs)
        for position, value in piece.outputs:
            marks[position] = self._plan.shardings.get(value, marks[position])
        return Placement(given, tuple(marks))

    def _stand_ins(self, part: Part) -> Iterator[tuple[int, Any]]:
        """They have no values, but the padding and the sharding that the buffers will have."""
        program, artifact = part.program, part.program.artifact
        if (partitioning := program.interface.partitioning) and not artifact.shardings:
            is_known, mesh = all(partitioning.outputs), partitioning.program_mesh
            program.note_shardings(() if is_known else meshes.output_specs(self._load(part), mesh))
        for position, value in part.piece.outputs:
            made: Any = program.interface.results[part.positions[position]]
            if partitioning:
                made = ShardedBuffer(None, artifact.shardings[part.positions[position]], made.shape)
            yield value, resizing.with_true_shape(made, self._plan.function.types[value].shape)

    def _load(self, part: Part) -> executables.Executable:
        if (artifact := part.program.artifact) not in self._executables:
            try:
                executable, was_loaded = executables.get(artifact.key, artifact.code)
            except executables.RefusedError as refusal:
                raise self._refused(part, refusal) from None
            artifact.footprint = artifact.footprint or memory.Footprint.of(executable)
            self._executables[artifact] = executable
            self._new += [part.program] * (not was_loaded)
        return self._executables[artifact]

    def _refused(self, part: Part, refusal: executables.RefusedError) -> programs.StepRefusedError:
        error = programs.StepRefusedError(part.step, part.program, refusal)
        error.origin = lambda node: self._plan.origin(part.piece, node.value)
        return error

    def compile(self) -> None:
        distinct = {part.program.artifact: part for part in reversed(self._parts)}
        unknown = [part for artifact, part in distinct.items() if artifact.footprint is None]
        if unknown:  # a step whose results alone are too large needs no compile
            self._require_room(Program.least_new_bytes)
        for part in sorted(unknown, key=lambda part: -len(part.program.artifact.code.text)):
            executables.prefetch(part.program.artifact.key, part.program.artifact.code)
        for part in distinct.values():
            self._load(part)
        self._require_room(lambda program: sum(program.artifact.footprint or ()))

    def _require_room(self, bytes_of: Callable[[Program], int]) -> None:
        """For the most that the pieces hold at once, besides the step's inputs."""
        if not client.get().memory_limit():
            return
        live, sizes, peaks = 0, dict[int, int](), []
        types, ways = self._plan.function.types, device_count(self._plan.mesh)
        for piece, step, program, _ in self._parts:
            peaks.append(live + bytes_of(program))
            for position, value in piece.outputs:
                if step.out_spec.donors[position] is None:
                    live += sizes.setdefault(value, types[value].nbytes // ways)
            live -= sum(sizes.pop(x, 0) for x in piece.dying if x not in piece.donated)
        try:
            in_flight.require_room(max(peaks))
        except executables.RefusedError as refusal:
            error = self._refused(self._parts[peaks.index(max(peaks))], refusal)
            error.needed = max(peaks)
            raise error from None

    def launch(self, prepare: Callable[[Step, Program], Run], cause: str, start: float) -> None:
        step, interface = self._step, self._interface()
        may_inherit = step.is_checked or interface.is_gated
        causes = in_flight.causes_of(step, interface.sources) if may_inherit else []
        launch = self._launch_record(interface, cause, time.perf_counter() - start)
        chain = Chain(step, causes)

        def launch_up_to(stop: int | None) -> None:
            for part in self._parts[chain.launched : stop]:
                profiling.label_next(step, launch, part.program, (self._plan, part.piece))
                chain.launch(part, prepare, self._executables[part.program.artifact])

        def finish() -> None:
            """It can be called again if it is interrupted."""
            launch_up_to(None)
            in_flight.add(Flight(step, launch, chain.results(), causes, chain.place))
            state.commit(step, map(chain.held.__getitem__, self._plan.function.outputs))

        # Until a piece donates an input or has a collective, Ctrl-C leaves the step pending.
        is_final = [x.piece.donates_an_input or x.program.artifact.code.ranks for x in self._parts]
        try:
            launch_up_to(next((i for i, x in enumerate(is_final) if x), None))
            with interrupts.deferred():
                try:
                    finish()
                except BaseException as error:  # as from a signal that does not wait
                    if not chain.has_donated and chain.launched < len(self._parts):
                        raise
                    self._finish_or_lose(finish)
                    if not isinstance(error, executables.RefusedError):
                        raise
        except executables.RefusedError as refusal:
            raise self._refused(self._parts[chain.launched], refusal) from None
        journal.launched(launch)

    def _finish_or_lose(self, finish: Callable[[], None]) -> None:
        """Once an input has been donated there is no way back."""
        try:
            in_flight.wait()
            finish()
        except Exception as error:
            lost = ExecutionError(f"the step failed between two of its pieces: {error}")
            state.commit(self._step, [lost] * len(self._step.out_spec.outputs))
            raise lost from error

    def _interface(self) -> Interface:
        """That of the one program that the pieces stand for, as far as errors need it."""
        checks: list[Check] = []
        for part in self._parts:
            for check in part.program.interface.checks:
                node: Node = self._plan.origin(part.piece, check.node)
                checks.append(dataclasses.replace(check, node=node.value, op_name=node.op.name))
        is_gated = any(program.interface.is_gated for program in self.programs)
        inputs, sources = self._plan.function.inputs, self._plan.sources
        return Interface(inputs, (), (*checks,), Assumptions(), None, (), False, is_gated, sources)

    def _launch_record(self, interface: Interface, cause: str, seconds: float) -> journal.Launch:
        step, notes = self._step, [x.note for x in self._new or self.programs if x.note]
        note = max(notes, key=lambda x: (bool(x.obstacle), bool(x.values)), default=None)
        recording = Recording(
            step.recording.entries, step.recording.numbers, step.recording.sources
        )
        pieces = journal.Pieces(self._plan.summary, self._outlook)
        written = list(map(weakref.ref, step.destinations))
        return journal.Launch(
            recording,
            step.out_spec,
            interface,
            None,
            (),
            cause,
            source.here(),
            bool(self._new),
            seconds,
            step.owners,
            written,
            note and note._replace(obstacle_at=None),
            pieces,
            step.savings,
        )
