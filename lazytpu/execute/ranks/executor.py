"""The executor of a process that is one rank among several."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lazytpu.diagnostics import journal
from lazytpu.errors import CompileError, LazyTPUError
from lazytpu.execute import in_flight, recovery
from lazytpu.execute.executor import Peeked
from lazytpu.execute.meshes import OnMeshes
from lazytpu.execute.one_device import Run
from lazytpu.execute.program import Program
from lazytpu.execute.ranks import offers, pieces, sharing
from lazytpu.execute.ranks.offers import Terms
from lazytpu.execute.ranks.pieces import Piece, Remainder
from lazytpu.ir import Recording, source
from lazytpu.ir.collectives import COLLECTIVE, call_of
from lazytpu.runtime import buffers, client, executables
from lazytpu.runtime.meetings import Meetings, RankLostError
from lazytpu.tape.step import Demand, Step
from lazytpu.tape.storage import Storage
from lazytpu.tape.tape import Tape, state


def collectives_among(recording: Recording, checks: Iterable[int]) -> list[int]:
    entries: list[Any] = recording.entries
    return [node for node in checks if entries[node][0].target == COLLECTIVE]


class AmongRanks(OnMeshes):
    device_count = 1

    def __init__(self, meetings: Meetings) -> None:
        self.meetings = meetings
        #: The status of the last program that was shared.
        self.last_shared: buffers.Buffer | None = None

    def run(self, step: Step, cause: str, reading: Sequence[Storage] = ()) -> Peeked | None:
        collectives = collectives_among(step.recording, step.demand.checks)
        if not collectives:
            return super().run(step, cause, reading)
        try:
            self._run_with_others(step, cause)
        except BaseException as error:
            # Some may have run, so none can be tried again.
            recovery.drop(state.tape, collectives, str(error) or type(error).__name__)
            raise
        return None

    def serve_waiting_ranks(self) -> None:
        """Runs the pending work if another rank waits for it. An error waits for the next barrier.

        Call it with the lock held.
        """
        tape: Any = state.tape
        calls = [call_of(tape.entries[node][0]) for node in collectives_among(tape, tape.checks)]
        rows = set() if self.meetings.failure else set(map(offers.members, calls))
        with contextlib.suppress(RuntimeError):
            if any(map(self.meetings.is_awaited, rows)):
                self._run_with_others(tape.take(with_shardings=True), journal.OTHER_RANK)

    def _run_with_others(self, step: Step, cause: str) -> None:
        progress = _Progress(self, step, cause)
        try:
            if step.demand.placement:
                raise LazyTPUError("a step cannot have both collectives and tensors on a Mesh")
            progress.finish()
        except BaseException as error:
            self.meetings.fail(str(error) or type(error).__name__)
            if isinstance(error, RankLostError | offers.RanksDisagreeError) and progress.rest:
                place = step.recording.sources.get(progress.rest.collectives[0])
                raise type(error)(
                    f"{error}\nThe call here is at {source.describe(place)}."
                ) from None
            raise


class _Progress:
    """One step on its way. Storages keep their old values until its last piece is launched."""

    def __init__(self, executor: AmongRanks, step: Step, cause: str) -> None:
        self.executor, self.step, self.cause = executor, step, cause
        self.rest: Remainder | None = None
        #: The buffer of each value that earlier pieces have made, while it is needed.
        self.made: dict[int, Any] = {}
        self.has_launched = False

    def finish(self) -> None:
        self.rest = pieces.whole_of(self.step)
        while (rest := self.rest) is not None:
            if not rest.collectives:
                self._run_alone(rest.everything, is_last=True)
                continue
            terms = offers.negotiate(self.executor.meetings, rest)
            if terms.is_all_alike and self._share(rest.everything, terms, is_last=True):
                continue
            if terms.alike and self._share(rest.through(terms.alike), terms, is_last=False):
                continue
            # Ranks that have nothing left to do alone can differ only in how XLA is set up.
            alone = rest.before(terms.wave)
            if terms.alike and not any(map(int, self._meet(terms, str(len(alone.nodes))))):
                if not self._share(rest.through(1), terms, is_last=False):
                    raise offers.RanksDisagreeError("the ranks lower one collective differently")
            else:
                self._run_alone(alone, is_last=False)

    def _meet(self, terms: Terms, message: str) -> list[str]:
        assert self.rest is not None
        return self.executor.meetings.meet(terms.ranks, message, self.rest.calls[0].timeout)

    def _run_alone(self, piece: Piece, is_last: bool) -> None:
        demand = piece.last_demand[0] if is_last else piece.demand(piece.handed_on)
        part, done = self._step_of(piece, demand), self._taker(piece, demand, is_last)
        if not (demand.outputs or demand.checks):
            return done(())
        while True:
            try:
                return self.executor.launch(
                    part, self.cause, functools.partial(_PieceRun, take=done)
                )
            except recovery.REFUSALS as refusal:
                self._raise_unless_padded(refusal)

    def _share(self, piece: Piece, terms: Terms, is_last: bool) -> bool:
        """Runs it as one program in all the ranks, if that can be done."""
        executor, start = self.executor, time.perf_counter()
        if is_last:
            demand = piece.last_demand[0]
        else:  # the program hands on what any rank needs
            wishes = self._meet(terms, json.dumps([*piece.handed_on]))
            demand = piece.demand(sorted({x for wish in set(wishes) for x in json.loads(wish)}))
        part = self._step_of(piece, demand)

        def meet(message: str) -> list[str]:
            return self._meet(terms, message)

        def get_ready() -> None:
            if executor.last_shared is not None and client.get().platform == "cpu":
                with contextlib.suppress(RuntimeError):  # a small program could overtake it there
                    buffers.wait(executor.last_shared)
            meet("ready")

        try:
            program = sharing.common_program(piece, part, terms, executor.target, meet)
            if program is None:
                return False
            run = _PieceRun(part, program, self._taker(piece, demand, is_last), get_ready)
            executor.start(run, range(len(demand.outputs)), self.cause, start)
        except recovery.REFUSALS as refusal:
            self._raise_unless_padded(refusal)
        executor.last_shared = in_flight.latest()
        return True

    def _raise_unless_padded(self, refusal: recovery.Refusal) -> None:
        if error := recovery.drop_failed_work(Tape(), refusal, self.executor.target):
            raise CompileError(str(error).partition("\n")[0]) from None

    def _step_of(self, piece: Piece, demand: Demand) -> Step:
        whole, made = self.step, self.made
        numbers, sources = whole.recording.numbers, whole.recording.sources
        nodes, inputs = piece.own_nodes.items(), piece.own_inputs.items()
        recording = Recording(
            piece.entries,
            {own: numbers[node] for node, own in nodes if node in numbers},
            {own: sources.get(value) for value, own in (*nodes, *inputs)},
        )
        held = {own: made[value] if value in made else whole.inputs[value] for value, own in inputs}
        owners = {own: whole.owners.get(value, _no_owner) for value, own in inputs}
        part = _Part(recording, demand, held, owners, ())  # type: ignore[arg-type]
        part.whole, part.is_continued = whole, self.has_launched
        return part

    def _taker(
        self, piece: Piece, demand: Demand, is_last: bool
    ) -> Callable[[Iterable[Any]], None]:
        """What becomes of the piece's results."""

        def hand_on(results: Iterable[Any]) -> None:
            fresh = dict(zip(demand.outputs, results, strict=True))
            kept = {value: held for value, held in self.made.items() if value in piece.rest.needs}
            self.made = kept | {value: fresh[own] for own, value in piece.handed_on.items()}
            self.rest = piece.rest
            self.has_launched |= bool(demand.outputs or demand.checks)

        def commit(results: Iterable[Any]) -> None:
            fresh = dict(zip(piece.last_demand[1], results, strict=True))
            outputs = enumerate(self.step.demand.outputs)
            state.commit(self.step, [fresh[i] if i in fresh else self.made[x] for i, x in outputs])
            self.rest = None

        return commit if is_last else hand_on


def _no_owner() -> None:
    pass


class _Part(Step):
    def replace_input(self, value: int, buffer: Any) -> None:
        """Its values are not the tape's, so they say nothing of a storage."""
        self.inputs[value] = buffer


class _PieceRun(Run):
    def __init__(
        self,
        step: Step,
        program: Program,
        take: Callable[[Iterable[Any]], None],
        get_ready: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(step, program)
        self._take, self._get_ready = take, get_ready

    def arguments(self, executable: executables.Executable) -> list[buffers.Buffer]:
        """The ranks meet last, and then none may keep the others waiting."""
        arguments = super().arguments(executable)
        self._get_ready()
        return arguments

    def commit(self, results: Iterable[Any]) -> None:
        self._take(results)
