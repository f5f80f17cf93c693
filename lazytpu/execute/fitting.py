"""Makes a step fit the device's memory before an executor runs it.

An estimate decides whether a plan is needed, and the compiler has the last word: after a refusal
the step is planned again, more tightly. No choice depends on a clock or on the disk cache.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from lazytpu import collector, counters, settings
from lazytpu.diagnostics import journal
from lazytpu.errors import PerformanceWarning
from lazytpu.execute import programs
from lazytpu.execute.executor import Executor
from lazytpu.execute.programs import StepRefusedError
from lazytpu.ir import Function, primitives
from lazytpu.ir.sharding import device_count
from lazytpu.lowering.partitioning import MeshConflictError
from lazytpu.lowering.program import LoweringError
from lazytpu.memory import fitted, history, planning
from lazytpu.memory.fitted import Fitted
from lazytpu.memory.liveness import Liveness
from lazytpu.memory.planning import Outputs
from lazytpu.memory.policy import POLICY
from lazytpu.runtime.rendezvous import WithdrawnError
from lazytpu.tape.step import Step
from lazytpu.tape.storage import Storage

_MOST_FITS = 16


def run(
    executor: Executor,
    step: Step,
    launch: Callable[[Step], None],
    reading: Sequence[Storage] = (),
    can_retry_jointly: Callable[[], bool] | None = None,
) -> None:
    """Calls `launch` with the step, or with one that does the same in less memory.

    Ranks hear of each other's refusals. They must all try equally often, whatever each can save.
    """
    # Asking for the limit starts the device, which a barrier with nothing pending must not do.
    limit = executor.memory_limit() if step.recording.entries else None
    if limit is None and not fitted.postponed:
        return launch(step)
    step.memo = {} if step.memo is None else step.memo
    known = programs.entry_of(step, executor.target).fits
    key = step.out_spec, limit, *_positions(step, reading)
    current = known.get(key, False)
    if current is False or (current and not current.serves(step)):
        if len(known) >= _MOST_FITS:
            known.clear()
        current = known[key] = _Planner(executor, step, reading).first()
    refusals: list[Any] = []
    try:
        while not _is_launched(current, step, launch, refusals):
            is_own = isinstance(refusals[-1], StepRefusedError)
            is_padded = is_own and refusals[-1].program.padding is not None
            if limit is None or (is_padded and not (current and current.plan.saves)):
                raise refusals[-1]
            planner = _Planner(executor, step, reading)
            if can_retry_jointly is not None:
                goes_on = can_retry_jointly() and len(refusals) <= len(POLICY.joint_scales)
                current = planner.scaled(len(refusals)) if goes_on else None
            else:
                current = planner.tighter(current, refusals) if is_own else None
                goes_on = current is not None
            if not goes_on:
                if is_padded:  # it is tried with less padding
                    raise refusals[-1]
                planner.give_up()
                del known[key]  # the user may free memory, and try again
                raise min(reversed(refusals), key=lambda x: getattr(x, "needed", 0) or math.inf)
            known[key] = current
    finally:
        refusals.clear()  # or a cycle through the traceback would keep the step's buffers
    return None


def _is_launched(
    plan: Fitted | None, step: Step, launch: Callable[[Step], None], refusals: list[Any]
) -> bool:
    """Notes a refusal for lack of memory, and raises any other. They name the step's own nodes."""
    try:
        launch(plan.step_for(step) if plan else step)
    except StepRefusedError as refusal:
        if plan:
            inner = refusal.origin
            refusal.origin = lambda node: plan.origin(inner(node))
        if not refusal.out_of_memory:
            raise
        refusals.append(refusal.with_traceback(None))
    except WithdrawnError as refusal:
        refusals.append(refusal.with_traceback(None))
    except (LoweringError, MeshConflictError) as error:
        error.node = plan.origin(error.node) if plan else error.node
        raise
    else:
        return True
    return False


def _positions(step: Step, reading: Sequence[Storage]) -> tuple[tuple[int, ...], ...]:
    """Of the outputs that are being read, and of those that have been postponed before."""
    found = []
    for group in ({*reading}, {*fitted.postponed}):
        pairs = enumerate(step.destinations) if group else ()
        found.append(tuple([i for i, storage in pairs if storage in group]))
    return (*found,)


class _Planner:
    """Estimates are for whole tensors. Each device of a mesh is taken to hold an equal part."""

    def __init__(self, executor: Executor, step: Step, reading: Sequence[Storage]) -> None:
        self._executor, self._step = executor, step
        meshes = [how.mesh for _, how in step.out_spec.sharded_inputs() if how.is_split]
        self._ways = max(map(device_count, meshes), default=1)
        donors, (read, postponed) = step.out_spec.donors, _positions(step, reading)
        self._outputs = Outputs(donors)
        if step.is_whole and step.whole is None:  # or other work is waiting for its outputs
            optional = frozenset(i for i, x in enumerate(donors) if x is None).difference(read)
            is_read = bool(read) and executor.host_count == 1  # hosts must all run one program
            self._outputs = Outputs(donors, optional, optional.intersection(postponed), is_read)

    @functools.cached_property
    def _function(self) -> Function:
        return self._step.function()

    @functools.cached_property
    def _lesson(self) -> history.Lesson:
        return history.lesson_for(self._function)

    @functools.cached_property
    def _all_results(self) -> int:
        """A bound on the estimate, which takes no walk of the function."""
        entries = self._step.recording.entries
        ops = (entry[0] for entry in entries if entry and entry[0].target != primitives.INPUT)
        return sum(layout.type.nbytes for op in ops for layout in op.results)

    def _room(self) -> int:
        return self._executor.free_bytes(self._step) * self._ways

    def _budget(self) -> float:
        return POLICY.budget(self._room(), self._executor.target.platform)

    def first(self) -> Fitted | None:
        found = None
        if self._executor.memory_limit() is not None and self._is_over():
            self._executor.free_garbage()
            if self._is_over():
                found = self._plan(self._budget() * self._lesson.scale)
        return found or (self._plan(math.inf) if self._outputs.postponed else None)

    def _is_over(self) -> bool:
        room, outputs = self._room(), self._outputs
        if history.has_refusals() and self._all_results >= self._lesson.refused * room > 0:
            return True
        if self._all_results <= POLICY.aim * room:
            return False
        function = self._function
        held = sum(function.types[function.outputs[i]].nbytes for i in outputs.optional)
        if outputs.is_read and held > POLICY.aim * room:  # its backward pass would have no room
            return True
        return Liveness(function, outputs.donors).peak > POLICY.surely_over * room

    def tighter(self, last: Fitted | None, refusals: Sequence[StepRefusedError]) -> Fitted | None:
        """Unless there is none that is worth a compile."""
        room, needed, lesson = self._room(), refusals[-1].needed * self._ways, self._lesson
        if room <= 0 or len(refusals) > POLICY.attempts:
            return None
        usual = self._budget()
        if last is None or not last.plan.saves:
            lesson.note_refusal(self._all_results / max(needed, room))
            return self._plan(usual * lesson.scale)
        cut = POLICY.aim * room / needed if needed > room else POLICY.blind_cut
        cut /= 4 if len(refusals) == POLICY.attempts else 1
        budget = min(usual, cut * last.plan.peak)
        found = self._plan(budget)
        if found is None or found.plan.peak * POLICY.rung >= last.plan.peak:
            return None
        lesson.scale = budget / usual
        return found

    def scaled(self, attempt: int) -> Fitted | None:
        """For ranks, of which only some know by how much the last attempt has missed."""
        self._lesson.note_refusal(self._all_results / max(self._room(), 1))
        self._lesson.scale = min(self._lesson.scale, POLICY.joint_scales[attempt - 1])
        return self._plan(self._budget() * self._lesson.scale)

    def give_up(self) -> None:
        """A smaller batch is not to be planned as tightly as this one was."""
        self._lesson.scale = 1

    def _plan(self, budget: float) -> Fitted | None:
        if 0 < budget < math.inf:
            budget = POLICY.rung ** math.floor(math.log(budget, POLICY.rung))
        with counters.timed("lowering"), collector.paused():
            try:
                plan = planning.plan(self._function, self._outputs, budget, self._executor.target)
            except Exception as error:  # as from a rule, whose failure the lowering then reports
                if settings.checks_itself("programs"):
                    raise
                journal.warn(f"this step cannot be planned to fit: {error!r}", PerformanceWarning)
                return None
            return Fitted(plan, self._step.out_spec) if plan.saves or plan.deferred else None
