"""The executor of a process that is one rank among several."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lazytpu import settings
from lazytpu.diagnostics import journal
from lazytpu.errors import CompileError, LazyTPUError
from lazytpu.execute import fitting, in_flight, recovery
from lazytpu.execute.executor import Peeked
from lazytpu.execute.meshes import OnMeshes
from lazytpu.execute.one_device import Run
from lazytpu.execute.program import Program
from lazytpu.execute.ranks import offers
from lazytpu.execute.ranks.offers import RanksDisagreeError, Terms
from lazytpu.execute.ranks.pending import Pending, all_of
from lazytpu.execute.ranks.sharing import SharedStage
from lazytpu.execute.ranks.stages import Progress, Stage
from lazytpu.ir import source
from lazytpu.ir.collectives import COLLECTIVE, Call, call_of
from lazytpu.pieces import schedules
from lazytpu.runtime import buffers, client, executables
from lazytpu.runtime.rendezvous import PeerLostError, Ranks, Rendezvous, WithdrawnError
from lazytpu.tape.step import Step
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import Tape, state


def pending_calls() -> list[Call]:
    ops = (state.tape.entries[value][0] for value in state.tape.checks)
    return [call_of(op) for op in ops if op.target == COLLECTIVE]


class AmongRanks(OnMeshes):
    device_count = 1

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rendezvous = rendezvous
        #: The status of the last shared program, if it may still be running.
        self.running: buffers.Buffer | None = None
        #: Why the ranks gave up the pending work while the script was busy elsewhere.
        self._given_up: list[Exception] = []

    def run(self, step: Step, cause: str, reading: Sequence[Storage] = ()) -> Peeked | None:
        if self._given_up:
            raise self._given_up.pop()
        entries = step.recording.entries
        collectives = [x for x in step.out_spec.checks if entries[x][0].target == COLLECTIVE]
        if not collectives:
            return super().run(step, cause, reading)
        try:
            self._run_among_ranks(step, cause, reading)
        except BaseException as error:  # some collectives may have run, so none can be tried again
            if not recovery.is_out_of_memory(error):  # for which the barrier drops the whole step
                why = (str(error) or type(error).__name__).partition("\n")[0]
                recovery.drop(state.tape, collectives, CompileError(why))
            raise
        return None

    def is_awaited(self, calls: Iterable[Call]) -> bool:
        """Whether a rank that takes part in one of these calls is waiting for this one."""
        peers = {rank for call in calls for rank in call.ranks if not self.rendezvous.failure}
        return bool(peers and peers & self.rendezvous.waiting())

    def serve_waiting_ranks(self) -> None:
        """Runs pending work if another rank waits for it. The next barrier raises errors."""
        with state.lock, contextlib.suppress(RuntimeError):
            if not self._given_up and self.is_awaited(pending_calls()):
                step = state.tape.take(with_shardings=True)
                try:
                    self._run_among_ranks(step, journal.OTHER_RANK)
                except recovery.REFUSALS as refusal:
                    self._given_up.append(refusal.with_traceback(None))

    def _run_among_ranks(self, step: Step, cause: str, reading: Sequence[Storage] = ()) -> None:
        runs: list[_StepAmongRanks] = []

        def run(fitted: Step) -> None:
            runs[:] = [_StepAmongRanks(self, fitted, cause)]
            runs[0].run()

        def can_retry() -> bool:
            return not (self.rendezvous.failure or runs[0].progress.has_launched)

        fitting.run(self, step, run, reading, can_retry)


class _ChangedError(Exception):
    """Not all ranks are about to launch the program that they shared last time."""


class _StepAmongRanks:
    def __init__(self, executor: AmongRanks, step: Step, cause: str) -> None:
        self.executor, self.rendezvous = executor, executor.rendezvous
        self.step, self.cause, self.progress = step, cause, Progress(step)
        #: The members of the round that this rank comes to next, if that is known.
        self._next_round: Ranks = ()

    def run(self) -> None:
        pending: Pending | None = None
        try:
            if self.step.out_spec.placement:
                raise LazyTPUError("a step cannot have both collectives and tensors on a Mesh")
            pending = all_of(self.step)
            while pending:
                try:
                    pending = self._launch_next(pending).rest
                except recovery.REFUSALS as refusal:
                    self._raise_unless_retried(refusal)
        except BaseException as error:
            if recovery.is_out_of_memory(error):
                self._give_up(error)
                raise
            self.rendezvous.fail(str(error) or type(error).__name__)
            if isinstance(error, PeerLostError | RanksDisagreeError) and pending:
                place = source.describe(self.step.recording.sources[pending.collectives[0].value])
                raise type(error)(f"{error}\nThe call here is at {place}.") from None
            raise

    def _give_up(self, error: BaseException) -> None:
        """The ranks can try again only if one round tells all that have a part in the step."""
        if not {rank for call in pending_calls() for rank in call.ranks} <= {*self._next_round}:
            self.rendezvous.fail(f"it ran out of memory. {error}")
        elif not isinstance(error, WithdrawnError):
            self.rendezvous.withdraw(self._next_round, str(error))

    def _launch_next(self, pending: Pending) -> Stage[Pending]:
        first_round = self._next_round = pending.calls[0].members if pending.calls else ()
        if not pending.calls:
            return self._run_alone(pending.everything)
        try:
            if repeated := self._repeat(pending):
                return repeated
            terms, notes = offers.negotiate(self.rendezvous, pending, self._is_long(pending))
        except _ChangedError as changed:
            (terms,), notes = changed.args, [False]
        pending.last_shared, self._next_round = None, terms.ranks
        is_long = terms.is_all_alike and all(note is True for note in notes)
        if is_long and self._share_in_pieces(pending, terms):
            return pending.everything
        if terms.is_all_alike and self._share(pending, pending.everything, terms):
            return pending.everything
        for count in filter(None, (terms.alike, int(terms.are_ready))):
            if self._share(pending, stage := pending.cache.memoized(pending.through, count), terms):
                return stage
        if terms.are_ready:  # then they can differ only in how XLA is set up
            raise RanksDisagreeError("the ranks lower one collective differently")
        self._next_round = first_round
        return self._run_alone(pending.cache.memoized(pending.before, terms.independent))

    def _repeat(self, pending: Pending) -> Stage[Pending] | None:
        """Prepares the program that was shared last time, so that one round can confirm it."""
        shared: SharedStage | None = pending.last_shared
        if shared is None:
            return None
        part = self.progress.step_for(shared.stage, shared.out_spec)
        if (program := shared.cached_program(part)) is None:
            return None

        def confirm() -> None:
            digest = program.artifact.code.digest
            terms, notes = offers.negotiate(self.rendezvous, pending, [hash(shared.terms), digest])
            if any(note != [hash(terms), digest] for note in notes):
                raise _ChangedError(terms)

        self._launch_shared(part, program, confirm)
        return shared.stage

    def _is_long(self, pending: Pending) -> bool:
        """Whether the whole step is still to run, and is one that a single process would cut."""
        if not (pending.may_fuse and pending.is_whole and settings.cuts_steps()):
            return False
        return schedules.schedule_of(self.step).cuts.is_long

    def _share_in_pieces(self, pending: Pending, terms: Terms) -> bool:
        stage, executor, start = pending.everything, self.executor, time.perf_counter()
        timeout = pending.calls[0].timeout
        exchange = functools.partial(self.rendezvous.exchange, terms.ranks, timeout=timeout)
        shared = pending.cache.memoized(SharedStage, stage, stage.out_spec, terms)

        def prepare(step: Step, program: Program) -> Run:
            return _SharedRun(step, program, executor.running, lambda: None)

        part = self.progress.step_for(stage, stage.out_spec)
        if chosen := shared.common_pieces(part, executor.target, exchange):
            self._next_round = ()  # the others have begun
            chosen.launch(prepare, self.cause, start)
            executor.running = in_flight.latest()
        return chosen is not None

    def _share(self, pending: Pending, stage: Stage[Pending], terms: Terms) -> bool:
        """Runs the stage as one program in all the ranks, if that can be done."""
        timeout, out_spec = pending.calls[0].timeout, stage.out_spec
        exchange = functools.partial(self.rendezvous.exchange, terms.ranks, timeout=timeout)
        if stage.rest:  # the program hands on what any rank needs
            out_spec = stage.out_spec_with(set().union(*exchange(out_spec.outputs)))
        shared = pending.cache.memoized(SharedStage, stage, out_spec, terms)
        part = self.progress.step_for(stage, out_spec)
        program = shared.common_program(part, self.executor.target, exchange)
        if program is not None:
            self._launch_shared(part, program, lambda: exchange("ready"))
            pending.last_shared = shared
        return program is not None

    def _launch_shared(self, part: Step, program: Program, meet: Callable[[], Any]) -> None:
        executor, outputs = self.executor, range(len(part.out_spec.outputs))
        run = _SharedRun(part, program, executor.running, meet)
        executor.start(run, outputs, self.cause, time.perf_counter())
        executor.running = in_flight.latest()

    def _run_alone(self, stage: Stage[Pending]) -> Stage[Pending]:
        part = self.progress.step_for(stage, stage.out_spec)
        while True:
            try:
                self.executor.launch(part, self.cause, Run)
                return stage
            except recovery.REFUSALS as refusal:
                self._raise_unless_retried(refusal)

    def _raise_unless_retried(self, refusal: recovery.Refusal) -> None:
        if recovery.is_out_of_memory(refusal):
            raise refusal
        if error := recovery.drop_failed_work(Tape(), refusal, self.executor.target):
            raise CompileError(str(error).partition("\n")[0]) from None


class _SharedRun(Run):
    def __init__(
        self, step: Step, program: Program, earlier: buffers.Buffer | None, meet: Callable[[], Any]
    ) -> None:
        super().__init__(step, program)
        self._earlier, self._meet = earlier, meet

    def arguments(self, executable: executables.Executable) -> list[buffers.Buffer]:
        """The ranks meet last: one that failed after that would leave the others waiting."""
        arguments = super().arguments(executable)
        if self._earlier is not None and client.get().platform == "cpu":
            with contextlib.suppress(RuntimeError):  # a small program could overtake it there
                buffers.wait(self._earlier)
        self._meet()
        return arguments
