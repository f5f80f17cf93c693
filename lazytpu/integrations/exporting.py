"""`export`: a module's forward pass and weights, as one file that JAX alone can run."""

import contextlib
import hashlib
import operator
import os
import sys
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from lazytpu.errors import LazyTPUError
from lazytpu.execute import barrier
from lazytpu.execute.executor import Executor, Peeked
from lazytpu.execute.one_device import OneDevice
from lazytpu.integrations import narrowing, snapshots
from lazytpu.integrations.snapshots import Snapshot
from lazytpu.ir import Function, Layout, TensorType, source
from lazytpu.ir.collectives import COLLECTIVE
from lazytpu.ir.instructions import FOREIGN
from lazytpu.ir.primitives import CAST, INPUT
from lazytpu.ir.sharding import Sharding
from lazytpu.lowering import standalone
from lazytpu.lowering.target import Target
from lazytpu.parallel.preflighting import NO_MASK_READS
from lazytpu.passes import pipeline
from lazytpu.record import dispatch
from lazytpu.record.tensor import DEVICE, ref_of
from lazytpu.runtime import buffers, exports
from lazytpu.runtime.jax_functions import Spec
from lazytpu.settings import PLATFORMS
from lazytpu.tape import sharded
from lazytpu.tape.step import Step
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import Tape, state
from lazytpu.untraced import untraced


@untraced
def export(
    module: Callable[..., Any],
    args: torch.Tensor | Sequence[Any],
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Writes `module(*args, **kwargs)` to one file, for these shapes and with its weights.

    `jax.export.deserialize(bytearray(data)).call(*arrays)` runs it with neither torch nor lazytpu.
    The module may be on the CPU or on the device. It is left as it was, and so are the random
    streams. One whose results a file could not give is refused.
    """
    if not isinstance(args, torch.Tensor | tuple | list):
        raise TypeError(f"export() takes a tuple of arguments, not {type(args).__name__}")
    if where := barrier.executor.why_no_values():
        raise LazyTPUError(f"export() cannot be called {where}")
    path, args = Path(path), (args,) if isinstance(args, torch.Tensor) else tuple(args)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file, state.lock, torch.no_grad():
            file.write(_serialized(module, args, dict(kwargs or {})))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _serialized(module: Any, args: Any, kwargs: Any) -> bytearray:
    # Copies of their own, so that a tensor which is passed twice is two arguments.
    examples = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), (args, kwargs))
    with _on_device(module), _recording() as recording:
        run = _Runner(module, examples, recording).stateless_run()
    tape, function = run.tape, run.function
    _refuse_unfaithful_ops(function)
    given = dict(zip(run.inputs, exports.leaves(tuple(map(_plain, examples))), strict=True))
    narrowed = {torch.int64: torch.int32} if narrowing.can_narrow(function, given) else {}

    def passed(type_: TensorType) -> TensorType:
        return type_._replace(dtype=narrowed.get(type_.dtype, type_.dtype))

    lowered, weights = standalone.lower(
        function, [(x, passed(tape.type_of(x))) for x in run.inputs]
    )
    has_jax_calls = any(x.name == FOREIGN for x in lowered.walk())
    return exports.serialized(
        pipeline.to_code(lowered),
        [_downloaded(tape.inputs[value], tape.type_of(value)) for value in weights],
        exports.mapped(lambda x: _spec(passed(Layout.of(x).type)), tuple(map(_plain, examples))),
        run.results,
        [recording.target.platform] if has_jax_calls else PLATFORMS,
    )


@contextlib.contextmanager
def _on_device(module: Any) -> Iterator[None]:
    """Lends the module a copy of each of its CPU tensors, and then puts back all of its state."""
    parts = module.modules() if isinstance(module, nn.Module) else ()
    holders: list[Any] = [
        x for part in parts for x in (part._parameters, part._buffers, vars(part))
    ]
    slots = [(each, name, x) for each in holders for name, x in each.items() if torch.is_tensor(x)]
    if any(nn.parameter.is_lazy(x) for _, _, x in slots):
        raise LazyTPUError("export() needs a lazy module's weights. Call the module once first.")
    on_the_cpu = {id(x): x for _, _, x in slots if x.is_cpu}
    original = Snapshot({"": module}, unwritten=on_the_cpu)
    try:
        copies = {key: x.to(DEVICE) for key, x in on_the_cpu.items()}
        for holder, name, x in slots:
            holder[name] = copies.get(id(x), x)
        yield
    finally:
        original.restore()
        for holder, name, x in slots:  # a scripted module keeps them in C++
            holder[name] = x


class _RecordOnly(OneDevice):
    """An executor that leaves all work on the tape."""

    def __init__(self, outer: Executor) -> None:
        self._outer = outer
        #: The hash and the buffer of each upload, by the buffer's id.
        self.digests: dict[int, tuple[bytes, Any]] = {}
        self._replaced: dict[Storage, tuple[Any, Layout, source.RawSource | None]] = {}

    @property
    def target(self) -> Target:
        return self._outer.target

    def why_no_values(self) -> str:
        return f"inside export(), at {source.describe(source.here())}"

    def upload(
        self, values: Callable[[], np.ndarray], layout: Layout, sharding: Sharding | None
    ) -> Storage:
        array = values()
        storage = super().upload(lambda: array, layout, None)
        self.digests[id(storage.buffer)] = hashlib.sha256(array.tobytes()).digest(), storage.buffer
        return storage

    def run(self, step: Step, cause: str, reading: Sequence[Storage] = ()) -> Peeked:
        return {}

    def before_write(self, storage: Storage) -> None:
        if storage.buffer is not None and id(storage.buffer) not in self.digests:
            self._replaced.setdefault(
                storage, (storage.buffer, storage.buffer_layout(), source.here())
            )

    def undo_writes(self, tape: Tape) -> list[source.RawSource | None]:
        """Undoes the writes to tensors that existed before the call, and gives their lines."""
        places = []
        for storage, (buffer, layout, place) in self._replaced.items():
            if storage.buffer is not buffer:
                places.append(place)
                storage.layout = layout
                storage.assign(buffer)
        for storage in tape.pending_storages():
            if storage.buffer is not None and id(storage.buffer) not in self.digests:
                places.append(next(x.source for x in tape.nodes() if storage.value in x.results))
                storage.layout = storage.buffer_layout()
                storage.assign(storage.buffer)
        return places


@contextlib.contextmanager
def _recording() -> Iterator[_RecordOnly]:
    recording = _RecordOnly(barrier.executor)
    with barrier.using(recording), NO_MASK_READS.applied(), dispatch.intercepting(None):
        tape = state.tape
        review_at, tape.review_at = tape.review_at, sys.maxsize
        try:
            yield recording
        finally:
            tape.review_at = review_at


class _Run(NamedTuple):
    """One call of the module."""

    tape: Tape
    function: Function
    inputs: list[int]
    results: Any
    """Nested `Spec`s."""


class _Runner:
    """Calls the module twice. Without state, both calls record the same ops and change nothing."""

    def __init__(self, module: Any, examples: Any, recording: _RecordOnly) -> None:
        self._module, self._examples, self._recording = module, examples, recording
        self._numbers: dict[Hashable, int] = {}

    def stateless_run(self) -> _Run:
        before = self._snapshot()
        try:
            first = self._run()
            if streams := [x for x in before.changed() if x.is_stream and x.path]:
                before.restore()
                self._refuse_draws(streams, before)
            between = self._snapshot()
            second = self._run()
            self._refuse_difference(first, second)
            moving = [x for x in between.changed(snapshots.same_values) if not x.is_stream]
            place = snapshots.line_that_changes(moving, self._run) if moving else None
            if place and not source.library_of(place):  # a library may keep counts of its own
                raise _stateful("changes its state on each call", place)
            return first
        finally:
            before.restore()

    def _snapshot(self) -> Snapshot:
        roots = {"module": self._module, "args": self._examples[0], "kwargs": self._examples[1]}
        return Snapshot(snapshots.random_streams() | roots)

    def _run(self) -> _Run:
        tape, arguments = state.tape, Snapshot({"": self._examples})
        try:
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, lambda x: x.to(DEVICE), self._examples
            )
            inputs = [tape.read(ref_of(x)) for x in exports.leaves((_plain(args), _plain(kwargs)))]
            returned = _plain(self._module(*args, **kwargs))
            outputs = [tape.read(ref_of(x.to(DEVICE))) for x in exports.leaves(returned)]
        finally:
            checks, tape.checks[:] = list(tape.checks), []
            writes = self._recording.undo_writes(tape)
            arguments.restore(streams=False)
        if writes:
            raise _stateful("changes one of its tensors", writes[0])
        if not outputs:
            raise LazyTPUError("export() needs a module that returns tensors")
        function = tape.function(outputs, checks)
        if drawing := [node for node in function.nodes if node.op.random]:
            raise _stateful("draws random numbers", drawing[0].source)
        results = exports.mapped(lambda x: _spec(Layout.of(x).type), returned)
        return _Run(tape, function, inputs, results)

    def _refuse_draws(self, streams: list[snapshots.Part], before: Snapshot) -> None:
        """Some stock models draw a number for dropping layers, which they use only in training."""
        if [x.path for x in streams] == [snapshots.CPU_STREAM]:
            with _UseOfDraws() as draws:
                self._run()
            if not draws.is_used:
                return
        before.restore()
        place = snapshots.line_that_changes(streams, self._run)
        raise _stateful(f"draws random numbers from {streams[0].path}", place)

    def _refuse_difference(self, first: _Run, second: _Run) -> None:
        ours, theirs = self._numbered(first), self._numbered(second)
        ends = (
            [each[x] for x in (*run.function.outputs, *run.function.effects)]
            for run, each in ((first, ours), (second, theirs))
        )
        if operator.ne(*ends) or first.results != second.results:
            known = set(theirs.values())
            nodes = [x for x in first.function.nodes if ours[x.value] not in known]
            nodes += [x for x in second.function.nodes if theirs[x.value] not in ours.values()]
            place = next((x.source for x in nodes if x.op.target != INPUT), source.here())
            raise _stateful("computes something else on its second call", place)

    def _numbered(self, run: _Run) -> dict[int, int]:
        """Values get equal numbers if the same ops compute them from the same inputs."""
        numbers: dict[int, int] = {}
        for node in run.function.nodes:
            op, operands = node.op, [numbers[x] for x in node.operands]
            key: Hashable = op, *operands, repr(node.numbers)
            if node.value in run.inputs:
                key = "argument", run.inputs.index(node.value)
            elif op.target == INPUT:
                upload = self._recording.digests.get(id(run.tape.inputs[node.value]))
                key = (op, upload[0]) if upload else node.value
            for index, value in enumerate(node.results):
                numbers[value] = self._numbers.setdefault((key, index), len(self._numbers))
            if op.target == CAST and op.operands[0] == op.results[0].type:
                numbers[node.value] = operands[0]
        return numbers


class _UseOfDraws(TorchFunctionMode):
    """Finds out whether anything reads what is drawn from PyTorch's generator for the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: list[torch.Tensor] = []
        self.is_used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.is_used |= any(x is drawn for x in given for drawn in self._drawn)
        before = torch.default_generator.get_state()
        result = func(*args, **(kwargs or {}))
        if not torch.default_generator.get_state().equal(before):
            self.is_used |= bool(given) or not isinstance(result, torch.Tensor)
            self._drawn.append(result)
        return result


def _refuse_unfaithful_ops(function: Function) -> None:
    types = function.types
    can_show = any(standalone.failure_value(types[x]) is not None for x in function.outputs)
    for node in function.nodes:
        place = node.source
        if node.op.target == COLLECTIVE:
            raise LazyTPUError(f"export() cannot write the collective at {source.describe(place)}")
        if node.value in function.effects and not can_show:
            raise LazyTPUError(
                f"the op at {source.describe(place)} can fail on a bad value, and none of the "
                "module's results could show that. Return a float or a wider integer too."
            )


def _plain(x: Any) -> Any:
    """In tuples, lists and dicts, which any process knows, and with nothing but tensors."""
    if isinstance(x, Mapping):
        items = {key: _plain(value) for key, value in x.items()}
        return {key: value for key, value in items.items() if value is not None}
    if isinstance(x, tuple | list):
        kept = [item for item in map(_plain, x) if item is not None]
        return kept if isinstance(x, list) else tuple(kept)
    return x if isinstance(x, torch.Tensor) else None


def _stateful(what: str, place: source.RawSource | None) -> LazyTPUError:
    return LazyTPUError(
        f"the module {what} at {source.describe(place)}, and an exported file has no state. "
        "If that is part of training, call module.eval() first."
    )


def _numpy_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _spec(type_: TensorType) -> Spec:
    return Spec(type_.shape, _numpy_name(type_.dtype))


def _downloaded(buffer: Any, type_: TensorType) -> np.ndarray:
    sharded.download(
        buffer, array := np.empty(type_.shape, buffers.numpy_dtype(_numpy_name(type_.dtype)))
    )
    return array
