"""The executor that compiles each step and runs nothing. Its tensors have no values."""

import abc
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from lazytpu.diagnostics import journal
from lazytpu.errors import LazyTPUError
from lazytpu.execute import fitting, programs
from lazytpu.execute.executor import Executor, Peeked
from lazytpu.execute.program import Program
from lazytpu.ir import Layout, Recording
from lazytpu.ir.sharding import Sharding, Spec
from lazytpu.ir.types import Shape
from lazytpu.lowering.partitioning import SeveralMeshesError
from lazytpu.runtime.executables import RefusedError
from lazytpu.tape.sharded import ShardedBuffer
from lazytpu.tape.step import Step
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import Tape, state

#: The buffer of a tensor that is not sharded. One that is has a `ShardedBuffer` with no array.
_PHANTOM = object()


def _is_real(buffer: Any) -> bool:
    array = buffer.array if type(buffer) is ShardedBuffer else buffer
    return array is not None and array is not _PHANTOM


class CompileOnly(Executor):
    """Start it with no work pending, and `close` it when done."""

    shards = True
    host_count = 1

    def __init__(self, name: str) -> None:
        self._name = name
        #: Those that would take memory on the devices.
        self._storages: weakref.WeakSet[Storage] = weakref.WeakSet()
        #: The layout, buffer and mark of each storage that had values before it was written.
        self._originals: weakref.WeakKeyDictionary[Storage, Any] = weakref.WeakKeyDictionary()

    @abc.abstractmethod
    def compile(self, step: Step, program: Program, idle_bytes: int) -> Sequence[Spec]:
        """Stands for a launch, and says how the compiler split the outputs, if it did.

        One device holds `idle_bytes` besides the program's inputs.
        """

    def why_no_values(self) -> str:
        return f"inside {self._name}, where nothing runs"

    def upload(
        self, values: Callable[[], np.ndarray], layout: Layout, sharding: Sharding | None
    ) -> Storage:
        storage = Storage(
            layout, self.moved(None, layout.shape, sharding) if sharding else _PHANTOM
        )
        with state.lock:
            self._storages.add(storage)
        return storage

    def moved(self, buffer: Any, shape: Shape, sharding: Sharding) -> ShardedBuffer:
        return ShardedBuffer(None, sharding, shape)

    def had_values(self, storage: Storage) -> bool:
        return _is_real(storage.buffer) or storage in self._originals

    def before_write(self, storage: Storage) -> None:
        self._storages.add(storage)
        if _is_real(storage.buffer) and storage not in self._originals:
            mark = getattr(storage, "mark", None)
            self._originals[storage] = storage.buffer_layout(), storage.buffer, mark

    def memory_needed(self, step: Step, program: Program, idle_bytes: int) -> int:
        """By the compiler, all that one device would hold. It is asked only under a limit."""
        raise NotImplementedError

    def free_bytes(self, step: Step) -> int:
        return (self.memory_limit() or 0) - self._bytes_besides(())

    def run(self, step: Step, cause: str, reading: Sequence[Storage] = ()) -> Peeked | None:
        for storage in state.tape.live_storages():
            self.before_write(storage)
        attempts: dict[Recording, Step] = {}

        def attempt(fitted: Step) -> None:
            attempts[fitted.recording] = fitted
            self._run(fitted, cause, self.memory_limit())

        try:
            fitting.run(self, step, attempt)
        except SeveralMeshesError as one_mesh:
            return self.run(step.part(one_mesh.positions, one_mesh.values), cause)
        except programs.StepRefusedError as refusal:  # the report says that it does not fit
            self._run(attempts[refusal.recording], cause, limit=None)
        return None

    def _run(self, step: Step, cause: str, limit: int | None) -> None:
        if not step.out_spec.outputs and not step.out_spec.checks:
            return state.commit(step, ())
        program, positions = programs.find(step, self.target, may_pad=False)
        idle = self._bytes_besides({step.owners[value]() for value in program.interface.inputs})
        if limit and (excess := self.memory_needed(step, program, idle) - limit) > 0:
            refusal = programs.StepRefusedError(step, program, RefusedError("RESOURCE_EXHAUSTED"))
            refusal.needed = self.free_bytes(step) + excess
            raise refusal
        specs = self.compile(step, program, idle)
        outputs: list[Any] = [_PHANTOM] * len(program.out_spec.outputs)
        if program.interface.partitioning:
            program.note_shardings(specs)
            described = zip(program.artifact.shardings, program.interface.results, strict=False)
            outputs = [self.moved(None, type_.shape, sharding) for sharding, type_ in described]
        launch = program.launch_of(step, cause)
        state.commit(step, map(outputs.__getitem__, positions))
        journal.launched(launch)

    def _bytes_besides(self, storages: Container[Storage | None]) -> int:
        return sum(
            storage.nbytes // (held.sharding.ways if type(held) is ShardedBuffer else 1)
            for storage in self._storages
            if (held := storage.buffer) is not None and storage not in storages
        )

    def close(self) -> None:
        """Storages that had values get them back, and the others lose their use."""
        for storage in state.tape.live_storages():
            self.before_write(storage)
        state.tape = Tape()
        gone = LazyTPUError(f"it was made {self.why_no_values()}")
        for storage in self._storages:
            storage.layout, buffer, storage.mark = self._originals.get(
                storage, (storage.layout, gone, None)
            )
            storage.assign(buffer)
