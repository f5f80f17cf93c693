"""Wraps a framework's function, where the framework has no hook."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` with the decorated function, which gets the original first."""
    if not hasattr(owner, name):
        raise ImportError(
            f"lazytpu needs {owner.__name__}.{name}, which this version of "
            f"{getattr(owner, '__module__', owner.__name__).partition('.')[0]} does not have. "
            "Its README lists the versions tested."
        )
    original = getattr(owner, name)
    is_classmethod = isinstance(inspect.getattr_static(owner, name, None), classmethod)
    if is_classmethod:
        original = original.__func__

    def install(replacement: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, classmethod(patched) if is_classmethod else patched)

    return install
