"""Accounts for every random draw of a run, so that a replay can make the same ones."""

from typing import Any

import torch

from lazytpu.record import rng
from lazytpu.replay.guards.survey import Survey
from lazytpu.replay.observing.cutting import Cutter
from lazytpu.replay.observing.registry import Registry, is_generator
from lazytpu.replay.refusal import NotReplayableError

_ADVICE = "Set seeds and random states outside the function."


class Randomness:
    def __init__(self, survey: Survey, registry: Registry, cutter: Cutter) -> None:
        self._registry, self._cutter = registry, cutter
        found = (node.value for node in survey.objects.values())
        generators = {torch.default_generator, *(x for x in found if is_generator(x))}
        #: As the last draw that is accounted for left them.
        self._states = {generator: generator.get_state() for generator in generators}
        #: The states of the device's stream that the run has asked for, and so may go back to.
        self._saved: set[bytes] = set()
        #: The registers of the given generators.
        self.used = [x.index for each in generators if (x := registry.find(each))]

    def check(self) -> None:
        if self._have_moved():
            raise NotReplayableError("it sets the state of a generator on the CPU", _ADVICE)

    def pass_over(self) -> bool:
        """For the draws of a live call. It says whether there were any."""
        moved = self._have_moved()
        self._states.update({generator: generator.get_state() for generator in moved})
        return bool(moved)

    def _have_moved(self) -> list[torch.Generator]:
        return [each for each, state in self._states.items() if not each.get_state().equal(state)]

    def before_key(self, args: Any, kwargs: dict[str, Any]) -> None:
        """With the arguments of a random op on the device."""
        generator = next(filter(is_generator, (kwargs.get("generator"), *args)), None)
        if generator is None:
            return self._cutter.note_draw(None)
        self.check()
        # One that the run has made and seeded itself gives the same keys each time.
        if register := self._registry.find_generator(generator):
            self._cutter.note_draw(register)
        elif generator._cdata == torch.default_generator._cdata:  # type: ignore[attr-defined]
            raise NotReplayableError("it gives the CPU's generator to an op on the device")

    def note_saved(self) -> None:
        self._saved.add(bytes(rng.stream.get_state().tolist()))

    def before_setting(self, state: torch.Tensor | None) -> None:
        if state is None or bytes(state.tolist()) not in self._saved:
            raise NotReplayableError("it sets the device's seed or random state", _ADVICE)
