"""`graph()` and `last_graph()`: a step, to be looked at."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from rich.text import Text

from lazytpu import counters, ir
from lazytpu.diagnostics import journal
from lazytpu.diagnostics.printing import Labels, Listing
from lazytpu.errors import CompileError, LazyTPUError
from lazytpu.execute import barrier, kernel_refusals, programs
from lazytpu.execute.program import Program
from lazytpu.inspection import graph_page, naming, styles
from lazytpu.inspection.target_report import TargetReport, target_of
from lazytpu.ir import locations, primitives
from lazytpu.ir.numbers import Slot
from lazytpu.ir.sharding import Sharding, describe_mesh
from lazytpu.ir.source import describe
from lazytpu.lowering.partitioning import MeshConflictError, SeveralMeshesError
from lazytpu.lowering.program import Interface, LoweringError
from lazytpu.lowering.target import Target
from lazytpu.record.sparse import entries as sparse
from lazytpu.record.tensor import LazyTPUTensor, ref_of
from lazytpu.runtime import executables
from lazytpu.runtime.code import Code
from lazytpu.tape.step import OutputSpec, Step
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import Tape, state

_LISTED_INLINE, _LINES_INLINE = 16, 100


class _Lowered(NamedTuple):
    recording: ir.Recording
    out_spec: OutputSpec
    dynamic: frozenset[Slot]
    graph: ir.Function
    code: Code | str
    """Or else the reason that there is none."""


class Graph:
    """One step's ops. Get it from `graph()` or `last_graph()`.

    It is a snapshot that holds no device memory. Nothing on it runs the step, counts in
    `metrics()`, or changes what is compiled later.
    """

    def __init__(self, title: str, lowered: _Lowered, labels: Labels) -> None:
        self._title, self._lowered, self._labels = title, lowered, labels

    @functools.cached_property
    def _listing(self) -> Listing:
        return Listing(self._lowered.graph, self._labels)

    def __str__(self) -> str:
        return locations.for_stdout("\n".join(self._listing.lines()))

    __repr__ = __str__

    def __rich__(self) -> Text:
        return styles.code_text(self._listing.lines())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython stores this beside the page, so it is kept short."""
        lines = list(itertools.islice(self._listing.lines(_LISTED_INLINE), _LINES_INLINE + 1))
        if len(lines) > _LINES_INLINE:
            lines[-1] = "    # ... print() shows it all"
        printer.text("\n".join(lines))

    def _repr_html_(self) -> str:
        code = self._lowered.code
        text = code if isinstance(code, str) else code.text
        return graph_page.render(self._listing, self._lowered.out_spec.donors, text, self._title)

    @property
    def _code(self) -> Code:
        if isinstance(self._lowered.code, str):
            raise CompileError(self._lowered.code)
        return self._lowered.code

    def stablehlo(self) -> str:
        """The text that XLA compiles."""
        return self._code.text

    def hlo(self) -> str:
        """XLA's optimized program for the platform in use. It takes a compile."""
        try:
            with _uncounted():
                executable = executables.compile_code(self._code)
        except executables.RefusedError as refusal:
            raise CompileError(f"XLA refuses this program: {refusal}") from None
        return "\n".join(module.to_string() for module in executable.hlo_modules())

    def compile_for(self, topology: str) -> TargetReport:
        """The compiler's verdict for absent chips, such as `"v5e:2x2"` or `"h100"`."""
        recording, out_spec, dynamic, _, code = self._lowered
        if isinstance(code, str):
            raise CompileError(code)
        target = target_of(topology)
        while True:
            with _uncounted():
                code = kernel_refusals.build(recording, out_spec, target, dynamic).artifact.code
            try:
                return TargetReport.compile(code, topology)
            except CompileError as error:
                if not kernel_refusals.give_up(code.kernels, str(error), id(self)):
                    raise


def graph(*tensors: torch.Tensor) -> Graph:
    """The pending work behind these tensors, or with none, what `mark_step()` would launch."""
    parts = (sparse.members(x) if sparse.is_ours(x) else [x] for x in tensors)
    tensors = tuple(itertools.chain(*parts))
    for tensor in tensors:
        if not isinstance(tensor, LazyTPUTensor):
            found = f"one on {tensor.device}" if torch.is_tensor(tensor) else type(tensor).__name__
            raise TypeError(f"graph() takes tensors on the lazytpu device, not {found}")
    with _uncounted():
        tape, executor = state.tape, barrier.executor
        dynamic = programs.dynamic_slots(tape, executor.target)
        step, pending = _behind(tape, tensors), tape.pending_storages()
        graph_ = step.function()
        holders = _inputs(tape.owners) | {storage.value: storage for storage in pending[::-1]}
        labels = naming.label(graph_, holders)
        program = _lower(step.recording, step.out_spec, executor.target, dynamic)
        if not isinstance(program, str):
            _add_shardings(labels, graph_, program.interface)
        code = program if isinstance(program, str) else program.artifact.code
        lowered = _Lowered(step.recording, step.out_spec, dynamic, graph_, code)
        return Graph("Pending graph", lowered, labels)


def last_graph() -> Graph:
    """The graph that was launched last, by `mark_step()` or by a read of a tensor's values."""
    with _uncounted():
        if not journal.last_launch:
            raise LazyTPUError("no graph has been launched yet. graph() shows the pending work.")
        launch = journal.last_launch[-1]
        # A storage remembers its last value until the next step uses it.
        out_spec = launch.out_spec
        outputs = set(out_spec.outputs)
        written = (s for ref in launch.written[::-1] if (s := ref()) and s.epoch is None)
        holders = {s.value: s for s in written if s.value in outputs} | _inputs(launch.owners)
        for output, donor in zip(out_spec.outputs, out_spec.donors, strict=True):
            if donor in holders:
                holders[output] = holders[donor]
        launched, dynamic = launch.function(), launch.interface.assumptions.dynamic
        labels, interface = naming.label(launched, holders), launch.interface
        code: Code | str | None = launch.code
        if code is None:  # it ran in pieces, and this is the one program that they stand for
            program = _lower(launch.recording, out_spec, barrier.executor.target, dynamic)
            code = program if isinstance(program, str) else program.artifact.code
            interface = interface if isinstance(program, str) else program.interface
        _add_shardings(labels, launched, interface, launch.shardings)
        lowered = _Lowered(launch.recording, out_spec, dynamic, launched, code)
        return Graph("Last graph", lowered, labels)


def _lower(
    recording: ir.Recording, out_spec: OutputSpec, target: Target, dynamic: frozenset[Slot]
) -> Program | str:
    """A graph that cannot be lowered can still be read."""
    try:
        return kernel_refusals.build(recording, out_spec, target, dynamic)
    except (LoweringError, MeshConflictError) as error:
        place = describe(error.node.source)
        return f"cannot lower {error.node.op!r}, at {place}: {error.__cause__ or error}"
    except SeveralMeshesError as error:
        return f"{error}. Give graph() the tensors of one mesh."


def _add_shardings(
    labels: Labels, graph: ir.Function, interface: Interface, chosen: Sequence[Sharding] = ()
) -> None:
    """`chosen` has the outputs' shardings, which are all known only after a compile."""
    partitioning = interface.partitioning
    if partitioning is not None:
        known = [
            *partitioning.inputs.items(),
            *zip(graph.outputs, chosen or partitioning.outputs, strict=False),
        ]
        known += [(n.value, n.op.args[1]) for n in graph.nodes if n.op.target == primitives.SHARD]
        labels.mesh = describe_mesh(partitioning.mesh)
        labels.shardings = {value: repr(how) for value, how in known if how and how.is_split}


def _inputs(owners: Mapping[int, weakref.ref[Storage]]) -> dict[int, Storage]:
    return {value: storage for value, owner in owners.items() if (storage := owner()) is not None}


def _behind(tape: Tape, tensors: Sequence[torch.Tensor]) -> Step:
    """The step for these tensors, or for all, on a copy of the tape that also reads their views."""
    scratch = copy.copy(tape)
    scratch.entries = list(tape.entries)
    scratch.numbers, scratch.sources = dict(tape.numbers), dict(tape.sources)
    if not tensors:
        return scratch.step_for(tape.pending_storages(), tape.checks, barrier.executor.shards)
    wanted: list[Storage] = []
    for ref in dict.fromkeys(map(ref_of, tensors)):
        storage = ref[0]
        if tape.is_pending(storage):
            value = scratch.read(ref)
            if value != storage.value:
                scratch.sources[value] = None  # taking a view records no line
                storage = Storage(ref[1])
                storage.value = value
            wanted.append(storage)
    # What is computed on the way and still held would be returned too, and takes memory.
    on_the_way = scratch.function(storage.value for storage in wanted).types
    wanted += [s for s in tape.pending_storages() if s.value in on_the_way]
    return scratch.step_for(list(dict.fromkeys(wanted)), [], barrier.executor.shards)


@contextlib.contextmanager
def _uncounted() -> Iterator[None]:
    with state.lock:
        before = copy.deepcopy(vars(counters.totals))
        try:
            yield
        finally:
            vars(counters.totals).update(before)
