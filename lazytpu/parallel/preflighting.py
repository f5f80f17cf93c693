"""`preflight`: compiles each step for TPUs or GPUs that are absent, and runs nothing."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from lazytpu import counters, progress, settings
from lazytpu.errors import CompileError, LazyTPUError
from lazytpu.execute import barrier, kernel_refusals
from lazytpu.execute.compile_only import CompileOnly
from lazytpu.execute.program import Program
from lazytpu.inspection import savings
from lazytpu.inspection.target_report import TargetReport, target_of
from lazytpu.ir.sharding import device_count
from lazytpu.lowering.target import Target
from lazytpu.parallel import undoing
from lazytpu.parallel.report import CompiledStep, PreflightReport, count_collectives
from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
from lazytpu.runtime import cross_compiler, meshes, topologies
from lazytpu.runtime.code import Code
from lazytpu.runtime.executables import RefusedError
from lazytpu.tape.step import Step
from lazytpu.tape.tape import state

_LARGE_BYTES = 2**30
_Verdict = tuple[CompiledStep, Sequence[meshes.Spec]]
"""A report, and how the compiler split the outputs, if it came so far."""


class preflight:
    """Sizes up a training step for absent chips, such as `"v5e:4x4"` or `"h100:8"`.

    Inside the block a `Mesh` is made of those chips, and each barrier is compiled by their own
    compiler. Nothing is allocated on a device and nothing runs, so values cannot be read. On the
    way out, tensors made inside lose their use, and those made outside are as they were.

    A `quick` compile tunes the code less. It takes a tenth of the time, and its memory is near to
    that of a full one but not the same. By default steps with over 1 GiB of tensors get it,
    on a TPU.
    """

    def __init__(self, topology: str, *, quick: bool | None = None) -> None:
        topologies.parse(topology)
        self._topology, self._quick = topology, quick

    def __enter__(self) -> PreflightReport:
        self._block = _block(self._topology, self._quick)
        return self._block.__enter__()

    def __exit__(self, *error: object) -> None:
        self._block.__exit__(*error)  # type: ignore[arg-type]


@contextlib.contextmanager
def _block(topology: str, quick: bool | None) -> Iterator[PreflightReport]:
    if barrier.executor.why_no_values():
        raise LazyTPUError("preflight() blocks cannot be nested")
    executor = _ForTopology(topology, quick)
    undone = undoing.changes_to_outside(executor.had_values)
    with barrier.using(executor), undone, NO_MASK_READS.applied():
        try:
            yield executor.report
            barrier.mark_step()
        finally:
            with state.lock:
                executor.close()


class _ForTopology(CompileOnly):
    def __init__(self, topology: str, quick: bool | None) -> None:
        super().__init__(f"preflight({topology!r})")
        self.topology, self._quick = topology, quick
        own = cross_compiler.memory_bytes(topology)
        self.report = PreflightReport(topology, min(own, settings.memory_bytes() or own))
        self._compiled: dict[Code, _Verdict] = {}

    @property
    def target(self) -> Target:
        return target_of(self.topology)

    @property
    def device_count(self) -> int:
        return len(cross_compiler.devices(self.topology))

    def memory_limit(self) -> int:
        return self.report.hbm_bytes

    def memory_needed(self, step: Step, program: Program, idle_bytes: int) -> int:
        return self._verdict(step, program)[0].peak_bytes + idle_bytes

    def compile(self, step: Step, program: Program, idle_bytes: int) -> Sequence[meshes.Spec]:
        compiled, specs = self._verdict(step, program)
        fitting = tuple(savings.described(step.savings)) if step.savings else ()
        compiled = dataclasses.replace(compiled, hbm_bytes=self.memory_limit(), savings=fitting)
        self.report.steps.append(_with_idle(compiled, idle_bytes))
        return specs

    def _verdict(self, step: Step, program: Program) -> _Verdict:
        code, interface = program.artifact.code, program.interface
        if code not in self._compiled:
            types = [*map(step.recording.type_of, interface.inputs), *interface.results]
            is_large = sum(type_.nbytes for type_ in types) > _LARGE_BYTES
            is_slow = is_large and self.target.platform == "tpu"
            quick = is_slow if self._quick is None else self._quick
            try:
                with progress.for_step(step.recording):
                    compiled, specs = self._hopeless(step, program) or self._compile(code, quick)
            except CompileError as error:
                kernel_refusals.retry_without_kernels(code, error, state.tape.epoch)
                raise
            self._compiled[code] = compiled.with_passes_of(code), specs
        return self._compiled[code]

    def _compile(self, code: Code, quick: bool) -> _Verdict:
        count = device_count(code.mesh)
        counters.totals.compiles += 1
        with counters.timed("compiling"):
            try:
                executable = cross_compiler.compile_code(code, self.topology, quick=quick)
            except RefusedError as refusal:
                verdict = TargetReport.of_refusal(refusal, code.text, self.topology, count)
                return CompiledStep.of(verdict, None if count > 1 else {}, quick), ()
        verdict = TargetReport.of_executable(executable, code, self.topology)
        if count == 1:
            return CompiledStep.of(verdict, {}, quick), ()
        collectives = count_collectives(verdict.hlo())
        return CompiledStep.of(verdict, collectives, quick), meshes.output_specs(
            executable, code.mesh
        )

    def _hopeless(self, step: Step, program: Program) -> _Verdict | None:
        """If inputs and outputs alone are too large. The compiler takes minutes to say as much."""
        interface, split = program.interface, program.interface.partitioning
        count = device_count(split.mesh) if split else 1
        inputs = {
            value: step.recording.type_of(value).nbytes
            // (split.inputs[value].ways if split else 1)
            for value in interface.inputs
        }
        new = 0
        for position, donor in enumerate(program.out_spec.donors):
            sharding = split.outputs[position] if split else None
            size = interface.results[position].nbytes // (sharding.ways if sharding else count)
            new += 0 if donor in inputs else size
        held, hbm = sum(inputs.values()), self.report.hbm_bytes
        if held + new <= hbm:
            return None
        verdict = CompiledStep(
            self.topology,
            fits=False,
            peak_bytes=held + new,
            hbm_bytes=hbm,
            flops=cross_compiler.count_flops(program.artifact.code.text) / count,
            memory=(("inputs", held), ("new outputs", new)),
            devices=count,
            collectives=None if count > 1 else {},
            is_lower_bound=True,
        )
        return verdict, ()


def _with_idle(compiled: CompiledStep, idle: int) -> CompiledStep:
    peak = compiled.peak_bytes + idle
    memory = (*compiled.memory, ("other tensors", idle)) if compiled.memory and idle else ()
    fits = compiled.fits and peak <= compiled.hbm_bytes
    return dataclasses.replace(
        compiled, peak_bytes=peak, fits=fits, memory=memory or compiled.memory
    )


NO_MASK_READS = patch(
    When.PREFLIGHT,
    "`is_cuda_stream_capturing` in transformers",
    changes.replace("transformers.utils.import_utils:is_cuda_stream_capturing", lambda: True).since(
        "5"
    ),
    why="Models read their masks to find short cuts, unless a graph is being captured. "
    "`export` applies it too",
    test="parallel/test_preflight.py::test_a_transformers_model_with_a_padding_mask_reads_nothing",
    waits_for_import=True,
    dispensable=True,
)
