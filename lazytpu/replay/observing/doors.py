"""What the runtime does off the tape, found by the code that does it."""

import os
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

from lazytpu.execute import in_flight
from lazytpu.execute.ranks import offers
from lazytpu.ir import source
from lazytpu.record import collective, fallback, rng
from lazytpu.record.transactions import optimizer_steps
from lazytpu.replay.observing.recorder import Recorder
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.runtime import memory
from lazytpu.tape.storage import Storage

#: It gives `NotImplemented` if the frame is to be followed all the same.
Handler = Callable[[Recorder, FrameType], Any]


def _refusing(reason: str) -> Handler:
    def refuse(recorder: Recorder, frame: FrameType) -> None:
        raise NotReplayableError(reason)

    return refuse


def _backward(recorder: Recorder, frame: FrameType) -> Any:
    recorder.graphs.before_backward(frame.f_locals["t_outputs"], frame.f_locals["args"][1])
    return NotImplemented


_BY_FUNCTION: dict[Any, Handler] = {
    rng.next_key: lambda r, f: r.randomness.before_key(f.f_locals["args"], f.f_locals["kwargs"]),
    rng.Stream.get_state: lambda r, f: r.randomness.before_saving(f),
    rng.Stream.set_state: lambda r, f: r.randomness.before_saving(f),
    rng.Stream.manual_seed: lambda r, f: r.randomness.before_saving(None),
    rng.Stream.initial_seed: lambda r, f: r.randomness.before_saving(None),
    memory.in_use_and_peak: _refusing("it asks how much memory is in use"),
    in_flight.latest: _refusing("it asks how far the device has got"),
    optimizer_steps.begin: lambda r, f: r.begin_transaction(f.f_locals["optimizer"]),
    optimizer_steps.end: lambda r, f: r.end_transaction(f.f_locals["optimizer"]),
    vars(warnings)["_showwarnmsg"]: _refusing("PyTorch or lazytpu gives a warning in it"),
    fallback.run_on_cpu: _refusing("one of its ops runs on the CPU"),
    collective.plain: _refusing("it calls a collective of torch.distributed"),
    offers.on_host: _refusing("it waits for other ranks"),
    Storage.assign: _refusing("it replaces a tensor's memory"),
}
HANDLERS = {id(function.__code__): handler for function, handler in _BY_FUNCTION.items()}
HANDLERS[id(source.RUN_BACKWARD)] = _backward

#: The runtime's files that a function may call. All that they do shows on the tape.
TRUSTED = tuple(
    os.path.join("record", *f"{name}.py".split("/"))
    for name in ("control_flow/operators", "composites/jax_calls", "control_flow/scanning")
)
