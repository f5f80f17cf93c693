"""A transcript with its guards: all that is needed to do a call's work without running it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lazytpu.errors import LazyTPUError
from lazytpu.ir import source
from lazytpu.record import rng
from lazytpu.replay.guards.checks import Guards
from lazytpu.replay.plans import formulas
from lazytpu.replay.plans.events import Call, Writes
from lazytpu.replay.plans.formulas import Sample
from lazytpu.replay.plans.segments import Formula
from lazytpu.replay.plans.templates import Registers, registers_in
from lazytpu.replay.plans.transcript import Difference, Kind, Transcript
from lazytpu.replay.refusal import NotReplayableError

_SAMPLES_KEPT = 16


class Replayed(NamedTuple):
    result: Any
    survivors: list[Any]
    """Hold them until the barrier, so that the step has the outputs that it had."""


class Plan:
    def __init__(self, transcript: Transcript, guards: Guards, earlier: Sequence[Sample]) -> None:
        """`earlier` has the numbers of runs that differed in nothing else."""
        self.transcript, self.guards = transcript, guards
        self.samples = [*earlier[-_SAMPLES_KEPT:], Sample.of(transcript)]
        self._solution = formulas.solve(transcript, self.samples)
        sites = list(transcript.number_sites())
        for position, (name, compute) in self._solution.formulas.items():
            site, register = sites[position], transcript.variables[name].register
            site.segment.formulas.append(Formula(site.value, site.position, register, compute))
        events = transcript.events
        risks = [i for i, x in enumerate(events) if type(x) is Call and x.may_differ]
        #: The events up to the last at which a replay may have to be given up.
        self._tentative = risks[-1] + 1 if risks else 0
        self._releases = _releases(transcript)
        self._blank = [None] * (transcript.size - transcript.given)

    def prepare(self, found: list[Any]) -> Registers:
        """From what the guards found. It raises if the floats lead somewhere else."""
        registers = found + self._blank
        for call in self.transcript.arithmetic:
            with contextlib.suppress(ArithmeticError, ValueError, TypeError):
                if call.perform(registers):
                    continue
            raise NotReplayableError(
                "it depends on the value of a float that changed", "", call.site
            )
        for condition in self._solution.conditions:
            if not condition.holds(registers):
                raise NotReplayableError(condition.otherwise)
        return registers

    def replay(self, registers: Registers) -> Replayed:
        """Call it with the tape's lock held. If it raises `NotReplayableError`, nothing is done."""
        undoings = self._random_state(registers) if self._tentative else []
        for i, event in enumerate(self.transcript.events):
            for index in self._releases.get(i, ()):
                registers[index] = None
            if i < self._tentative and type(event) is Writes:
                undoings += event.undoing(registers)
            if not event.perform(registers):
                if i >= self._tentative:
                    raise LazyTPUError(
                        f"lazytpu.jit cannot finish a replay: the call at "
                        f"{source.describe(event.site)} gave another result than it had before."
                    )
                for undo in reversed(undoings):
                    undo()
                raise NotReplayableError(Kind.VALUE.value, "", event.site)
            if i + 1 == self._tentative:
                undoings.clear()
        result = self.transcript.result.build(registers)
        return Replayed(result, [registers[index] for index in self.transcript.survivors])

    def _random_state(self, registers: Registers) -> list[Callable[[], Any]]:
        draws = rng.stream.draws
        generators = [torch.default_generator, *(registers[i] for i in self.transcript.generators)]
        states = [(each, each.get_state()) for each in generators if each is not None]
        return [
            lambda: setattr(rng.stream, "draws", draws),
            lambda: [each.set_state(state) for each, state in states],
        ]

    def wrong_number(self, actual: Transcript) -> Difference | None:
        """For a run with the same events, on which `prepare` succeeded."""
        position = self._solution.first_miss(self.samples[-1], Sample.of(actual))
        if position is None:
            return None
        return Difference(Kind.NUMBER, list(actual.number_sites())[position].source)


def _releases(transcript: Transcript) -> dict[int, list[int]]:
    """The registers to clear before each launch, where the function had let go of their objects."""
    launches = {
        i: x.alive
        for i, x in enumerate(transcript.events)
        if type(x) is Call and x.alive is not None
    }
    if not launches:
        return {}
    last_use = {}
    for i, event in enumerate([*transcript.events, transcript.result]):
        spare = getattr(event, "spare", [])
        last_use.update(dict.fromkeys(registers_in([event, spare]), i))
    held = {index: i for index, i in last_use.items() if index >= transcript.given}
    releases = {}
    for launch, alive in launches.items():
        releases[launch] = [index for index, i in held.items() if i < launch and index not in alive]
        held = {index: i for index, i in held.items() if i >= launch or index in alive}
    return releases
