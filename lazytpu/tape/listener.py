"""Tells an observer, such as `jit`'s tracer, what the runtime does that the tape does not show."""

import enum
import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Event(enum.Enum):
    UNREPEATABLE = enum.auto()
    """The runtime does what a replay cannot. It comes with a reason, and perhaps advice."""
    DRAW = enum.auto()
    """A random op is about to take its key. It comes with the op's generator, or `None`."""
    RANDOM_STATE = enum.auto()
    """The device's random state is read or set. It comes with the frame that does so."""
    FREE = enum.auto()
    """A storage, which comes with it, is about to be resized to 0 bytes."""
    OPTIMIZER_BEGINS = enum.auto()
    OPTIMIZER_ENDS = enum.auto()


class Role(enum.Enum):
    """What a live function may do. A replay calls such a function, in place of repeating it."""

    OUTPUT = enum.auto()
    """It only writes text."""
    UPLOAD = enum.auto()
    """It uses no pending work, and calling it twice does no harm."""
    PLACE = enum.auto()
    """It may use pending work. Calling it twice does no harm."""
    LAUNCH = enum.auto()
    """As `PLACE`, and it may launch the pending work."""
    READ = enum.auto()
    """As `LAUNCH`, and its result is values from the device."""
    UPDATE = enum.auto()
    """It may do anything, so it must be called exactly once."""


class Listener(Protocol):
    def hear(self, event: Event, *details: Any) -> None: ...

    def call_live(self, function: Any, args: Any, kwargs: dict[str, Any], role: Role) -> Any:
        """Makes the call, and returns its result."""


class _Thread(threading.local):
    listener: Listener | None = None


thread = _Thread()


def tell(event: Event, *details: Any) -> None:
    if thread.listener is not None:
        thread.listener.hear(event, *details)


def live(role: Role) -> Callable[[F], F]:
    """For a function whose work depends on state of its own."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if thread.listener is None:
                return function(*args, **kwargs)
            return thread.listener.call_live(function, args, kwargs, role)

        return call  # type: ignore[return-value]

    return decorate
