"""Runs a step as the pieces of a plan. To the rest of the runtime it is still one step.

All pieces are compiled before the first is launched, so a refusal finds every storage untouched.
"""

from __future__ import annotations

import dataclasses
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lazytpu import interrupts
from lazytpu.diagnostics import journal
from lazytpu.errors import ExecutionError
from lazytpu.execute import in_flight, programs
from lazytpu.execute.flights import Flight
from lazytpu.execute.program import Artifact, Program
from lazytpu.ir import Node, Recording, source
from lazytpu.ir.numbers import Assumptions
from lazytpu.ir.sharding import Placement, Sharding
from lazytpu.lowering.context import Check
from lazytpu.lowering.program import Interface, LoweringError
from lazytpu.lowering.target import Target
from lazytpu.padding import resizing
from lazytpu.pieces.plans import Piece, Plan
from lazytpu.runtime import buffers, client, executables, memory, meshes
from lazytpu.tape import sharded
from lazytpu.tape.sharded import ShardedBuffer
from lazytpu.tape.step import Step
from lazytpu.tape.tape import state

if TYPE_CHECKING:
    from lazytpu.execute.one_device import Run

#: A launch takes its memory at once. So pieces wait for their turn once this much is queued.
_MOST_QUEUED_BYTES = 2**23


class _Part(NamedTuple):
    piece: Piece
    step: Step
    program: Program
    positions: Sequence[int]
    """Those of the pattern's outputs among the program's."""


class InPieces:
    """One run. Making it finds each piece's program, from stand-ins for what earlier ones make."""

    def __init__(self, step: Step, plan: Plan, target: Target, outlook: str) -> None:
        self._step, self._plan, self._target, self._outlook = step, plan, target, outlook
        self._executables: dict[Artifact, executables.Executable] = {}
        self._new: list[Program] = []
        self._parts: list[_Part] = []
        #: The step's numbers that are known to change, by node.
        self._dynamic: dict[int, list[int]] = {}
        for value, index in programs.entry_of(step, target).moving if target.ranks else ():
            self._dynamic.setdefault(value, []).append(index)
        held = dict(step.inputs)
        for piece in plan.pieces:
            self._parts.append(part := self._part(piece, held))
            if part.program.interface.partitioning or part.program.padding:
                held.update(self._stand_ins(part))
        self.programs = [part.program for part in self._parts]

    def _part(self, piece: Piece, held: dict[int, Any]) -> _Part:
        plan, pattern = self._plan, piece.pattern
        numbers = plan.numbers(piece, self._step.recording.numbers)
        inputs = dict(zip(pattern.inputs, map(held.get, piece.function.inputs), strict=True))
        demand = pattern.demand
        if plan.mesh:
            demand = dataclasses.replace(demand, placement=self._placement(piece, inputs))
        recording = Recording(pattern.entries, numbers, {})
        step = Step(recording, demand, inputs, {}, (), whole=self._step, memo=pattern.memo)
        step.variant = pattern.variant
        entry = programs.entry_of(step, self._target)
        entry.moving |= pattern.dynamic
        if self._dynamic:
            entry.moving |= {
                (piece.own[x], i)
                for x in piece.own.keys() & self._dynamic.keys()
                for i in self._dynamic[x]
            }
        try:
            return _Part(piece, step, *programs.find(step, self._target, entry))
        except LoweringError as error:
            error.node = plan.origin(piece, error.node.value)
            raise

    def _placement(self, piece: Piece, inputs: dict[int, Any]) -> Placement:
        """A piece that reads nothing sharded runs on the mesh too, as it would in one program."""
        given = tuple(
            (x, held.sharding) for x, held in inputs.items() if type(held) is ShardedBuffer
        )
        marks = [None if given else Sharding(self._plan.mesh)] * len(piece.pattern.demand.outputs)
        for position, value in piece.outputs:
            marks[position] = self._plan.shardings.get(value, marks[position])
        return Placement(given, tuple(marks))

    def _stand_ins(self, part: _Part) -> Iterator[tuple[int, Any]]:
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

    def _load(self, part: _Part) -> executables.Executable:
        if (artifact := part.program.artifact) not in self._executables:
            try:
                executable, was_loaded = executables.get(artifact.key, artifact.code)
            except executables.RefusedError as refusal:
                raise self._refused(part, refusal) from None
            artifact.footprint = artifact.footprint or memory.Footprint.of(executable)
            self._executables[artifact] = executable
            self._new += [part.program] * (not was_loaded)
        return self._executables[artifact]

    def _refused(self, part: _Part, refusal: executables.RefusedError) -> Exception:
        error = programs.StepRefusedError(part.step, part.program, refusal)
        error.origin = lambda node: self._plan.origin(part.piece, node.value)
        return error

    def compile(self) -> None:
        distinct = {part.program.artifact: part for part in reversed(self._parts)}
        unknown = [part for artifact, part in distinct.items() if artifact.footprint is None]
        self._require_room(lambda part: (part.program.least_new_bytes(), 0), bool(unknown))
        for part in sorted(unknown, key=lambda part: -len(part.program.artifact.code.text)):
            executables.prefetch(part.program.artifact.key, part.program.artifact.code)
        for part in distinct.values():
            self._load(part)
        self._require_room(lambda part: part.program.artifact.footprint, True)

    def _require_room(self, footprint: Callable[[_Part], Any], is_needed: bool) -> None:
        """For the most that the pieces hold at once, besides the step's inputs."""
        if not (is_needed and client.get().memory_limit()):
            return
        live, sizes, types = 0, dict[int, int](), self._plan.function.types
        peaks = []
        for part in self._parts:
            peaks.append(live + sum(footprint(part)))
            partitioning, donors = part.program.interface.partitioning, part.step.demand.donors
            for position, value in part.piece.outputs:
                if donors[position] is None:
                    sizes[value] = types[value].nbytes // (
                        partitioning.device_count if partitioning else 1
                    )
                    live += sizes[value]
            live -= sum(
                sizes.pop(value, 0) for value in part.piece.dying if value not in part.piece.donated
            )
        try:
            in_flight.require_room(max(peaks))
        except executables.RefusedError as refusal:
            raise self._refused(self._parts[peaks.index(max(peaks))], refusal) from None

    def launch(self, prepare: Callable[[Step, Program], Run], cause: str, start: float) -> None:
        step, interface = self._step, self._interface()
        may_inherit = step.is_checked or interface.is_gated
        causes = in_flight.causes_of(step, interface.sources) if may_inherit else []
        launch = self._launch_record(interface, cause, time.perf_counter() - start)
        chain = _Chain(step, causes)

        def finish() -> None:
            """It can be called again if it is interrupted."""
            for part in self._parts[chain.launched :]:
                chain.launch(part, prepare, self._executables[part.program.artifact])
            results = [chain.flag, _Statuses(chain.statuses, chain.gated)]
            in_flight.add(Flight(step, launch, results, causes, chain.place))
            state.commit(step, map(chain.held.__getitem__, self._plan.function.outputs))

        with interrupts.deferred():
            try:
                finish()
            except BaseException as error:  # as from a signal that does not wait
                refusal = error if isinstance(error, executables.RefusedError) else None
                if chain.has_donated or chain.launched == len(self._parts):
                    self._finish_or_lose(finish)
                elif refusal:
                    raise self._refused(self._parts[chain.launched], refusal) from None
                if not refusal:
                    raise
        journal.launched(launch)

    def _finish_or_lose(self, finish: Callable[[], None]) -> None:
        """Once an input has been donated there is no way back."""
        try:
            in_flight.wait()
            finish()
        except Exception as error:
            lost = ExecutionError(f"the step failed between two of its pieces: {error}")
            state.commit(self._step, [lost] * len(self._step.demand.outputs))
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
            step.demand,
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
        )


class _Chain:
    """Launches pieces in turn, and hands on their results and the flag of a failed check."""

    def __init__(self, step: Step, causes: list[Flight]) -> None:
        self._step, self._causes = step, causes
        self.held = dict(step.inputs)
        self.launched, self.has_donated = 0, False
        self.flag: buffers.Buffer | None = None
        self.place: Any = None
        self.statuses: list[buffers.Buffer] = []
        self.gated: list[buffers.Buffer] = []
        self._queued: deque[tuple[buffers.Buffer, int]] = deque()
        self._started: tuple[Any, list[Any]] = None, []

    def launch(self, part: _Part, prepare: Callable[[Step, Program], Run], executable: Any) -> None:
        """It can be called again if it is interrupted."""
        piece, step, program, positions = part
        run, receipt = self._started
        if not receipt or run.step is not step:
            nbytes = sum(program.artifact.footprint or ())
            # On the CPU a collective could overtake an earlier one, in one rank and not in another.
            is_alone = program.artifact.code.ranks and client.get().platform == "cpu"
            self._wait_for_turn(math.inf if is_alone else nbytes)
            run, arguments = self._prepared(part, prepare, executable)
            self._started = run, receipt = run, []
            self.has_donated |= piece.donates_an_input
            executables.launch(executable, arguments, receipt)
        results = executables.results(receipt, program.artifact.wrappers)
        outputs = run.outputs(results)
        for value in piece.dying:
            self.held.pop(value, None)
        self.held.update([(value, outputs[positions[i]]) for i, value in piece.outputs])
        if not self.statuses or self.statuses[-1] is not results[-1]:
            self._queued.append((results[-1], sum(program.artifact.footprint or ())))
            if program.interface.is_gated:
                self.flag, self.place = results[-2], run.place
                self.gated.append(results[-1])
            self.statuses.append(results[-1])
        memory.gauge.allocate(program.artifact.footprint.results)  # type: ignore[union-attr]
        step.inputs.clear()
        self.launched, self._started = self.launched + 1, (None, [])

    def _wait_for_turn(self, nbytes: float) -> None:
        queued = self._queued
        while queued and (
            nbytes + sum(x for _, x in queued) > _MOST_QUEUED_BYTES or len(queued) > 16
        ):
            try:
                buffers.wait(queued.popleft()[0])
            except RuntimeError:  # the step's flight reports it
                queued.clear()

    def _prepared(
        self, part: _Part, prepare: Callable[[Step, Program], Run], executable: Any
    ) -> tuple[Run, list[Any]]:
        piece, step, program, _ = part
        values = dict(zip(piece.pattern.inputs, piece.function.inputs, strict=True))
        step.inputs.update({own: self.held[value] for own, value in values.items()})
        for own in piece.copied:
            (step.inputs[own],) = sharded.copies([self.held[values.pop(own)]])
        run = prepare(step, program)
        run.causes = self._causes if self.flag is None else []
        arguments = run.arguments(executable)
        if self.flag is not None and program.interface.is_gated:
            arguments[len(program.interface.inputs)] = self.flag
        for own, value in values.items():  # what was padded or replicated stays so
            if (buffer := step.inputs[own]) is not self.held[value]:
                self.held[value] = buffer
                if value in self._step.inputs:
                    self._step.replace_input(value, buffer)
        return run, arguments


class _Statuses(NamedTuple):
    """Reads as the status of the one program would."""

    all: list[buffers.Buffer]
    gated: list[buffers.Buffer]

    def is_ready(self) -> bool:
        return all(status.is_ready() for status in reversed(self.all))

    def block_until_ready(self) -> None:
        for status in self.all:
            status.block_until_ready()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """A gated status has its checks, and whether it inherited a failure or has any."""
        parts = [np.asarray(status) for status in self.gated]
        return np.concatenate([*(part[:-2] for part in parts), parts[0][-2:-1], parts[-1][-1:]])
