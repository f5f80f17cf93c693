"""Classes that take the place of a class written in C, whose `__new__` cannot be patched."""

import copyreg
import operator
from collections.abc import Callable
from typing import Any

_CAN_BE_A_BASE = 1 << 10


def stand_in(original: Any, new: Callable[..., Any]) -> Any:
    """A class whose `__new__` is `new`, and which otherwise passes for `original`.

    It has that class's name, instances and hash, and is pickled as that class.
    """

    class StandsIn(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: Any) -> bool:
            if cls is made:
                return isinstance(instance, original)
            return super().__instancecheck__(instance)

        def __subclasscheck__(cls, kind: type) -> bool:
            if cls is made:
                return kind is made or issubclass(kind, original)
            return super().__subclasscheck__(kind)

        def __eq__(cls, other: object) -> bool:
            return cls is other or (cls is made and other is original)

        def __hash__(cls) -> int:
            return hash(original) if cls is made else id(cls)

    def reduce(cls: type) -> Any:
        return (operator.getitem, ((original,), 0)) if cls is made else cls.__qualname__

    members = {"__new__": new, "__module__": original.__module__, "__doc__": original.__doc__}
    bases = (original,) if original.__flags__ & _CAN_BE_A_BASE else ()
    made = None  # Python asks the metaclass while it makes the class
    made = StandsIn(original.__name__, bases, members)
    copyreg.pickle(StandsIn, reduce)
    return made
