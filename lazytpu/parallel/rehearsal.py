"""`preflight`: compiles each step for a TPU slice, and runs nothing."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Sequence

from lazytpu import counters
from lazytpu.diagnostics.tpu_report import TPUReport
from lazytpu.errors import LazyTPUError
from lazytpu.frontend import in_flight, journal, placed, programs, step
from lazytpu.frontend.storage import Storage
from lazytpu.frontend.tape import Tape, state
from lazytpu.parallel.report import CompiledStep, PreflightReport, count_collectives
from lazytpu.parallel.snapshot import Snapshot
from lazytpu.runtime import client, meshes, tpu_compiler
from lazytpu.runtime.executables import RefusedError


class preflight:
    """Sizes up a training step for a TPU slice, such as `"v5e:4x4"`, with no TPU.

    Inside the block a `Mesh` is made of the slice's chips, and each barrier is compiled by the TPU
    compiler. Nothing is allocated on a device and nothing runs, so values cannot be read. On the
    way out, tensors made inside lose their use, and those made outside are as they were.
    """

    def __init__(self, topology: str) -> None:
        tpu_compiler.parse(topology)
        self._topology = topology

    def __enter__(self) -> PreflightReport:
        self._block = _rehearsing(self._topology)
        return self._block.__enter__()

    def __exit__(self, *error: object) -> None:
        self._block.__exit__(*error)  # type: ignore[arg-type]


@contextlib.contextmanager
def _rehearsing(topology: str) -> Iterator[PreflightReport]:
    with state.lock:
        if placed.modes.rehearsal:
            raise LazyTPUError("preflight() blocks cannot be nested")
        rehearsal = _Rehearsal(topology)
        step.flush(journal.BARRIER)
        in_flight.finish_all()
        outside = Snapshot()
        _switch(rehearsal)
    try:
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
    def __init__(self, topology: str) -> None:
        self.topology = topology
        self.device_count = len(tpu_compiler.devices(topology))
        self.storages: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.report = PreflightReport(topology, tpu_compiler.memory_bytes(topology))
        self._compiled: dict[str, tuple[CompiledStep, Sequence[meshes.Spec]]] = {}

    def compile(self, tape: Tape, launch: journal.Launch) -> Sequence[meshes.Spec]:
        key, program = launch.variant.key, launch.variant.program
        if key not in self._compiled:
            self._compiled[key] = self._compile(program.text)
        compiled, specs = self._compiled[key]
        self.storages.update(tape.live_storages())
        idle = self._idle_bytes(tape, set(program.inputs))
        self.report.steps.append(_with_idle(compiled, idle) if idle else compiled)
        return specs

    def _compile(self, text: str) -> tuple[CompiledStep, Sequence[meshes.Spec]]:
        axes = meshes.axes_of(text)
        chips, options = meshes.placement(text, tpu_compiler.devices(self.topology), "tpu")
        count = len(chips)
        counters.totals.compiles += 1
        with counters.timed("compiling"):
            try:
                executable = tpu_compiler.compile_text(text, self.topology, count, options)
            except RefusedError as refusal:
                verdict = TPUReport.of_refusal(refusal, text, self.topology, count)
                return CompiledStep.of(verdict, None if axes else {}), ()
        verdict = TPUReport.of_executable(executable, self.topology, count)
        if not axes:
            return CompiledStep.of(verdict, {}), ()
        collectives = count_collectives(executable.hlo_modules()[0].to_string())
        return CompiledStep.of(verdict, collectives), meshes.output_specs(executable, axes)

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
