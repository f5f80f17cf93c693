"""`graph()` and `last_graph()`: a step, to be looked at."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from rich.text import Text

from lazytpu import counters, ir
from lazytpu.diagnostics import naming, styles
from lazytpu.diagnostics.tpu_report import TPUReport
from lazytpu.errors import CompileError, LazyTPUError
from lazytpu.frontend import journal, programs, step
from lazytpu.frontend.storage import Storage
from lazytpu.frontend.tape import Tape, state
from lazytpu.frontend.tensor import LazyTPUTensor
from lazytpu.ir import primitives
from lazytpu.ir.numbers import Slot
from lazytpu.ir.printing import Labels, Listing
from lazytpu.ir.sharding import Sharding, describe_mesh
from lazytpu.ir.source import describe
from lazytpu.lowering.partitioning import MeshConflictError, SeveralMeshesError
from lazytpu.lowering.program import LoweringError, Program
from lazytpu.runtime import executables

_LISTED_INLINE, _LINES_INLINE = 16, 100


class Graph:
    """One step's ops. Get it from `graph()` or `last_graph()`.

    It is a snapshot that holds no device memory. Nothing on it runs the step, counts in
    `metrics()`, or changes what is compiled later.
    """

    def __init__(self, title: str, graph: ir.Graph, program: Program | str, labels: Labels) -> None:
        #: The program, or else the reason that there is none.
        self._lowered = program
        self._title, self._graph, self._labels = title, graph, labels

    @functools.cached_property
    def _listing(self) -> Listing:
        return Listing(self._graph, self._labels)

    def __str__(self) -> str:
        return "\n".join(self._listing.lines())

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
        from lazytpu.diagnostics import graph_page  # only this needs the layout library

        lowered = self._lowered
        text = lowered if isinstance(lowered, str) else lowered.text
        return graph_page.render(self._listing, text, self._title)

    @property
    def _program(self) -> Program:
        if isinstance(self._lowered, str):
            raise CompileError(self._lowered)
        return self._lowered

    def stablehlo(self) -> str:
        """The text that XLA compiles."""
        return self._program.text

    def hlo(self) -> str:
        """XLA's optimized program for the platform in use. It takes a compile."""
        try:
            with _uncounted():
                executable = executables.compile_text(self.stablehlo())
        except executables.RefusedError as refusal:
            raise CompileError(f"XLA refuses this program: {refusal}") from None
        return "\n".join(module.to_string() for module in executable.hlo_modules())

    def compile_for(self, topology: str) -> TPUReport:
        """The TPU compiler's verdict for a slice such as `"v5e:2x2"`. It needs no TPU."""
        return TPUReport.compile(self.stablehlo(), topology).with_passes_of(self._program.module)


def graph(*tensors: torch.Tensor) -> Graph:
    """The pending work behind these tensors, or with none, what `mark_step()` would launch."""
    for tensor in tensors:
        if not isinstance(tensor, LazyTPUTensor):
            found = f"one on {tensor.device}" if torch.is_tensor(tensor) else type(tensor).__name__
            raise TypeError(f"graph() takes tensors on the lazytpu device, not {found}")
    with _uncounted():
        tape = state.tape
        moving = programs.moving_slots(tape)
        if tensors:
            tape, demand = _behind(tape, tensors)
        else:
            demand = programs.Demand.of(tape, step.pending_storages(tape))
        program = _lower(tape, demand, moving)
        pending = tape.graph(demand.outputs, demand.checks)
        holders = _inputs(tape.owners) | {s.value: s for s in step.pending_storages(tape)[::-1]}
        labels = naming.label(pending, holders)
        if isinstance(program, Program):
            _add_shardings(labels, pending, program)
        return Graph("Pending graph", pending, program, labels)


def last_graph() -> Graph:
    """The graph that was launched last, by `mark_step()` or by a read of a tensor's values."""
    with state.lock:
        if not journal.last_launch:
            raise LazyTPUError("no graph has been launched yet. graph() shows the pending work.")
        launch = journal.last_launch[-1]
        # A storage remembers its last value until the next step uses it.
        demand = launch.variant.demand
        outputs = set(demand.outputs)
        settled = (s for ref in launch.written[::-1] if (s := ref()) and s.epoch is None)
        holders = {s.value: s for s in settled if s.value in outputs} | _inputs(launch.owners)
        for output, donor in zip(demand.outputs, demand.donors, strict=True):
            if donor in holders:
                holders[output] = holders[donor]
        launched, variant = launch.graph(), launch.variant
        labels = naming.label(launched, holders)
        _add_shardings(labels, launched, variant.program, variant.shardings)
        return Graph("Last graph", launched, variant.program, labels)


def _lower(tape: Tape, demand: programs.Demand, moving: frozenset[Slot]) -> Program | str:
    """A graph that cannot be lowered can still be read."""
    try:
        return programs.lower_demand(tape, demand, moving)
    except (LoweringError, MeshConflictError) as error:
        place = describe(error.node.source)
        return f"cannot lower {error.node.op!r}, at {place}: {error.__cause__ or error}"
    except SeveralMeshesError as error:
        return f"{error}. Give graph() the tensors of one mesh."


def _add_shardings(
    labels: Labels, graph: ir.Graph, program: Program, chosen: Sequence[Sharding] = ()
) -> None:
    """`chosen` has the outputs' shardings, which are all known only after a compile."""
    plan = program.partitioning
    if plan is not None:
        known = [*plan.inputs.items(), *zip(graph.outputs, chosen or plan.outputs, strict=False)]
        known += [(n.value, n.op.args[1]) for n in graph.nodes if n.op.target == primitives.SHARD]
        labels.mesh = describe_mesh(plan.mesh)
        labels.shardings = {value: repr(how) for value, how in known if how and how.is_split}


def _inputs(owners: Mapping[int, weakref.ref[Storage]]) -> dict[int, Storage]:
    return {value: storage for value, owner in owners.items() if (storage := owner()) is not None}


def _behind(tape: Tape, tensors: Sequence[torch.Tensor]) -> tuple[Tape, programs.Demand]:
    """A copy of the tape that also reads the tensors' views, and what their part of it returns."""
    scratch = copy.copy(tape)
    scratch.entries = list(tape.entries)
    scratch.numbers, scratch.sources = dict(tape.numbers), dict(tape.sources)
    wanted: list[Storage] = []
    for ref in dict.fromkeys(tensor._ref for tensor in tensors):  # type: ignore[attr-defined]
        storage = ref[0]
        if step.is_pending(storage):
            value = scratch.read(ref)
            if value != storage.value:
                scratch.sources[value] = None  # taking a view records no line
                storage = Storage(ref[1])
                storage.value = value
            wanted.append(storage)
    # What is computed on the way and still held would be returned too, and takes memory.
    on_the_way = scratch.graph(storage.value for storage in wanted).types()
    wanted += [s for s in step.pending_storages(tape) if s.value in on_the_way]
    scratch.checks = []
    return scratch, programs.Demand.of(scratch, list(dict.fromkeys(wanted)))


@contextlib.contextmanager
def _uncounted() -> Iterator[None]:
    with state.lock:
        before = copy.deepcopy(vars(counters.totals))
        try:
            yield
        finally:
            vars(counters.totals).update(before)
