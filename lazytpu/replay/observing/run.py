"""One run of a function under observation."""

from collections.abc import Container, Hashable
from dataclasses import dataclass
from typing import Any

from lazytpu.replay import modes
from lazytpu.replay.guards.checks import Guards
from lazytpu.replay.guards.mentions import Mentions
from lazytpu.replay.guards.survey import Movement, Survey
from lazytpu.replay.observing import floats
from lazytpu.replay.observing.hooks import Hooks
from lazytpu.replay.observing.recorder import Recorder
from lazytpu.replay.plans.transcript import Transcript
from lazytpu.replay.refusal import NotReplayableError


@dataclass
class Observation:
    transcript: Transcript
    guards: Guards
    ids: list[int]
    """Those of what the guards found."""
    refusal: NotReplayableError | None
    is_guarded: bool
    """False if it took lines that the survey did not know of."""
    path: Hashable


class Observer:
    def __init__(
        self, given: list[Any], mentions: Mentions, movement: Movement, unused: Container[Any]
    ) -> None:
        """It raises `NotReplayableError` if there is no use in going on."""
        self._given, self._mentions = given, mentions
        try:
            version = None
            while version != mentions.version:  # a survey may learn of more names to follow
                version = mentions.version
                self._survey = Survey(given, mentions, movement, unused)
        except NotReplayableError:
            raise
        except Exception as error:
            raise NotReplayableError(f"its objects could not be surveyed: {error!r}") from None

    def run(self) -> tuple[Any, Observation]:
        (args, kwargs, function), mentions, survey = self._given, self._mentions, self._survey
        del self._survey
        guards, version, before = survey.guards, mentions.version, modes.current()
        ids = [0] * guards.size
        for node in survey.nodes:
            ids[node.index] = id(node.value)
        recorder = Recorder(survey, mentions)
        try:
            hooks = Hooks(recorder, survey, mentions)
            with hooks.installed():
                result = function(*args, **kwargs)
            if modes.current() != before:
                recorder.refusal = NotReplayableError("it leaves one of PyTorch's modes changed")
            transcript = recorder.finish(result)
        finally:
            recorder.close()
        is_guarded = mentions.version == version
        observed = Observation(transcript, guards, ids, recorder.refusal, is_guarded, hooks.path())
        return floats.untracked(result), observed
