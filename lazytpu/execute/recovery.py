"""When a step cannot be run: finds the op at fault, and saves the rest of the work."""

import gc
import threading
from collections.abc import Callable, Iterable, Sequence

from lazytpu import interrupts
from lazytpu.errors import CompileError, OutOfMemoryError
from lazytpu.execute import failed_steps, in_flight, kernel_refusals, out_of_memory, programs
from lazytpu.execute.programs import StepRefusedError
from lazytpu.ir import Function, Layout, Node, Recording, TensorType, locations, primitives, source
from lazytpu.ir.sharding import Sharding
from lazytpu.ir.source import describe
from lazytpu.lowering.partitioning import MeshConflictError
from lazytpu.lowering.program import LoweringError, location_of, lower
from lazytpu.lowering.target import Target
from lazytpu.padding import resizing
from lazytpu.passes import pipeline
from lazytpu.passes.attention import KernelError
from lazytpu.runtime import executables, memory
from lazytpu.runtime.rendezvous import WithdrawnError
from lazytpu.tape.step import Step
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import Tape, state

REFUSALS = (StepRefusedError, LoweringError, MeshConflictError, KernelError, WithdrawnError)
Refusal = StepRefusedError | LoweringError | MeshConflictError | KernelError | WithdrawnError

_LONGEST_QUOTE, _LONGEST_OP = 2000, 200
_STEP_UNDONE = (
    "Nothing of the step was applied: weights, optimizers, running statistics and gradients are as "
    "before it."
)
_REST_DONE = (
    "The other pending work was done. In-place updates that depend on this op were not applied."
)


def is_out_of_memory(refusal: BaseException) -> bool:
    """Here or in another process, and with no padding left to give up."""
    if isinstance(refusal, StepRefusedError):
        return refusal.out_of_memory and refusal.program.padding is None
    return isinstance(refusal, WithdrawnError)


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
        kernels = refusal.program.artifact.code.kernels
        if not refusal.out_of_memory and kernel_refusals.give_up(kernels, str(refusal), tape.epoch):
            return None
        if (padding := refusal.program.padding) is not None:
            series, bucket = padding.choice.series, padding.choice.bucket
            series.withdraw(bucket, str(refusal)[:200], refusal.out_of_memory)
            return None
        culprit, reason = refusal.origin(_refused_op(refusal, target)), str(refusal)
    else:
        assert not isinstance(refusal, WithdrawnError)
        is_fault = isinstance(refusal, LoweringError)
        culprit, reason = refusal.node, repr(refusal.__cause__) if is_fault else str(refusal)
    why = f"cannot run {culprit.op!r}, at {describe(culprit.source)}: {reason[:_LONGEST_QUOTE]}"
    drop(tape, {culprit.value, *culprit.results}, CompileError(why.partition("\n")[0]))
    return CompileError(f"{why}\n{_REST_DONE}")


def drop_step(
    step: Step, refusal: Refusal, target: Target, is_at_barrier: bool
) -> OutOfMemoryError:
    """For lack of memory. A model's step goes whole, so that it can be tried again."""
    if isinstance(refusal, StepRefusedError):
        programs.discard(refusal.program, target)
    tape, function = state.tape, step.function()
    tensors = out_of_memory.largest_tensors(function, step.out_spec, target)
    culprit = tensors[0][1]
    failed = failed_steps.FailedStep(tape, function, culprit, is_at_barrier)
    error = out_of_memory.error(
        f"The largest op is {locations.clipped(repr(culprit.op), _LONGEST_OP)}, "
        f"at {out_of_memory.place_of(culprit)}, and {str(refusal)[:_LONGEST_QUOTE]}.",
        *out_of_memory.listing(function, tensors, step.out_spec.placement is not None),
        _REST_DONE if failed.first is None else _STEP_UNDONE,
    )
    with interrupts.deferred():
        transactions = [*tape.transactions]
        drop(tape, failed.values, OutOfMemoryError(str(error).partition("\n")[0]), failed.start)
        if failed.first is not None:
            failed_steps.autograd.reset([x for x in transactions if x.is_undone])
    return error


def free_garbage() -> bool:
    """Tensors in reference cycles, and inputs that no pending op needs. Says if it found any."""
    with state.lock:
        tape = state.tape
        before = memory.gauge.held(), len(tape.pending_storages())
        gc.collect()
        held = [value for storage in tape.live_storages() for value in storage.past_values()]
        needed = set(tape.function(held, tape.checks).inputs)
        for value, owner in tape.owners.items():
            if owner() is None and value not in needed:  # a cached program may yet take it
                shape = tape.type_of(value).shape
                tape.inputs[value] = resizing.placeholder(tape.inputs[value], shape)
        return (memory.gauge.held(), len(tape.pending_storages())) < before


def upload_with_room(
    upload: Callable[[], Storage], type_: TensorType, sharding: Sharding | None
) -> Storage:
    """If there is none, a forward pass that this interrupts leaves no trace in its modules."""
    nbytes = type_.nbytes // sharding.ways if sharding else type_.nbytes
    while True:
        try:
            in_flight.require_room(nbytes, "it")
            return upload()
        except (executables.NoRoomError, RuntimeError) as error:
            refusal = executables.RefusedError(reason := str(error)[:_LONGEST_QUOTE])
            if isinstance(error, RuntimeError) and not refusal.out_of_memory:
                raise
        if not free_garbage():
            break
    first_line = (
        f"Cannot upload {type_}, at {locations.printable(describe(source.here()))}: {reason}."
    )
    if threading.current_thread() is threading.main_thread():  # others load the next step's data
        with state.lock, interrupts.deferred():
            for storage, writes in failed_steps.unfinished_updates(state.tape):
                _roll_back(storage, writes, OutOfMemoryError(first_line))
    memory.gauge.failures += 1
    raise out_of_memory.error(first_line)


def drop(tape: Tape, values: Iterable[int], why: CompileError, start: int | None = None) -> None:
    """Takes these values, and all that depends on them, out of the pending work.

    A tensor that is left with no value gets `why`. Transactions that end after `start` go too.
    """
    tainted = _abort_transactions(tape, tape.dependents(values), start)
    tape.checks = [value for value in tape.checks if value not in tainted]
    for storage in tape.live_storages():
        if storage.value in tainted and storage.value != storage.input:
            _roll_back(storage, tainted, why)


def _abort_transactions(tape: Tape, tainted: set[int], start: int | None) -> set[int]:
    """An optimizer's step is applied whole or not at all, its counts on the host included."""
    aborted = []
    for transaction in tape.transactions:
        storages = transaction.before.storages()
        values = (value for storage in storages for value in storage.past_values())
        written = {value for value in values if value in transaction.values} - tape.inputs.keys()
        is_late = start is not None and transaction.values.stop > start
        if is_late or not tainted.isdisjoint(written):
            tainted = tainted if written <= tainted else tape.dependents(tainted | written)
            aborted.append(transaction)
    for transaction in reversed(aborted):
        tape.transactions.remove(transaction)
        transaction.undo()
    return tainted


def _function_of(refusal: StepRefusedError) -> Function:
    return refusal.recording.function(
        refusal.program.out_spec.outputs, refusal.program.out_spec.checks
    )


def _refused_op(refusal: StepRefusedError, target: Target) -> Node:
    """XLA's message mostly has the op's location. If not, each signature is tried, just once."""
    function, message = _function_of(refusal), str(refusal)
    for position, node in enumerate(function.nodes):
        if any(location_of(node, position) + end in message for end in '"/'):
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


def _roll_back(storage: Storage, tainted: set[int], why: CompileError) -> None:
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
    storage.assign(why)
