"""When a step cannot be run: finds the op at fault, and saves the rest of the work."""

from collections.abc import Iterable, Sequence

from lazytpu.errors import CompileError
from lazytpu.execute import kernel_refusals, programs
from lazytpu.execute.programs import StepRefusedError
from lazytpu.ir import Function, Layout, Node, Recording, primitives
from lazytpu.ir.source import describe
from lazytpu.lowering.partitioning import MeshConflictError
from lazytpu.lowering.program import LoweringError, location_of, lower
from lazytpu.lowering.target import Target
from lazytpu.passes import pipeline
from lazytpu.passes.attention import KernelError
from lazytpu.runtime import executables, memory
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import Tape

REFUSALS = (StepRefusedError, LoweringError, MeshConflictError, KernelError)
Refusal = StepRefusedError | LoweringError | MeshConflictError | KernelError

_LONGEST_QUOTE = 2000
#: XLA gives these no memory of their own, unless the program returns them.
_WEIGHTLESS = {"stablehlo.broadcast_in_dim", "stablehlo.iota", "stablehlo.reshape"}


def drop_failed_work(tape: Tape, refusal: Refusal, target: Target) -> CompileError | None:
    """Takes the op at fault, and all that depends on it, out of the pending work.

    If padding may be at fault, the work stays, and is tried with less or none. So it is
    without attention kernels.
    """
    if isinstance(refusal, KernelError):
        kernel_refusals.give_up([refusal.kernel], str(refusal))
        return None
    if isinstance(refusal, StepRefusedError):
        programs.discard(refusal.program, target)
        if kernel_refusals.give_up(refusal.program.artifact.code.kernels, str(refusal), tape.epoch):
            return None
        if (padding := refusal.program.padding) is not None:
            series, bucket = padding.choice.series, padding.choice.bucket
            series.withdraw(bucket, str(refusal)[:200], refusal.out_of_memory)
            return None
        find = _hungriest if refusal.out_of_memory else _refused_op
        culprit, reason = refusal.origin(find(refusal, target)), str(refusal)
    else:
        is_fault = isinstance(refusal, LoweringError)
        culprit, reason = refusal.node, repr(refusal.__cause__) if is_fault else str(refusal)
    error = CompileError(
        f"cannot run {culprit.op!r}, at {describe(culprit.source)}: {reason[:_LONGEST_QUOTE]}\n"
        "The other pending work was done. In-place updates that depend on this op were not applied."
    )
    drop(tape, {culprit.value, *culprit.results}, str(error))
    return error


def drop(tape: Tape, values: Iterable[int], why: str) -> None:
    """Takes these values, and all that depends on them, out of the pending work."""
    tainted = _abort_transactions(tape, tape.dependents(values))
    tape.checks = [value for value in tape.checks if value not in tainted]
    for storage in tape.live_storages():
        if storage.value in tainted and storage.value != storage.input:
            _roll_back(storage, tainted, why)


def _abort_transactions(tape: Tape, tainted: set[int]) -> set[int]:
    """An optimizer's step is applied whole or not at all, its counts on the host included."""
    aborted = []
    for transaction in tape.transactions:
        storages = transaction.before.storages()
        values = (value for storage in storages for value in storage.past_values())
        written = {value for value in values if value in transaction.values} - tape.inputs.keys()
        if not tainted.isdisjoint(written):
            tainted = tape.dependents(tainted | written)
            aborted.append(transaction)
    for transaction in reversed(aborted):
        tape.transactions.remove(transaction)
        transaction.undo()
    return tainted


def _function_of(refusal: StepRefusedError) -> Function:
    return refusal.recording.function(
        refusal.program.out_spec.outputs, refusal.program.out_spec.checks
    )


def _hungriest(refusal: StepRefusedError, target: Target) -> Node:
    """The op with the largest result or temporary. Of equals the last, as in eager."""
    program, function = refusal.program, _function_of(refusal)
    makers = {value: node for node in function.nodes for value in node.results}
    sizes = [
        (refusal.recording.type_of(value).nbytes, makers[value])
        for value, donor, _ in program.out_spec.described_outputs()
        if donor is None
    ]
    if not memory.gauge.shortfall(program.least_new_bytes()):
        dynamic = program.interface.assumptions.dynamic
        module, _ = programs.lower_step(refusal.recording, program.out_spec, target, dynamic)
        nodes = {location_of(node, position): node for position, node in enumerate(function.nodes)}
        sizes += [
            (sum(module.types[result].nbytes for result in x.results), nodes[x.location])
            for x in module.main.instructions
            if x.location and x.name not in _WEIGHTLESS
        ]
    sizes = sizes or [(0, function.largest())]
    return max(sizes, key=lambda pair: (pair[0], pair[1].value))[1]


def _refused_op(refusal: StepRefusedError, target: Target) -> Node:
    """XLA's message mostly has the op's location. If not, each signature is tried, just once."""
    function, message = _function_of(refusal), str(refusal)
    for position, node in enumerate(function.nodes):
        if f'{location_of(node, position)}"' in message:
            return node
    firsts = {node.op: node for node in reversed(function.nodes)}.values()
    glue = (primitives.INPUT, primitives.SHARD)
    suspects = sorted((x for x in firsts if x.op.target not in glue), key=lambda x: x.value)
    while len(suspects) > 1:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        suspects = first if _is_refused(first, target) else second
    return suspects[0] if suspects and _is_refused(suspects, target) else function.largest()


def _is_refused(nodes: Sequence[Node], target: Target) -> bool:
    """Whether XLA refuses these ops side by side, each on inputs of its own."""
    apart, outputs = Recording([], {}, {}), list[int]()
    for node in nodes:
        inputs = [primitives.input_op(Layout.contiguous(*type_)) for type_ in node.op.operands]
        first = apart.append(node.op, [apart.append(op, ()) for op in inputs], node.numbers)
        outputs += range(first, first + len(node.op.results))
    module, _ = lower(apart.function(outputs), target)
    try:
        executables.compile_code(pipeline.to_code(module), quick=True)
    except executables.RefusedError as refusal:
        return not refusal.out_of_memory
    return False


def _roll_back(storage: Storage, tainted: set[int], why: str) -> None:
    """Gives the storage its last value that can be computed, or else marks it as lost."""
    while storage.history is not None:
        value, layout, storage.history = storage.history
        if layout.type.nbytes != storage.nbytes:
            break
        storage.layout = layout
        if value is None or value == storage.input:
            storage.assign(storage.buffer)
            return
        if value not in tainted:
            storage.value = value
            return
    storage.assign(CompileError(why.partition("\n")[0]))
