"""The arguments and results of a program that runs on a mesh."""

from collections.abc import Sequence
from typing import Any, NoReturn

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

    def arguments(
        self, executable: executables.Executable, errand: agreement.Errand = agreement.NO_ERRAND
    ) -> list[buffers.Buffer]:
        """Call it last: here the hosts meet, and then none may keep the others waiting."""
        plan, variant, grid = self.plan, self.variant, meshes.grid(self.plan.program_mesh)
        if not variant.wrappers:
            specs = meshes.output_specs(executable, plan.program_mesh)
            variant.shardings[:] = _output_shardings(variant, plan, specs)
            specs = [*(sharding.spec for sharding in variant.shardings), ()]
            variant.prepare_results([grid.place(spec) for spec in specs])
        if placed.host_count() > 1 and plan.is_split:
            agreement.check(variant.program.text, self.inputs, self.numbers, errand)
        numbers = [grid.put([array] * len(grid.own), (), array.shape) for array in self.numbers]
        return [grid.adopt(held.array) for held in self.inputs] + numbers

    def outputs(self, results: Sequence[buffers.Buffer]) -> list[Placed]:
        """The results but for the last, which is the status."""
        variant, is_shared = self.variant, self.is_shared
        described = zip(results, variant.shardings, variant.program.results, strict=False)
        return [
            Placed(array, sharding, type_.shape, None, is_shared)
            for array, sharding, type_ in described
        ]


def peek(tape: Tape, values: Sequence[int]) -> list[Placed]:
    """Computes pending values on all hosts, and leaves them pending, so that all stay in step."""
    nothing = (None,) * len(values)
    inputs = placed.placement_of(tape, ())
    demand = programs.Demand(
        tuple(values), nothing, (), inputs and inputs._replace(outputs=nothing)
    )
    if any(value >= len(tape.entries) for value in values):
        _refuse_to_help()
    # Not through the cache of programs, whose answer depends on what this host has run before.
    program = programs.lower_demand(tape, demand, frozenset())
    if program.partitioning is None or not program.partitioning.is_split:
        _refuse_to_help()
    variant = Variant(demand, program, executables.key_of(program.text), list(tape.entries))
    run = MeshRun(tape, variant, program.partitioning)
    executable, _ = programs.executable_of(tape, variant)
    receipt: list[Any] = []
    executables.launch(executable, run.arguments(executable), receipt)
    return run.outputs(executables.results(receipt, variant.wrappers))


def _refuse_to_help() -> NoReturn:
    """The reader waits at the next meeting, and learns there that this host has no such graph."""
    agreement.check("", (), ())
    raise agreement.graphs_differ()


def phantom_results(variant: Variant, specs: Sequence[meshes.Spec]) -> list[Any]:
    """The outputs of a program that was compiled and not run."""
    plan = variant.program.partitioning
    shapes = [type_.shape for type_ in variant.program.results[:-1]]
    if plan is None:
        return [placed.PHANTOM] * len(shapes)
    shardings = _output_shardings(variant, plan, specs)
    return [Placed(None, *output) for output in zip(shardings, shapes, strict=True)]


def _output_shardings(
    variant: Variant, plan: Partitioning, specs: Sequence[meshes.Spec]
) -> list[Sharding]:
    """Fills in the choices that were left to the compiler."""

    def chosen(position: int) -> Sharding:
        spec, rank = specs[position] if specs else (), len(variant.program.results[position].shape)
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
