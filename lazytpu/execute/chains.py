"""Launches a step's pieces in turn, and hands on their results and the flag of a failed check."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lazytpu.execute.flights import Flight
from lazytpu.execute.program import Program
from lazytpu.pieces.plans import Piece
from lazytpu.runtime import buffers, client, executables
from lazytpu.tape import sharded
from lazytpu.tape.step import Step

if TYPE_CHECKING:
    from lazytpu.execute.one_device import Run

#: A launch takes its memory at once. So with this much queued, only one piece waits behind another.
_MOST_QUEUED_BYTES, _MOST_QUEUED = 2**23, 16


class Part(NamedTuple):
    piece: Piece
    step: Step
    program: Program
    positions: Sequence[int]
    """Those of the pattern's outputs among the program's."""


class Chain:
    def __init__(self, step: Step, causes: list[Flight]) -> None:
        self._step, self._causes = step, causes
        self.held = dict(step.inputs)
        self.launched, self.has_donated = 0, False
        self.flag: buffers.Buffer | None = None
        self.place: Any = None
        self._statuses: list[buffers.Buffer] = []
        self._gated: list[buffers.Buffer] = []
        self._queued: deque[tuple[buffers.Buffer, int]] = deque()
        self._started: tuple[Any, list[Any]] = None, []

    def launch(self, part: Part, prepare: Callable[[Step, Program], Run], executable: Any) -> None:
        """It can be called again if it is interrupted."""
        piece, step, program, positions = part
        run, receipt = self._started
        if not receipt or run.step is not step:
            self._wait_for_turn(program)
            run, arguments = self._prepared(part, prepare, executable)
            self._started = run, receipt = run, []
            self.has_donated |= piece.donates_an_input
            executables.launch(executable, arguments, receipt)
        results = executables.results(receipt, program.artifact.wrappers)
        outputs = run.outputs(results)
        for value in piece.dying:
            self.held.pop(value, None)
        self.held.update([(value, outputs[positions[i]]) for i, value in piece.outputs])
        if not self._statuses or self._statuses[-1] is not results[-1]:
            self._queued.append((results[-1], sum(program.artifact.footprint or ())))
            if program.interface.is_gated:
                self.flag, self.place = results[-2], run.place
                self._gated.append(results[-1])
            self._statuses.append(results[-1])
        step.inputs.clear()
        self.launched, self._started = self.launched + 1, (None, [])

    def results(self) -> list[Any]:
        """The flag and the status that the one program would have ended with."""
        return [self.flag, _Statuses(self._statuses, self._gated)]

    def _wait_for_turn(self, program: Program) -> None:
        queued, nbytes = self._queued, sum(program.artifact.footprint or ())
        # On the CPU a collective could overtake an earlier one, in one rank and not in another.
        if program.artifact.code.ranks and client.get().platform == "cpu":
            allowed = 0
        else:
            is_large = nbytes + sum(x for _, x in queued) > _MOST_QUEUED_BYTES
            allowed = 1 if is_large else _MOST_QUEUED
        with contextlib.suppress(RuntimeError):  # the step's flight reports it
            while len(queued) > allowed:
                buffers.wait(queued.popleft()[0])

    def _prepared(
        self, part: Part, prepare: Callable[[Step, Program], Run], executable: Any
    ) -> tuple[Run, list[Any]]:
        piece, step, program, _ = part
        values = dict(zip(piece.pattern.inputs, piece.function.inputs, strict=True))
        step.inputs.update({own: self.held[value] for own, value in values.items()})
        for own in piece.copied:
            (step.inputs[own],) = sharded.copies([self.held[values.pop(own)]])
        run = prepare(step, program)
        run.causes = self._causes if self.flag is None else []
        arguments = run.arguments(executable)
        if self.flag is not None and program.interface.is_gated:
            arguments[len(program.interface.inputs)] = self.flag
        for own, value in values.items():  # what was padded or replicated stays so
            if (buffer := step.inputs[own]) is not self.held[value]:
                self.held[value] = buffer
                if value in self._step.inputs:
                    self._step.replace_input(value, buffer)
        return run, arguments


class _Statuses(NamedTuple):
    """Reads as the status of the one program would."""

    all: list[buffers.Buffer]
    gated: list[buffers.Buffer]

    def is_ready(self) -> bool:
        return all(status.is_ready() for status in reversed(self.all))

    def block_until_ready(self) -> None:
        for status in self.all:
            status.block_until_ready()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """A gated status has its checks, and whether it inherited a failure or has any."""
        parts = [np.asarray(status) for status in self.gated]
        return np.concatenate([*(part[:-2] for part in parts), parts[0][-2:-1], parts[-1][-1:]])
