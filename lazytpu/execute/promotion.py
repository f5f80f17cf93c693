"""Decides whether a step runs in pieces or as one program.

The two round differently. So the choice depends only on the steps that came before: never on a
clock, on the disk cache, or on whether a background compile has ended.
"""

import time
from collections.abc import Sequence

from lazytpu import progress, settings
from lazytpu.diagnostics import journal
from lazytpu.execute import programs
from lazytpu.execute.pieces import InPieces
from lazytpu.execute.program import Program
from lazytpu.ir.source import BACKWARD
from lazytpu.lowering.target import Target
from lazytpu.pieces import schedules
from lazytpu.pieces.policy import POLICY
from lazytpu.pieces.schedules import Schedule
from lazytpu.runtime import executables, memory
from lazytpu.tape.step import Step

#: A padded step has exact programs for its first sizes, which may never come again.
_RUNS_TO_PREFETCH = 3
_LOOP_STAYS = "Its long loops stay in pieces, so that the compiler never unrolls them."


def choose(step: Step, target: Target) -> tuple[Program, Sequence[int]] | InPieces:
    """Its one program, as `programs.find` gives it, or its pieces."""
    entry = programs.entry_of(step, target)
    if (schedule := entry.schedule) is None:
        if not settings.cuts_steps():
            return programs.find(step, target, entry)
        schedule = entry.schedule = schedules.schedule_of(step)
    schedule.count_run()
    cuts = schedule.cuts
    if not (cuts.at_first and settings.cuts_steps()) or target.hosts > 1:
        return programs.find(step, target, entry)
    if schedule.may_promote and not cuts.is_long and schedule.runs >= POLICY.settled_runs:
        schedule.cuts = cuts._replace(at_first=())  # it is small, and has stopped differing
        return programs.find(step, target, entry)
    with progress.for_step(step.recording):
        return _pieces_or_promoted(step, target, entry, schedule)


def _pieces_or_promoted(
    step: Step, target: Target, entry: programs.Entry, schedule: Schedule
) -> tuple[Program, Sequence[int]] | InPieces:
    cuts = schedule.cuts
    if schedule.may_promote and schedule.runs >= POLICY.runs_to_compile:
        if cuts.promoted:
            fewer = InPieces(
                step, schedule.plan(step, entry, is_promoted=True), target, _LOOP_STAYS
            )
            if _are_due(schedule, fewer.programs):
                fewer.compile()
                return fewer
        else:
            found = programs.find(step, target, entry)
            if _are_due(schedule, [found[0]]):
                return found
    try:
        pieces = InPieces(
            step, schedule.plan(step, entry, is_promoted=False), target, _outlook(schedule)
        )
        pieces.compile()
    except programs.StepRefusedError as refusal:
        if not refusal.out_of_memory or refusal.program.padding or cuts.promoted:
            raise
        if any(raw and raw[-1] is BACKWARD for raw in step.recording.sources.values()):
            raise  # recomputation saves more, and sooner
        return programs.find(step, target, entry)  # in one program XLA may need less memory
    return pieces


def _outlook(schedule: Schedule) -> str:
    if not schedule.may_promote:
        return "XLA refused it as one program, so it stays in pieces."
    if schedule.cuts.promoted:
        return _LOOP_STAYS
    runs = POLICY.runs_to_compile + POLICY.runs_to_switch - 1
    runs = runs if schedule.cuts.is_long else POLICY.settled_runs
    return f"It becomes one program once the same step has come {runs} times."


def _are_due(schedule: Schedule, promoted: Sequence[Program]) -> bool:
    """Counts a run that they could have served. At the last, it waits for their compiles."""
    waiting = {x.artifact: x for x in promoted if x.artifact.runs_waited < POLICY.runs_to_switch}
    for artifact in waiting:
        artifact.runs_waited += 1
        if artifact.runs_waited == _RUNS_TO_PREFETCH:
            executables.prefetch(artifact.key, artifact.code, background=True)
    if waiting and all(x.runs_waited >= POLICY.runs_to_switch for x in waiting):
        start = time.perf_counter()
        try:
            for artifact in waiting:
                artifact.runs_waited -= 1  # Ctrl-C may end the wait
                executable, _ = executables.get(artifact.key, artifact.code)
                artifact.runs_waited += 1
                if why := memory.gauge.shortfall(sum(memory.Footprint.of(executable))):
                    raise executables.RefusedError(why)
        except executables.RefusedError:
            schedule.may_promote = False  # the pieces have run, so they go on
            return False
        journal.promoted(time.perf_counter() - start)
        return True
    return not waiting
