"""The arguments and results of a program that runs on a mesh."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lazytpu.frontend import agreement, placed, programs
from lazytpu.frontend.placed import Placed
from lazytpu.frontend.programs import Variant
from lazytpu.frontend.tape import Tape
from lazytpu.ir.sharding import Sharding, device_count
from lazytpu.lowering.partitioning import Partitioning
from lazytpu.runtime import buffers, executables, meshes


class MeshRun:
    """One launch. Making it brings unmarked inputs onto the mesh."""

    def __init__(self, tape: Tape, variant: Variant, plan: Partitioning) -> None:
        self.variant, self.plan = variant, plan
        _replicate_unmarked(tape, plan)
        self.inputs: list[Placed] = [tape.inputs[value] for value in variant.program.inputs]
        self.numbers = [pack.evaluate(tape.numbers) for pack in variant.program.packs]
        self.is_shared = True
        if placed.host_count() > 1 and not plan.is_split:
            agreed = [held.is_shared and held.claim is None for held in self.inputs]
            self.is_shared = bool(agreed) and all(agreed) and not variant.program.draws

    def arguments(self, reading: Sequence[int] = ()) -> list[buffers.Buffer]:
        """Call it last: here the hosts meet, and then none may keep the others waiting."""
        if placed.host_count() > 1 and self.plan.is_split:
            agreement.check(self.variant.program.text, self.inputs, self.numbers, reading)
        grid = meshes.grid(self.plan.program_mesh)

        def replicated(array: np.ndarray) -> buffers.Buffer:
            return grid.join(grid.put([array] * len(grid.own)), (), array.shape)

        joined = [grid.join(held.parts, held.sharding.spec, held.shape) for held in self.inputs]
        return joined + [replicated(array) for array in self.numbers]

    def results(self, executable: executables.Executable, receipt: list[Any]) -> list[Any]:
        """The outputs, and then the status."""
        grid, variant = meshes.grid(self.plan.program_mesh), self.variant
        *outputs, status = map(grid.sort, executables.result_parts(receipt))
        if not variant.shardings and outputs:
            specs = meshes.output_specs(executable, self.plan.program_mesh)
            variant.shardings[:] = _output_shardings(variant, self.plan, specs)
        described = zip(outputs, variant.shardings, variant.program.shapes, strict=True)
        results = [Placed(*output, is_shared=self.is_shared) for output in described]
        return [*results, grid.join(status, (), status[0].shape)]


def peek(tape: Tape, values: Sequence[int]) -> list[Placed]:
    """Computes pending values on all hosts, and leaves them pending, so that all stay in step."""
    nothing = (None,) * len(values)
    inputs = placed.placement_of(tape, ())
    demand = programs.Demand(tuple(values), nothing, (), inputs and inputs._replace(outputs=nothing))
    is_known = all(value < len(tape.entries) for value in values)
    variant, positions = programs.find(tape, demand) if is_known else (None, ())
    if variant is None or variant.program.partitioning is None:
        raise agreement.graphs_differ()
    run = MeshRun(tape, variant, variant.program.partitioning)
    executable, _ = executables.get(variant.key, variant.program.text)
    receipt: list[Any] = []
    executables.launch(executable, run.arguments(), receipt)
    results = run.results(executable, receipt)
    return [results[position] for position in positions]


def phantom_results(variant: Variant, specs: Sequence[meshes.Spec]) -> list[Any]:
    """The outputs of a program that was compiled and not run."""
    plan, shapes = variant.program.partitioning, variant.program.shapes
    if plan is None:
        return [placed.PHANTOM] * len(shapes)
    shardings = _output_shardings(variant, plan, specs)
    return [Placed((), *output) for output in zip(shardings, shapes, strict=True)]


def _output_shardings(
    variant: Variant, plan: Partitioning, specs: Sequence[meshes.Spec]
) -> list[Sharding]:
    """Fills in the choices that were left to the compiler."""

    def chosen(position: int) -> Sharding:
        spec, rank = specs[position] if specs else (), len(variant.program.shapes[position])
        return Sharding(plan.mesh, spec + ((),) * (rank - len(spec)) if any(spec) else ())

    return [known or chosen(position) for position, known in enumerate(plan.outputs)]


def _replicate_unmarked(tape: Tape, plan: Partitioning) -> None:
    """Their storages keep the replicas, so that a tensor which is only read is copied once."""
    replicas = {}
    for value, sharding in plan.inputs.items():
        held = tape.inputs[value]
        if type(held) is not Placed or (
            held.sharding.mesh != plan.mesh
            and device_count(held.sharding.mesh) != device_count(plan.mesh)
        ):
            replicas[value] = placed.moved(held, tape.type_of(value).shape, sharding)
    if replicas:
        tape.inputs.update(replicas)
        for storage in tape.live_storages():
            if storage.input in replicas:
                storage.buffer = replicas[storage.input]
