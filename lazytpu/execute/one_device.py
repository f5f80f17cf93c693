"""The executor for tensors that each lie on one device."""

import functools
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from lazytpu import interrupts, progress
from lazytpu.diagnostics import journal
from lazytpu.execute import fitting, in_flight, profiling, programs, promotion, recovery
from lazytpu.execute.executor import Executor, Peeked
from lazytpu.execute.flights import Flight
from lazytpu.execute.program import Program
from lazytpu.ir import Layout
from lazytpu.ir.sharding import Sharding
from lazytpu.ir.types import Shape
from lazytpu.lowering.target import Target
from lazytpu.padding import growth, resizing
from lazytpu.padding.resizing import PaddedBuffer
from lazytpu.runtime import buffers, client, executables, job, memory
from lazytpu.tape import sharded
from lazytpu.tape.step import Step
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import state

_MAYBE_PADDED = {PaddedBuffer, sharded.ShardedBuffer}


class Run:
    """One launch of a program: its arguments, and what its results become."""

    #: Stands for the devices that it runs on.
    place: Hashable = None

    def __init__(self, step: Step, program: Program) -> None:
        self.step, self.program = step, program
        interface = program.interface
        may_inherit = step.is_checked or interface.is_gated
        self.causes = in_flight.causes_of(step, interface.sources) if may_inherit else []

    def put(self, array: np.ndarray) -> buffers.Buffer:
        return buffers.put(array)

    def gate(self) -> list[buffers.Buffer]:
        """The argument by which a gated program learns that an earlier step has failed."""
        if not self.program.interface.is_gated:
            return []
        failed, known = (
            in_flight.inherited_failure(self.causes, self.place),
            self.program.artifact.flags,
        )
        if type(failed) is not bool:
            return [failed]
        if failed not in known:
            known[failed] = self.put(np.array(failed))
        return [known[failed]]

    def inputs(self) -> list[Any]:
        """Each input's buffer, with the padding that the program expects."""
        step, values = self.step, self.program.interface.inputs
        held, padding = [*map(step.inputs.__getitem__, values)], self.program.padding
        if padding or not _MAYBE_PADDED.isdisjoint(map(type, held)):
            entries: list[Any] = step.recording.entries
            for i, value in enumerate(values):
                shape = entries[value][0].results[0].shape
                buffer = resizing.resized(held[i], shape, padding.inputs[i] if padding else shape)
                if buffer is not held[i]:
                    held[i] = buffer
                    step.replace_input(value, buffer)
        for i in padding.grown if padding else ():
            if not growth.is_abandoned(step, values[i]):
                (held[i],) = sharded.copies([held[i]])
        return held

    def numbers(self) -> list[np.ndarray]:
        numbers, padding = self.step.recording.numbers, self.program.padding
        numbers = numbers | padding.numbers if padding else numbers
        return [pack.evaluate(numbers) for pack in self.program.interface.packs]

    def arguments(self, executable: executables.Executable) -> list[buffers.Buffer]:
        if not self.program.artifact.wrappers:
            self.program.prepare_results()
        inputs = self.inputs()
        if self.program.padding:
            inputs = [held.array if type(held) is PaddedBuffer else held for held in inputs]
        return [*inputs, *self.gate(), *map(buffers.put, self.numbers())]

    def outputs(self, results: Sequence[Any]) -> list[Any]:
        outputs = list(results)
        if padding := self.program.padding:
            for position, shape in padding.outputs:
                outputs[position] = resizing.with_true_shape(outputs[position], shape)
                padding.choice.series.outputs.add(outputs[position])
        return outputs

    def commit(self, results: Iterable[Any]) -> None:
        state.commit(self.step, results)


class OneDevice(Executor):
    @property
    def target(self) -> Target:
        running = client.get()
        return Target(running.platform, running.device_kind, self.host_count)

    @property
    def device_count(self) -> int:
        return client.get().backend.device_count()

    @property
    def host_count(self) -> int:
        return client.host_count()

    def upload(
        self, values: Callable[[], np.ndarray], layout: Layout, sharding: Sharding | None
    ) -> Storage:
        array = values()
        return Storage(
            layout,
            sharded.scatter(array, sharding) if sharding else resizing.upload(array, layout.type),
        )

    def moved(self, buffer: Any, shape: Shape, sharding: Sharding) -> sharded.ShardedBuffer:
        return sharded.moved(buffer, shape, sharding)

    def run(self, step: Step, cause: str, reading: Sequence[Storage] = ()) -> Peeked | None:
        self.launch(step, cause, Run, reading)
        return None

    @property
    def is_alone(self) -> bool:
        return job.current is None

    def run_beside_tape(self, step: Step) -> None:
        self.launch(step, journal.BARRIER, Run)

    def memory_limit(self) -> int | None:
        return client.get().memory_limit()

    def free_bytes(self, step: Step) -> int:
        return (self.memory_limit() or 0) - memory.gauge.held()

    def free_garbage(self) -> None:
        recovery.free_garbage()

    def launch(
        self,
        step: Step,
        cause: str,
        prepare: Callable[[Step, Program], Run],
        reading: Sequence[Storage] = (),
    ) -> None:
        fitting.run(self, step, functools.partial(self._launch, cause, prepare), reading)

    def _launch(self, cause: str, prepare: Callable[[Step, Program], Run], step: Step) -> None:
        if not step.out_spec.outputs and not step.out_spec.checks:
            state.commit(step, ())
            return
        start = time.perf_counter()
        chosen = promotion.choose(step, self.target)
        if isinstance(chosen, tuple):
            self.start(prepare(step, chosen[0]), chosen[1], cause, start)
        else:
            chosen.launch(prepare, cause, start)

    def start(self, run: Run, positions: Sequence[int], cause: str, start: float) -> None:
        """`positions` has each of the step's outputs among the program's."""
        step, program = run.step, run.program
        executable, was_loaded = _executable_with_room(step, program)
        arguments = run.arguments(executable)
        launch = program.launch_of(step, cause, not was_loaded, time.perf_counter() - start)
        profiling.label_next(step, launch, program)
        receipt: list[Any] = []

        def collect() -> None:
            """It can be called again if it is interrupted."""
            results = executables.results(receipt, program.artifact.wrappers)
            in_flight.add(Flight(step, launch, results, run.causes, run.place))
            run.commit(map(run.outputs(results).__getitem__, positions))

        with interrupts.deferred():
            try:
                executables.launch(executable, arguments, receipt)
                collect()
            except BaseException as error:
                if receipt:  # by a signal that does not wait, with the old buffers already donated
                    collect()
                elif type(error) is executables.RefusedError and error.has_spared(arguments):
                    raise programs.StepRefusedError(step, program, error) from None
                raise
        journal.launched(launch)


def _executable_with_room(step: Step, program: Program) -> tuple[executables.Executable, bool]:
    """A run that fails for lack of memory would take its donated inputs with it."""
    artifact = program.artifact
    try:
        if artifact.footprint is None:  # a step whose results alone are too large needs no compile
            in_flight.require_room(program.least_new_bytes())
        with progress.for_step(step.recording):
            executable, was_loaded = executables.get(artifact.key, artifact.code)
        artifact.footprint = artifact.footprint or memory.Footprint.of(executable)
        in_flight.require_room(sum(artifact.footprint))
    except executables.RefusedError as refusal:
        raise programs.StepRefusedError(step, program, refusal) from None
    return executable, was_loaded
