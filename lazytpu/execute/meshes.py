"""The executor for tensors that may be sharded over meshes, on one host or several."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from lazytpu.diagnostics import journal
from lazytpu.execute import agreement, programs, recovery
from lazytpu.execute.executor import Peeked
from lazytpu.execute.one_device import OneDevice, Run
from lazytpu.execute.program import Program
from lazytpu.ir.sharding import Sharding, device_count
from lazytpu.lowering.partitioning import Partitioning, SeveralMeshesError
from lazytpu.runtime import buffers, client, executables, job, meshes
from lazytpu.tape import sharded
from lazytpu.tape.sharded import ShardedBuffer
from lazytpu.tape.step import OutputSpec, Step
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state


class OnMeshes(OneDevice):
    shards = True

    def run(self, step: Step, cause: str, reading: Sequence[Storage] = ()) -> Peeked | None:
        pending = list(filter(state.tape.is_pending, reading))
        wanted = tuple([storage.value for storage in pending])
        own_work = functools.partial(self._launch_own_work, step, cause)
        try:
            try:
                recourse = agreement.Recourse(wanted, own_work)
                self.launch(step, cause, functools.partial(_prepare, recourse), reading)
            except SeveralMeshesError as one_mesh:
                prepare = functools.partial(_prepare, agreement.Recourse((), own_work))
                self.launch(step.part(one_mesh.positions, one_mesh.values), cause, prepare)
        except programs.StepRefusedError as refusal:
            _tell_other_hosts(refusal)
            raise
        except agreement.RetryError:
            if reading and not any(map(state.tape.is_pending, reading)):
                return {}
        except agreement.LoneReadError as request:
            results = self.peek(request.values)
            if request.values == wanted:
                return dict(zip(pending, results, strict=True))
        return None

    def run_beside_tape(self, step: Step) -> None:
        with contextlib.suppress(SeveralMeshesError):
            self.launch(step, journal.BARRIER, functools.partial(_prepare, agreement.NO_RECOURSE))

    def _launch_own_work(self, step: Step, cause: str) -> bool:
        """Runs what depends on no split tensor, and says whether there was any such work."""
        own = sharded.unsplit_values(step.recording, step.inputs)
        outputs = enumerate(step.out_spec.described_outputs())
        positions = [i for i, (value, _, mark) in outputs if value in own and not _is_split(mark)]
        part = step.part(positions, own)
        self.launch(part, cause, functools.partial(_prepare, agreement.NO_RECOURSE))
        return bool(positions or part.out_spec.checks)

    def peek(self, values: Sequence[int]) -> list[ShardedBuffer]:
        """Computes pending values on all hosts and leaves them pending, so all stay in step."""
        whole, nothing = state.tape.take(with_shardings=True), (None,) * len(values)
        if any(value >= len(whole.recording.entries) for value in values):
            _refuse_to_help()
        placement = whole.out_spec.placement and whole.out_spec.placement._replace(outputs=nothing)
        step = dataclasses.replace(
            whole, out_spec=OutputSpec(tuple(values), nothing, (), placement)
        )
        # Not through the cache of programs, whose answer depends on what this host has run before.
        program = programs.build(step.recording, step.out_spec, self.target)
        partitioning = program.interface.partitioning
        if partitioning is None or not partitioning.is_split:
            _refuse_to_help()
        run = _MeshRun(step, program, partitioning, agreement.NO_RECOURSE)
        executable, _ = executables.get(program.artifact.key, program.artifact.code)
        receipt: list[Any] = []
        executables.launch(executable, run.arguments(executable), receipt)
        return run.outputs(executables.results(receipt, program.artifact.wrappers))


def _tell_other_hosts(refusal: programs.StepRefusedError) -> None:
    """They wait to compare programs, and must run out of memory with this one."""
    partitioning = refusal.program.interface.partitioning
    is_shared = client.host_count() > 1 and partitioning is not None and partitioning.is_split
    if job.current and is_shared and recovery.is_out_of_memory(refusal):
        job.current.rendezvous.withdraw(tuple(range(job.current.count)), str(refusal))


def _is_split(mark: Sharding | None) -> bool:
    return mark is not None and mark.is_split


def _refuse_to_help() -> NoReturn:
    """The reader waits at the next meeting, and learns there that this host has no such graph."""
    agreement.check("", (), ())
    raise agreement.graphs_differ()


def _prepare(recourse: agreement.Recourse, step: Step, program: Program) -> Run:
    partitioning = program.interface.partitioning
    return _MeshRun(step, program, partitioning, recourse) if partitioning else Run(step, program)


class _MeshRun(Run):
    """Making it brings unmarked inputs onto the mesh."""

    def __init__(
        self, step: Step, program: Program, partitioning: Partitioning, recourse: agreement.Recourse
    ) -> None:
        super().__init__(step, program)
        self.partitioning, self.recourse = partitioning, recourse
        self.place = partitioning.program_mesh
        _replicate_unmarked(step, partitioning)
        self.held: list[ShardedBuffer] = self.inputs()
        self.arrays = self.numbers()
        self.is_shared = True
        if client.host_count() > 1 and not partitioning.is_split:
            agreed = [held.is_shared and held.claim is None for held in self.held]
            self.is_shared = bool(agreed) and all(agreed) and not program.interface.draws

    def put(self, array: np.ndarray) -> buffers.Buffer:
        grid = meshes.grid(self.partitioning.program_mesh)
        return grid.put([array] * len(grid.own), (), array.shape)

    def arguments(self, executable: executables.Executable) -> list[buffers.Buffer]:
        """Call it last: here the hosts meet, and then none may keep the others waiting."""
        program, grid = self.program, meshes.grid(self.partitioning.program_mesh)
        if not program.artifact.wrappers:
            program.note_shardings(meshes.output_specs(executable, self.partitioning.program_mesh))
            specs = [sharding.spec for sharding in program.artifact.shardings]
            specs += [()] * (len(program.interface.results) - len(specs))
            program.prepare_results([grid.place(spec) for spec in specs])
        if client.host_count() > 1 and self.partitioning.is_split:
            agreement.check(program.artifact.code.digest, self.held, self.arrays, self.recourse)
        inputs = [grid.adopt(held.array) for held in self.held]
        return [*inputs, *self.gate(), *map(self.put, self.arrays)]

    def outputs(self, results: Sequence[buffers.Buffer]) -> list[ShardedBuffer]:
        """The results but for the flag and the status."""
        program = self.program
        described = zip(
            results, program.artifact.shardings, program.interface.results, strict=False
        )
        return super().outputs(
            [
                ShardedBuffer(array, sharding, type_.shape, None, self.is_shared)
                for array, sharding, type_ in described
            ]
        )


def _replicate_unmarked(step: Step, partitioning: Partitioning) -> None:
    """Their storages keep the replicas, so that a tensor which is only read is copied once."""
    for value, sharding in partitioning.inputs.items():
        held = step.inputs[value]
        if type(held) is not ShardedBuffer or (
            device_count(held.sharding.mesh) != device_count(partitioning.mesh)
        ):
            step.replace_input(
                value, sharded.moved(held, step.recording.type_of(value).shape, sharding)
            )
