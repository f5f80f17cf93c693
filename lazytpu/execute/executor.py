"""What a barrier hands its step to."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazytpu.ir import Layout
from lazytpu.ir.sharding import Sharding
from lazytpu.ir.types import Shape
from lazytpu.lowering.target import Target
from lazytpu.tape.sharded import ShardedBuffer
from lazytpu.tape.step import Step
from lazytpu.tape.storage import Storage

Peeked = dict[Storage, Any]
"""Buffers for storages that stay pending."""


class Executor(abc.ABC):
    """It owns the buffers: all that makes, moves or reads one goes through it."""

    #: Whether tensors may be sharded. Until they are, a step looks for no shardings.
    shards = False

    @property
    @abc.abstractmethod
    def target(self) -> Target: ...

    @property
    @abc.abstractmethod
    def device_count(self) -> int:
        """On all hosts."""

    @property
    @abc.abstractmethod
    def host_count(self) -> int: ...

    @abc.abstractmethod
    def run(self, step: Step, cause: str, reading: Sequence[Storage] = ()) -> Peeked | None:
        """Launches the step, or some of it, and commits the results to their storages.

        `reading` has the storages whose values are wanted. If it can serve that read and no more,
        it returns their buffers.
        """

    @abc.abstractmethod
    def upload(
        self, values: Callable[[], np.ndarray], layout: Layout, sharding: Sharding | None
    ) -> Storage: ...

    @abc.abstractmethod
    def moved(self, buffer: Any, shape: Shape, sharding: Sharding) -> ShardedBuffer:
        """A copy of any buffer under another sharding."""

    def memory_limit(self) -> int | None:
        """What a step may use on each device, inputs included."""
        return None

    def free_bytes(self, step: Step) -> int:
        """What is left of that limit beside the tensors that exist."""
        raise NotImplementedError

    def free_garbage(self) -> None:  # noqa: B027
        """Frees the buffers that nothing can read any more."""

    @property
    def is_alone(self) -> bool:
        """Whether it runs programs with no other process, and so takes steps beside the tape."""
        return False

    def run_beside_tape(self, step: Step) -> None:  # noqa: B027
        """Launches and commits all of a step that is not on the tape, or else does nothing."""

    def why_no_values(self) -> str | None:
        """Where tensors have no values, a phrase that says where that is."""
        return None

    def before_write(self, storage: Storage) -> None:  # noqa: B027
        """Call it before a storage's buffer or mark is replaced by anything but a step."""
