"""The kinds of place in which Python keeps a value, and how each is read and written."""

import functools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()
_BASES = (OrderedDict, dict, list, tuple, set, frozenset, deque)


@dataclass(frozen=True, eq=False)
class Place:
    """Its functions take a holder and a key, and run none of a class's own Python."""

    read: Callable[[Any, Any], Any]
    write: Callable[[Any, Any, Any], None]
    restore: Callable[[Any, Any, Any], None] | None = None
    """Puts back what `read` gave, where `write` would not."""

    def undoing(self, holder: Any, key: Any) -> Callable[[], None]:
        return functools.partial(self.restore or self.write, holder, key, self.read(holder, key))


for_each_class: Callable[[Callable[[type], Any]], Any] = functools.lru_cache(maxsize=4096)
_base_of_class = for_each_class(lambda cls: next((x for x in _BASES if issubclass(cls, x)), None))


def base_of(container: Any) -> Any:
    """The built-in class that keeps its contents."""
    return _base_of_class(type(container))


def contents_of(container: Any) -> list[Any]:
    """A dictionary's are its keys and values in turn."""
    base = base_of(container)
    if issubclass(base, dict):
        return [part for item in base.items(container) for part in item]
    return list(base.__iter__(container))


def fill(container: Any, contents: Sequence[Any]) -> None:
    base = base_of(container)
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, contents)


def _read_item(holder: Any, key: Any) -> Any:
    if issubclass(type(holder), dict):
        return dict.get(holder, key, MISSING)
    return list.__getitem__(holder, key) if key < list.__len__(holder) else MISSING


def _write_item(holder: Any, key: Any, value: Any) -> None:
    base = base_of(holder)
    if value is not MISSING:
        base.__setitem__(holder, key, value)
    elif dict.__contains__(holder, key):
        base.__delitem__(holder, key)


def _read_field(holder: Any, descriptor: Any) -> Any:
    try:
        return descriptor.__get__(holder)
    except (AttributeError, ValueError):  # an empty slot, or an empty cell
        return MISSING


def _write_field(holder: Any, descriptor: Any, value: Any) -> None:
    if value is not MISSING:
        descriptor.__set__(holder, value)
    elif _read_field(holder, descriptor) is not MISSING:
        descriptor.__delete__(holder)


def _write_in_class(cls: type, name: str, value: Any) -> None:
    type.__delattr__(cls, name) if value is MISSING else type.__setattr__(cls, name, value)


#: Of a dictionary or a list.
ITEM = Place(_read_item, _write_item)
#: A slot, a cell's contents, or a tensor's `grad`. The key is its descriptor.
FIELD = Place(_read_field, _write_field)
IN_CLASS = Place(lambda cls, name: vars(cls).get(name, MISSING), _write_in_class)
CONTENTS = Place(lambda holder, _: contents_of(holder), lambda holder, _, new: fill(holder, new))
#: The end of a list.
TAIL = Place(
    lambda holder, _: list.__len__(holder),
    lambda holder, _, new: list.extend(holder, new),
    lambda holder, _, length: list.__delitem__(holder, slice(length, None)),
)
#: The end of a deque, which may drop items from its other end.
DEQUE_TAIL = Place(CONTENTS.read, lambda holder, _, new: deque.extend(holder, new), CONTENTS.write)
#: A context variable.
IN_CONTEXT = Place(lambda holder, _: holder.get(MISSING), lambda holder, _, new: holder.set(new))
#: The window that a device tensor has on a storage.
DATA = Place(lambda tensor, _: tensor.detach(), lambda tensor, _, new: setattr(tensor, "data", new))


def are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
