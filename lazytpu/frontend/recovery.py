"""When a step cannot be compiled: finds the op at fault, and saves the rest of the work."""

import bisect

from lazytpu.errors import CompileError
from lazytpu.frontend.programs import Demand, moving_slots
from lazytpu.frontend.storage import Storage
from lazytpu.frontend.tape import Tape
from lazytpu.ir import Graph, Node
from lazytpu.ir.primitives import INPUT
from lazytpu.ir.source import describe
from lazytpu.lowering.partitioning import MeshConflictError
from lazytpu.lowering.program import LoweringError, lower
from lazytpu.runtime import executables

_LONGEST_QUOTE = 2000


def drop_failed_work(tape: Tape, demand: Demand, refusal: Exception) -> CompileError:
    """Takes the op at fault, and all that depends on it, out of the pending work."""
    graph = tape.graph(demand.outputs, demand.checks)
    if isinstance(refusal, LoweringError):
        culprit, reason = refusal.node, repr(refusal.__cause__)
    elif isinstance(refusal, MeshConflictError):
        culprit, reason = refusal.node, str(refusal)
    elif isinstance(refusal, executables.RefusedError) and refusal.out_of_memory:
        culprit, reason = largest(graph), str(refusal)
    else:
        culprit, reason = _first_refused(tape, graph), str(refusal)
    error = CompileError(
        f"cannot run {culprit.op!r}, at {describe(culprit.source)}: {reason[:_LONGEST_QUOTE]}\n"
        "The other pending work was done. In-place updates that depend on this op were not applied."
    )
    tainted = graph.dependents(culprit)
    tape.checks = [value for value in tape.checks if value not in tainted]
    for storage in tape.live_storages():
        if storage.value in tainted and storage.value != storage.input:
            _roll_back(storage, tainted, error)
    return error


def largest(graph: Graph) -> Node:
    def size(node: Node) -> tuple[bool, int]:
        return node.op.target != INPUT, sum(layout.type.nbytes for layout in node.op.results)

    return max(graph.nodes, key=size)


def _first_refused(tape: Tape, graph: Graph) -> Node:
    moving = moving_slots(tape)

    def is_refused(last: int) -> bool:
        nodes = graph.nodes[: last + 1]
        outputs = tuple(value for node in nodes for value in node.results)
        try:
            executables.compile_text(lower(Graph(nodes, outputs), moving=moving).text)
        except executables.RefusedError:
            return True
        return False

    first = bisect.bisect_left(range(len(graph.nodes)), True, key=is_refused)
    return graph.nodes[first] if first < len(graph.nodes) else largest(graph)


def _roll_back(storage: Storage, tainted: set[int], error: CompileError) -> None:
    """Gives the storage its last value that can be computed, or else marks it as lost."""
    while storage.history is not None:
        value, layout, storage.history = storage.history
        if layout.type.nbytes != storage.nbytes:
            break
        storage.layout = layout
        if value is None or value == storage.input:
            storage.settle(storage.buffer)
            return
        if value not in tainted:
            storage.value = value
            return
    storage.settle(CompileError(str(error).partition("\n")[0]))
