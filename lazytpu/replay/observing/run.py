"""One run of a function under observation."""

from types import CodeType
from typing import Any

from lazytpu.replay import modes
from lazytpu.replay.observing.recorder import Recorder
from lazytpu.replay.plans.trace import Trace
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.replay.tracing.tracer import Tracer


def observe(given: list[Any], opened: set[CodeType]) -> tuple[Any, Trace | NotReplayableError]:
    """The result, and the trace. It adds to `opened` a live method that must be traced instead."""
    before, recorder = modes.current(), Recorder(given)
    try:
        result = Tracer(recorder, opened).run(given)
        try:
            if recorder.refusal is None and modes.current() != before:
                raise NotReplayableError("it leaves one of PyTorch's modes changed")
            if recorder.refusal is None:
                return result, recorder.finish(result)
        except Exception as error:
            recorder.refuse(error)
        opened.update(filter(None, [recorder.unsafe_call]))
        assert recorder.refusal is not None
        return result, recorder.refusal
    finally:
        recorder.close()
