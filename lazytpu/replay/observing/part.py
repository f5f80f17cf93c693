"""What the parts of an observed run know of each other."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lazytpu.replay.guards.builder import GuardBuilder
    from lazytpu.replay.observing import cutting, host_calls, python_state, tensor_calls
    from lazytpu.replay.observing.recorder import Recorder
    from lazytpu.replay.observing.registry import Registry
    from lazytpu.replay.observing.variables import Variables
    from lazytpu.replay.tracing.attributes import Attributes
    from lazytpu.replay.tracing.calls import Calls
    from lazytpu.replay.tracing.items import Items
    from lazytpu.replay.tracing.natives import Natives


class Part:
    """It handles one concern of the run. The recorder gives each part all the others."""

    recorder: Recorder
    guards: GuardBuilder
    variables: Variables
    registry: Registry
    state: python_state.PythonState
    cutter: cutting.Cutter
    host: host_calls.HostCalls
    tensors: tensor_calls.TensorCalls
    attributes: Attributes
    calls: Calls
    items: Items
    natives: Natives
