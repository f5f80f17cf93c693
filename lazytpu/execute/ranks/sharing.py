"""Lowers a stage to the same text in every rank, if that can be done."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from lazytpu.execute import programs, promotion
from lazytpu.execute.pieces import InPieces
from lazytpu.execute.program import Program
from lazytpu.execute.ranks.offers import Terms
from lazytpu.execute.ranks.pending import Pending
from lazytpu.execute.ranks.stages import Stage
from lazytpu.ir import Recording, collectives
from lazytpu.ir.numbers import Slot
from lazytpu.lowering.target import Target
from lazytpu.tape.step import OutputSpec, Step

_MOST_PROGRAMS = 16


@dataclasses.dataclass(eq=False)
class SharedStage:
    stage: Stage[Pending]
    out_spec: OutputSpec
    terms: Terms
    _programs: list[Program] = dataclasses.field(default_factory=list)
    _dynamic: frozenset[Slot] = frozenset()
    _memo: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _entries(self) -> list[Any]:
        """The stage's, with the groups of ranks in each collective."""
        entries = list(self.stage.entries)
        calls = [i for i, x in enumerate(entries) if x and x[0].target == collectives.COLLECTIVE]
        for value, groups in zip(calls, self.terms.groups, strict=False):
            entries[value] = collectives.among(entries[value][0], groups), entries[value][1]
        return entries

    def common_pieces(
        self, step: Step, target: Target, exchange: Callable[[Any], list[Any]]
    ) -> InPieces | None:
        """For a long step, if it is still cut, and alike in every rank where it has collectives."""
        numbers, target = step.recording.numbers, target._replace(ranks=self.terms.ranks)
        recording = Recording(self._entries, numbers, step.recording.sources)
        step = dataclasses.replace(step, recording=recording, memo=self._memo)
        if any(exchange(not self._memo)):  # a number that differs must be an input of its stage
            heard = exchange([[repr(x) for x in row] for _, row in sorted(numbers.items())])
            rows = zip(sorted(numbers), *heard, strict=True)
            programs.entry_of(step, target).dynamic |= {
                (value, index)
                for value, *row in rows
                for index, column in enumerate(zip(*row, strict=True))
                if len({*column}) > 1
            }
        chosen = promotion.choose(step, target)
        if not isinstance(chosen, InPieces):
            exchange(None)
            return None
        codes = (program.artifact.code for program in chosen.programs)
        digest = hash(tuple(int(code.digest, 16) for code in codes if code.ranks))
        return chosen if exchange(digest) == [digest] * len(target.ranks) else None

    def cached_program(self, step: Step) -> Program | None:
        for program in self._programs:
            assumed = program.interface.assumptions
            if assumed.dynamic == self._dynamic and program.serves(step.recording.numbers):
                return program
        return None

    def common_program(
        self, step: Step, target: Target, exchange: Callable[[Any], list[Any]]
    ) -> Program | None:
        """A built-in number that differs among the ranks, such as an offset, becomes an input."""
        while True:
            program = self.cached_program(step) or self._lower(step, target)
            constants = program.interface.assumptions.constants
            own = [*self._dynamic], [(*slot, repr(number)) for slot, number in constants.items()]
            heard = exchange([program.artifact.code.digest, *own])
            if len({digest for digest, _, _ in heard}) == 1:
                return program
            dynamics = [frozenset(map(tuple, dynamic)) for _, dynamic, _ in heard]
            seen: dict[Slot, set[str]] = {}
            for node, index, number in (row for _, _, rows in heard for row in rows):
                seen.setdefault((node, index), set()).add(number)
            self._dynamic = self._dynamic.union(*dynamics, (x for x in seen if len(seen[x]) > 1))
            if all(dynamic == self._dynamic for dynamic in dynamics):
                return None

    def _lower(self, step: Step, target: Target) -> Program:
        numbers = step.recording.numbers
        moved = (program.interface.assumptions.moved(numbers) for program in self._programs)
        self._dynamic = self._dynamic.union(*moved)
        recording = Recording(self._entries, numbers, step.recording.sources)
        target = target._replace(ranks=self.terms.ranks)
        program = programs.build(recording, self.out_spec, target, self._dynamic)
        self._programs = [program, *self._programs[: _MOST_PROGRAMS - 1]]
        return program
