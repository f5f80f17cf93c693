"""`preflight`: compiles each step for a TPU slice, and runs nothing."""

import contextlib
import dataclasses
import sys
import weakref
from collections.abc import Iterator, Sequence
from unittest import mock

from lazytpu import counters
from lazytpu.diagnostics.tpu_report import TPUReport
from lazytpu.errors import LazyTPUError
from lazytpu.frontend import in_flight, journal, placed, programs, step
from lazytpu.frontend.storage import Storage
from lazytpu.frontend.tape import Tape, state
from lazytpu.ir.sharding import device_count
from lazytpu.parallel.report import CompiledStep, PreflightReport, count_collectives
from lazytpu.parallel.snapshot import Snapshot
from lazytpu.runtime import client, meshes, tpu_compiler
from lazytpu.runtime.executables import RefusedError

_LARGE_BYTES = 2**30
_Verdict = tuple[CompiledStep, Sequence[meshes.Spec]]
"""A report, and how the compiler split the outputs, if it came so far."""


class preflight:
    """Sizes up a training step for a TPU slice, such as `"v5e:4x4"`, with no TPU.

    Inside the block a `Mesh` is made of the slice's chips, and each barrier is compiled by the TPU
    compiler. Nothing is allocated on a device and nothing runs, so values cannot be read. On the
    way out, tensors made inside lose their use, and those made outside are as they were.

    A `quick` compile tunes the code less. It takes a tenth of the time, and its memory is near to
    that of a full one but not the same. By default steps with over 1 GiB of tensors get it.
    """

    def __init__(self, topology: str, *, quick: bool | None = None) -> None:
        tpu_compiler.parse(topology)
        self._topology, self._quick = topology, quick

    def __enter__(self) -> PreflightReport:
        self._block = _rehearsing(self._topology, self._quick)
        return self._block.__enter__()

    def __exit__(self, *error: object) -> None:
        self._block.__exit__(*error)  # type: ignore[arg-type]


@contextlib.contextmanager
def _rehearsing(topology: str, quick: bool | None) -> Iterator[PreflightReport]:
    with state.lock:
        if placed.modes.rehearsal:
            raise LazyTPUError("preflight() blocks cannot be nested")
        rehearsal = _Rehearsal(topology, quick)
        step.flush(journal.BARRIER)
        in_flight.finish_all()
        outside = Snapshot()
        _switch(rehearsal)
    try:
        with _transformers_reads_nothing():
            yield rehearsal.report
        step.mark_step()
    finally:
        with state.lock:
            gone = LazyTPUError(f"it was made inside preflight({topology!r}), where nothing runs")
            for storage in {*rehearsal.storages, *state.tape.live_storages()} - outside.storages:
                storage.settle(gone)
                storage.mark = None
            state.tape = Tape()
            _switch(None)
            outside.restore()


def _switch(rehearsal: placed.Rehearsal | None) -> None:
    placed.modes.rehearsal = rehearsal
    if client.host_count() > 1:  # a rehearsal is lowered as for one host
        programs.forget()


class _Rehearsal:
    def __init__(self, topology: str, quick: bool | None) -> None:
        self.topology, self._quick = topology, quick
        self.device_count = len(tpu_compiler.devices(topology))
        self.storages: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.report = PreflightReport(topology, tpu_compiler.memory_bytes(topology))
        self._compiled: dict[str, _Verdict] = {}

    def compile(self, tape: Tape, launch: journal.Launch) -> Sequence[meshes.Spec]:
        key, program = launch.variant.key, launch.variant.program
        if key not in self._compiled:
            types = [*map(tape.type_of, program.inputs), *program.results]
            is_large = sum(type_.nbytes for type_ in types) > _LARGE_BYTES
            quick = is_large if self._quick is None else self._quick
            verdict = self._hopeless(tape, launch.variant)
            compiled, specs = verdict or self._compile(program.text, quick)
            self._compiled[key] = compiled.with_passes_of(program.module), specs
        compiled, specs = self._compiled[key]
        self.storages.update(tape.live_storages())
        idle = self._idle_bytes(tape, set(program.inputs))
        self.report.steps.append(_with_idle(compiled, idle) if idle else compiled)
        return specs

    def _compile(self, text: str, quick: bool) -> _Verdict:
        axes = meshes.axes_of(text)
        count = device_count(axes)
        counters.totals.compiles += 1
        with counters.timed("compiling"):
            try:
                executable = tpu_compiler.compile_text(text, self.topology, quick=quick)
            except RefusedError as refusal:
                verdict = TPUReport.of_refusal(refusal, text, self.topology, count)
                return CompiledStep.of(verdict, None if count > 1 else {}, quick), ()
        verdict = TPUReport.of_executable(executable, self.topology, count)
        if count == 1:
            return CompiledStep.of(verdict, {}, quick), ()
        collectives = count_collectives(executable.hlo_modules()[0].to_string())
        return CompiledStep.of(verdict, collectives, quick), meshes.output_specs(executable, axes)

    def _hopeless(self, tape: Tape, variant: programs.Variant) -> _Verdict | None:
        """If inputs and outputs alone are too large. The compiler takes minutes to say as much."""
        program, plan = variant.program, variant.program.partitioning
        count = device_count(plan.mesh) if plan else 1
        inputs = {
            value: tape.type_of(value).nbytes // (plan.inputs[value].ways if plan else 1)
            for value in program.inputs
        }
        new = 0
        for position, donor in enumerate(variant.demand.donors):
            sharding = plan.outputs[position] if plan else None
            size = program.results[position].nbytes // (sharding.ways if sharding else count)
            new += 0 if donor in inputs else size
        held, hbm = sum(inputs.values()), self.report.hbm_bytes
        if held + new <= hbm:
            return None
        verdict = CompiledStep(
            self.topology,
            fits=False,
            peak_bytes=held + new,
            hbm_bytes=hbm,
            flops=tpu_compiler.count_flops(program.text) / count,
            memory=(("inputs", held), ("new outputs", new)),
            devices=count,
            collectives=None if count > 1 else {},
            is_lower_bound=True,
        )
        return verdict, ()

    def _idle_bytes(self, tape: Tape, inputs: set[int]) -> int:
        """What one chip holds besides the program's inputs: the compiler knows nothing of it."""
        total = 0
        for storage in self.storages:
            held = storage.buffer
            if held is None or (storage.epoch is tape.epoch and storage.input in inputs):
                continue
            total += storage.nbytes // (held.sharding.ways if type(held) is placed.Placed else 1)
        return total


def _with_idle(compiled: CompiledStep, idle: int) -> CompiledStep:
    peak = compiled.peak_bytes + idle
    memory = (*compiled.memory, ("other tensors", idle)) if compiled.memory else ()
    fits = compiled.fits and peak <= compiled.hbm_bytes
    return dataclasses.replace(compiled, peak_bytes=peak, fits=fits, memory=memory)


@contextlib.contextmanager
def _transformers_reads_nothing() -> Iterator[None]:
    """It looks into masks to find short cuts, unless it is told that a graph is being captured."""
    module, name = sys.modules.get("transformers.utils.import_utils"), "is_cuda_stream_capturing"
    with (
        mock.patch.object(module, name, lambda: True)
        if hasattr(module, name)
        else contextlib.nullcontext()
    ):
        yield
