"""Accounts for every random draw of a run, so that a replay can make the same ones."""

from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint

from lazytpu.replay.observing.cutting import Cutter
from lazytpu.replay.observing.registry import Registry, is_generator
from lazytpu.replay.refusal import NotReplayableError

_ADVICE = "Set seeds and random states outside the function."
_FRAMES_TO_CHECKPOINT = 6


class Randomness:
    def __init__(self, registry: Registry, cutter: Cutter) -> None:
        self._registry, self._cutter = registry, cutter
        #: As the last draw that is accounted for left it.
        self._state = torch.get_rng_state()

    def check(self) -> None:
        if not torch.get_rng_state().equal(self._state):
            raise NotReplayableError("it sets the state of the CPU's generator", _ADVICE)

    def pass_over(self) -> bool:
        """For the draws of a live call. It says whether there were any."""
        before, self._state = self._state, torch.get_rng_state()
        return not before.equal(self._state)

    def before_key(self, args: Any, kwargs: dict[str, Any]) -> None:
        """With the arguments of a random op on the device."""
        generator = next(filter(is_generator, (kwargs.get("generator"), *args)), None)
        if generator is None:
            return self._cutter.note_draw(None)
        if generator._cdata == torch.default_generator._cdata:  # type: ignore[attr-defined]
            raise NotReplayableError("it gives the CPU's generator to an op on the device")
        # One that the run has made and seeded itself gives the same keys each time.
        if register := self._registry.generators().get(generator._cdata):
            return self._cutter.note_draw(register)
        self._cutter.note_fixed_draw()

    def before_method(self, name: str, args: list[Any], frame: FrameType) -> None:
        if name == "seed" or self._registry.find(args[0]):
            self.before_saving(frame if name in ("get_state", "set_state") else None)

    def before_saving(self, frame: FrameType | None) -> None:
        """Only a checkpoint may save a random state and go back to it, since it then returns."""
        for _ in range(_FRAMES_TO_CHECKPOINT):
            if frame is not None and frame.f_globals is vars(torch.utils.checkpoint):
                return
            frame = frame and frame.f_back
        raise NotReplayableError("it sets or reads a seed or a random state", _ADVICE)
