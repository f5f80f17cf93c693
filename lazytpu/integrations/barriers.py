"""Where the barriers of a loop go, when the user writes the loop and a framework its parts."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from lazytpu.execute import barrier

T = TypeVar("T")

#: The count of barriers just after each optimizer's last step.
_last_step: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def between(batches: Iterable[T]) -> Iterator[T]:
    """The same batches, with a barrier before the first and after each.

    A `break` gets none: Python would drop the late error that a barrier may raise there.
    """
    barrier.mark_step()
    for batch in batches:
        yield batch
        barrier.mark_step()


def after_step_of(optimizer: Any) -> None:
    """A barrier, unless the loop has its own, which is better placed: after `zero_grad`."""
    if _last_step.get(optimizer, barrier.barriers()) == barrier.barriers():
        barrier.mark_step()
    _last_step[optimizer] = barrier.barriers()
